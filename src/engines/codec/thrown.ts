import { isObject } from "../../base/check.ts";
import { explain, show } from "../../base/show.ts";
import { fromJson, toJson } from "./json.ts";

/** A name, message or stack is cut to this many characters, so that a letter fits its store. */
const MAX_LENGTH = 8192;
/** The most characters in all of an error's properties, causes and `errors`. */
const MAX_DETAIL = 32_768;
/** How deep causes and `errors` may lie. */
const MAX_DEPTH = 8;
/** What each of those counts for, besides its text. */
const OVERHEAD = 64;
const STANDARD = ["name", "message", "stack", "cause", "errors"];

interface StoredError {
  name: string;
  message: string;
  stack: string;
  cause?: Detail | undefined;
  errors?: Detail[];
  /** Its other own properties. */
  fields?: [name: string, value: Detail][];
}

/** Plain data is kept as the default codec's text. */
type Detail = Thrown | { data: string };

/** What is stored of a thrown value. `null` stands for `undefined`. */
export type Thrown = StoredError | string | null;

export function packThrown(thrown: unknown): Thrown {
  try {
    return new ErrorPacker().pack(thrown, 0);
  } catch {
    return explain(thrown);
  }
}

/** Unlike `instanceof` alone, it knows one from another realm. */
function isError(value: unknown): value is Error & Record<string, unknown> {
  return value instanceof Error || Object.prototype.toString.call(value) === "[object Error]";
}

class ErrorPacker {
  #left = MAX_DETAIL;
  readonly #ancestors = new Set<unknown>();

  pack(thrown: unknown, depth: number): Thrown {
    const text = (value: unknown) => {
      if (depth === 0) return String(value).slice(0, MAX_LENGTH);
      const cut = String(value).slice(0, Math.max(0, Math.min(MAX_LENGTH, this.#left)));
      this.#left -= cut.length;
      return cut;
    };
    if (thrown === undefined) return null;
    if (!isError(thrown)) return text(describe(thrown));
    this.#ancestors.add(thrown);
    const { name, message, stack = "", cause, errors } = thrown;
    const stored: StoredError = { name: text(name), message: text(message), stack: text(stack) };
    // The cause goes first, since it matters most if not all fits.
    if (cause !== undefined) stored.cause = this.#detail(cause, depth, true);
    const listed = Array.isArray(errors);
    // By their descriptors, so that no getter runs.
    const fields = Object.entries(Object.getOwnPropertyDescriptors(thrown))
      .filter(([, field]) => field.enumerable && "value" in field)
      .filter(([key]) => !STANDARD.includes(key) || (key === "errors" && !listed))
      .map(([key, { value }]) => [key, this.#detail(value, depth + 1, false, key.length)] as const)
      .filter((field): field is [string, Detail] => field[1] !== undefined);
    if (fields.length > 0) stored.fields = fields;
    if (listed) {
      stored.errors = errors.map((error) => this.#detail(error, depth, true))
        .filter((error) => error !== undefined);
    }
    this.#ancestors.delete(thrown);
    return stored;
  }

  /** Returns `undefined` if `value` does not fit, or is not plain data and not `orText`. */
  #detail(value: unknown, depth: number, orText: boolean, nameLength = 0): Detail | undefined {
    if (depth >= MAX_DEPTH || this.#left < OVERHEAD + nameLength || this.#ancestors.has(value)) {
      return;
    }
    this.#left -= OVERHEAD + nameLength;
    if (isError(value)) return this.pack(value, depth + 1);
    try {
      const data = toJson(value, Math.min(MAX_LENGTH, this.#left));
      this.#left -= data.length;
      return { data };
    } catch {
      return orText ? this.pack(value, depth + 1) : undefined;
    }
  }
}

/** A value that is not an error as text, which has its `message` if it has one. */
function describe(value: unknown): string {
  if (!isObject(value)) return String(value);
  let text: string;
  try {
    // `String` would make "[object Object]" of most objects.
    text = /^\[object /.test(value.toString?.() ?? "[object ")
      ? JSON.stringify(value)
      : String(value);
  } catch {
    text = show(value);
  }
  const { message } = value;
  if (typeof message !== "string") return text;
  const head = text.slice(0, MAX_LENGTH);
  const has = head.includes(message) || head.includes(JSON.stringify(message));
  return has ? text : `${message} (${text})`;
}

export function unpackThrown(thrown: Detail): unknown {
  if (thrown === null) return undefined;
  if (typeof thrown === "string") return thrown;
  if ("data" in thrown) return fromJson(thrown.data);
  const { name, message, stack, cause, errors, fields = [] } = thrown;
  const options = cause === undefined ? {} : { cause: unpackThrown(cause) };
  const error = errors
    ? new AggregateError(errors.map(unpackThrown), message, options)
    : new Error(message, options);
  for (const [key, detail] of fields) {
    // Defined, not assigned, so that even `__proto__` is data.
    const value = unpackThrown(detail);
    Object.defineProperty(error, key, {
      value,
      enumerable: true,
      writable: true,
      configurable: true,
    });
  }
  return Object.assign(error, { name, stack });
}
