import { show } from "../base/show.ts";
import { InvalidPayloadError, type PayloadIssue } from "./errors.ts";

/** `structuredClone`, which throws an `InvalidPayloadError` rather than empty an instance. */
export function snapshot(topic: string, payload: unknown): unknown {
  let copy: unknown;
  let issue: PayloadIssue | undefined;
  try {
    copy = structuredClone(payload);
    issue = findEmptied(payload, copy);
  } catch (cause) {
    const message = `it cannot be cloned (${show(cause)})`;
    throw new InvalidPayloadError(topic, [{ message }], { cause });
  }
  if (issue !== undefined) throw new InvalidPayloadError(topic, [issue]);
  return copy;
}

type Fields = Record<string, unknown>;

/** Looks for an instance, such as a `URL`, whose state is all private, so that its copy is `{}`. */
function findEmptied(value: unknown, copy: unknown, seen?: Set<unknown>): PayloadIssue | undefined {
  if (!hasFields(copy) || !hasFields(value) || seen?.has(copy)) return undefined;
  const kind = Object.prototype.toString.call(copy).slice(8, -1);
  let [fields, copies] = [value, copy];
  if (kind === "Map" || kind === "Set") [fields, copies] = [asArray(value), asArray(copy)];
  else if (kind !== "Object" && kind !== "Array") return undefined;
  const keys = Object.keys(copies);
  const name = keys.length === 0 && kind === "Object" ? value.constructor?.name : undefined;
  if (name !== undefined && name !== "Object") {
    return { message: `an instance of ${show(name)} has no fields that can be cloned`, path: [] };
  }
  for (const key of keys) {
    if (!hasFields(copies[key])) continue;
    const issue = findEmptied(fields[key], copies[key], (seen ??= new Set()).add(copy));
    if (issue === undefined) continue;
    return { ...issue, path: [Array.isArray(copies) ? Number(key) : key, ...issue.path!] };
  }
}

function hasFields(value: unknown): value is Fields {
  return typeof value === "object" && value !== null;
}

function asArray(collection: unknown): Fields {
  return [...collection as Iterable<unknown>] as unknown as Fields;
}
