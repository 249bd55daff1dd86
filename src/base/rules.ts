import { isObject, number, type Rule, type Rules } from "./check.ts";
import { show } from "./show.ts";

export const FUNCTION: Rule = { allowed: "a function", is: (value) => typeof value === "function" };
export const TEXT: Rule = { allowed: "a string", is: (value) => typeof value === "string" };
export const SOME_TEXT: Rule = {
  allowed: "a string that is not empty",
  is: (value) => typeof value === "string" && value !== "",
};
export const DURATION: Rule = number("more than 0 milliseconds", (value) => value > 0);

export function integer(min: number, max: number): Rule {
  return number(
    `an integer from ${min} to ${max}`,
    (value) => Number.isInteger(value) && value >= min && value <= max,
  );
}

/** A count that may be unlimited. */
export function limit(min: number): Rule {
  return number(
    `an integer of at least ${min}, or Infinity`,
    (value) => value === Infinity || Number.isInteger(value) && value >= min,
  );
}

export function oneOf(...choices: string[]): Rule {
  return { allowed: choices.map(show).join(" or "), is: (value) => choices.includes(value as "") };
}

export function nested(fields: Rules): Rule {
  return { allowed: "an object", is: isObject, fields };
}

/** `base` with the options that were given laid over it. */
export function overlay<T extends object>(base: T, options: Partial<T> | undefined): T {
  const merged = { ...base };
  for (const name in options) merged[name] = options[name] ?? merged[name];
  return merged;
}

/** Unlike `instanceof`, it knows one from another realm, or from before the clock was faked. */
export function isDate(value: unknown): value is Date {
  return Object.prototype.toString.call(value) === "[object Date]";
}

/** Whether `text` could name something. Characters are code points. */
export function isLabel(text: string): boolean {
  return /^\P{Cc}{1,255}$/u.test(text);
}

/** The name of a topic, group or subscription. */
export const NAME: Rule = {
  allowed: 'text of 1 to 255 characters, with no control character and no "*" or ">" as a whole ' +
    "dot-separated part (for patterns, subscribe to { match })",
  is: (value) => typeof value === "string" && isLabel(value) && !/(^|\.)[*>](\.|$)/.test(value),
};

/** Refuses a `Map` or `Headers`, whose entries would be lost without a word. */
export const PLAIN_OBJECT: Rule = {
  allowed: "a plain object",
  is: (value) => isObject(value) && !(Symbol.iterator in value),
};
