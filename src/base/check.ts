import { show } from "./show.ts";

/** What a value may be. Failing `is` is a `TypeError`, and failing `within` a `RangeError`. */
export interface Rule {
  /** Completes "must be …". */
  readonly allowed: string;
  is(value: unknown): boolean;
  within?(value: never): boolean;
  /** The rules of a nested options object. */
  readonly fields?: Rules;
}

export type Rules = Readonly<Record<string, Rule>>;

export function isObject(value: unknown): value is Record<string, unknown> {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

export function number(allowed: string, within: (value: number) => boolean): Rule {
  return { allowed, is: (value) => typeof value === "number", within };
}

export const BOOLEAN: Rule = {
  allowed: "true or false",
  is: (value) => typeof value === "boolean",
};
export const SIGNAL: Rule = {
  allowed: "an AbortSignal",
  is: (value) => value instanceof AbortSignal,
};
export const DELAY: Rule = number("0 or more milliseconds", (value) => value >= 0);
export const ONLY_SIGNAL: Rules = { signal: SIGNAL };

/** The start of every error message, such as `Cannot publish to "orders"`. */
export function cannot(action: string, subject?: unknown): string {
  return subject === undefined ? `Cannot ${action}` : `Cannot ${action} ${show(subject)}`;
}

/** Throws unless `value` keeps `rule`. The text is only built on failure. */
export function check(
  value: unknown,
  rule: Rule,
  label: string,
  action: string,
  subject?: unknown,
): void {
  const typed = rule.is(value);
  if (!typed || rule.within?.(value as never) === false) {
    throw new (typed ? RangeError : TypeError)(
      `${cannot(action, subject)}: ${label} must be ${rule.allowed}, got ${show(value)}`,
    );
  }
  if (rule.fields) checkOptions(value, rule.fields, action, subject, `${label}.`);
}

/** Throws unless every option is known and keeps its rule. `undefined` means "not given". */
export function checkOptions(
  options: unknown,
  rules: Rules,
  action: string,
  subject?: unknown,
  path = "",
): void {
  if (options === undefined) return;
  // A signal has no keys of its own, so it would pass for options and be ignored.
  if (!isObject(options) || options instanceof AbortSignal) {
    throw new TypeError(
      `${cannot(action, subject)}: options must be a plain object, got ${show(options)}`,
    );
  }
  for (const name in options) {
    if (!Object.hasOwn(rules, name)) {
      // A controller passes for `{ signal }`, and its `abort` is no misspelt option.
      if (options instanceof AbortController && name === "abort") continue;
      throw new TypeError(
        `${cannot(action, subject)}: unknown option ${show(path + name)}, ` +
          `expected one of ${Object.keys(rules).join(", ")}`,
      );
    }
    const value = options[name];
    if (value !== undefined) check(value, rules[name]!, path + name, action, subject);
  }
}
