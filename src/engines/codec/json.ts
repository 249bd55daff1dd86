// The default codec. JSON data is stored as plain JSON. Anything else that it supports becomes
// `{ "$sluice": kind, "value": … }`, and so does an object that has that key itself.

import { Buffer } from "node:buffer";
import { types } from "node:util";
import { isObject } from "../../base/check.ts";
import { show } from "../../base/show.ts";

const TAG = "$sluice";
const MAX_DEPTH = 256;

/** A value that cannot be stored, and where in the payload it is. */
export class Unstorable extends Error {
  readonly path: PropertyKey[] = [];
}

export function tooLarge(limit: number): Unstorable {
  return new Unstorable(`it is larger than the limit of ${limit} bytes`);
}

/** Throws `Unstorable`, and does so early if the text is sure to pass `limit`. */
export function toJson(payload: unknown, limit: number): string {
  return JSON.stringify(new Packer(limit).pack(payload));
}

/** Throws if `text` is not JSON, or has a tag that makes no sense. */
export function fromJson(text: string): unknown {
  const parsed = JSON.parse(text);
  return text.includes(TAG) ? unpack(parsed) : parsed;
}

function tagged(kind: string, value?: unknown): object {
  return { [TAG]: kind, value };
}

const BUILT_INS = new Map<unknown, (value: object) => boolean>([
  ["Array", Array.isArray],
  ["Date", types.isDate],
  ["Set", types.isSet],
  ["Map", types.isMap],
  ["Uint8Array", types.isUint8Array],
  ["Buffer", types.isUint8Array],
]);

/**
 * Returns "Object" for plain data, or the name of a built-in that can be stored, whichever realm
 * made it. A subclass is neither, since it would not come back as one.
 */
function kindOf(value: object): string | undefined {
  let prototype = Object.getPrototypeOf(value);
  if (prototype === Object.prototype) return "Object";
  if (prototype === Array.prototype) return "Array";
  if (prototype === Date.prototype) return "Date"; // A fake clock's is a subclass.
  // Parsers of query strings and rows put an empty object in between, which adds nothing.
  while (prototype !== null && Reflect.ownKeys(prototype).length === 0) {
    prototype = Object.getPrototypeOf(prototype);
  }
  if (prototype === null) return "Object";
  const name = Object.hasOwn(prototype, "constructor") ? prototype.constructor?.name : undefined;
  if (name === "Object" && Object.getPrototypeOf(prototype) === null) return name;
  return BUILT_INS.get(name)?.(value) ? name : undefined;
}

class Packer {
  readonly #limit: number;
  readonly #ancestors: object[] = [];
  /** A lower bound on the size of the text so far. */
  #size = 0;

  constructor(limit: number) {
    this.#limit = limit;
  }

  #count(size: number): void {
    this.#size += size;
    if (this.#size > this.#limit) throw tooLarge(this.#limit);
  }

  /** Returns `value` as JSON data. What needs no tag is not copied. */
  pack(value: unknown): unknown {
    this.#count(typeof value === "string" ? value.length + 2 : 1);
    switch (typeof value) {
      case "string":
      case "boolean":
        return value;
      case "number":
        if (Object.is(value, -0)) return tagged("number", "-0");
        return Number.isFinite(value) ? value : tagged("number", String(value));
      case "undefined":
        return tagged("undefined");
      case "bigint":
        return tagged("bigint", String(value));
      case "object":
        return value === null ? null : this.#nested(value);
      default:
        throw new Unstorable(`a ${typeof value} cannot be stored`);
    }
  }

  #nested(value: object): unknown {
    const ancestors = this.#ancestors;
    if (ancestors.includes(value)) throw new Unstorable("a cycle cannot be stored");
    ancestors.push(value);
    if (ancestors.length > MAX_DEPTH) {
      throw new Unstorable(`it is nested more than ${MAX_DEPTH} deep`);
    }
    const packed = this.#byKind(value);
    ancestors.pop();
    return packed;
  }

  #byKind(value: object): unknown {
    const kind = kindOf(value);
    switch (kind) {
      case "Object":
        return this.#record(value as Record<string, unknown>);
      case "Array":
        return this.#array(value as unknown[]);
      case "Date":
        return tagged("Date", (value as Date).toJSON());
      case "Set":
        return tagged("Set", this.#array([...value as Set<unknown>]));
      case "Map": {
        const pairs = [...value as Map<unknown, unknown>];
        return tagged("Map", pairs.map((pair, i) => pair.map((part) => this.#child(i, part))));
      }
      case "Uint8Array":
      case "Buffer":
        this.#count((value as Uint8Array).length * 4 / 3);
        // A release that does not know of buffers still reads the bytes.
        return {
          ...tagged("Uint8Array", Buffer.from(value as Uint8Array).toString("base64")),
          ...kind === "Buffer" && { buffer: true },
        };
      default:
        throw new Unstorable(`an instance of ${show(value.constructor?.name)} cannot be stored`);
    }
  }

  #child(key: PropertyKey, value: unknown): unknown {
    try {
      return this.pack(value);
    } catch (error) {
      if (error instanceof Unstorable && this.#size <= this.#limit) error.path.unshift(key);
      throw error;
    }
  }

  #array(array: unknown[]): unknown[] {
    this.#count(array.length);
    if (Object.keys(array).length !== array.length) {
      throw new Unstorable("an array with holes or named properties cannot be stored");
    }
    let copy = array;
    for (let i = 0; i < array.length; i++) {
      const packed = this.#child(i, array[i]);
      if (packed === array[i]) continue;
      if (copy === array) copy = array.slice();
      copy[i] = packed;
    }
    return copy;
  }

  #record(record: Record<string, unknown>): unknown {
    for (const symbol of Object.getOwnPropertySymbols(record)) {
      if (!Object.getOwnPropertyDescriptor(record, symbol)!.enumerable) continue;
      throw new Unstorable("a property with a symbol for a key cannot be stored");
    }
    let copy = record;
    for (const key of Object.keys(record)) {
      this.#count(key.length + 3);
      const value = record[key];
      const packed = this.#child(key, value);
      if (packed === value) continue;
      if (copy === record) copy = { ...record };
      // The copy owns every key already, so that even `__proto__` is assigned as data.
      copy[key] = packed;
    }
    return Object.hasOwn(record, TAG) ? tagged("object", Object.entries(copy)) : copy;
  }
}

function unpack(data: unknown): unknown {
  if (Array.isArray(data)) return data.map(unpack);
  if (!isObject(data)) return data;
  if (!Object.hasOwn(data, TAG)) {
    for (const key of Object.keys(data)) data[key] = unpack(data[key]);
    return data;
  }
  const { [TAG]: kind, value } = data;
  if (kind === "undefined") return undefined;
  if (kind === "Date" && value === null) return new Date(NaN);
  if (typeof value === "string") {
    if (kind === "number") return Number(value);
    if (kind === "bigint") return BigInt(value);
    if (kind === "Date") return new Date(value);
    if (kind === "Uint8Array") {
      return data.buffer ? Buffer.from(value, "base64") : fromBase64(value);
    }
  } else if (Array.isArray(value)) {
    const items = value.map(unpack) as [string, unknown][];
    if (kind === "Set") return new Set(items);
    if (kind === "Map") return new Map(items);
    if (kind === "object") return Object.fromEntries(items);
  }
  throw new SyntaxError(`Malformed ${TAG} tag ${show(kind)}`);
}

export function fromBase64(text: string): Uint8Array {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  return bytes;
}
