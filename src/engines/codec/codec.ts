// How the durable engines turn entries into stored data and back.

import { types } from "node:util";
import { cannot, type Rule } from "../../base/check.ts";
import { show } from "../../base/show.ts";
import { snapshot } from "../../storage/clone.ts";
import { type Entry, NO_HEADERS, type Receipt, UNDECODABLE } from "../../storage/entry.ts";
import { InvalidPayloadError } from "../../storage/errors.ts";
import { fromJson, toJson, tooLarge, Unstorable } from "./json.ts";

/** Turns payloads into bytes and back, in place of the default JSON. Both are synchronous. */
export interface Codec {
  /** Throwing refuses the publish with an `InvalidPayloadError`. */
  encode(payload: unknown): Uint8Array;
  /** Throwing makes the message a dead letter whose payload is `bytes`. */
  decode(bytes: Uint8Array): unknown;
}

export const CODEC: Rule = {
  allowed: "an object with the functions encode and decode",
  is: (value) =>
    typeof (value as Codec | null)?.encode === "function" &&
    typeof (value as Codec).decode === "function",
};

/** A stored payload: text from the default codec, or bytes. */
export type Encoded = string | Uint8Array;

const encoder = new TextEncoder();
const decoder = new TextDecoder("utf-8", { fatal: true });

export function bytesOf(encoded: Encoded): Uint8Array {
  return typeof encoded === "string" ? encoder.encode(encoded) : encoded;
}

export function textOf(encoded: Encoded): string {
  return typeof encoded === "string" ? encoded : decoder.decode(encoded);
}

/** Returns the payload as it is to be stored. Throws if that takes more than `limit` bytes. */
export function encode(
  { topic, payload }: Entry,
  codec: Codec | undefined,
  limit: number,
): Encoded {
  let encoded: unknown;
  try {
    if (codec === undefined) {
      const text = toJson(payload, limit);
      // A UTF-16 unit takes at most three bytes.
      if (text.length * 3 <= limit || bytesOf(text).length <= limit) return text;
      throw tooLarge(limit);
    }
    encoded = codec.encode(payload);
    if (types.isUint8Array(encoded)) {
      if (encoded.length > limit) throw tooLarge(limit);
      return new Uint8Array(encoded); // A codec may reuse its buffer.
    }
  } catch (cause) {
    throw cause instanceof Unstorable
      ? new InvalidPayloadError(topic, [{ message: cause.message, path: cause.path }])
      : new InvalidPayloadError(topic, [{ message: `encoding threw ${show(cause)}` }], { cause });
  }
  throw new TypeError(
    `${cannot("publish to", topic)}: codec.encode must return a Uint8Array, got ${show(encoded)}`,
  );
}

/** A message as it comes out of storage. */
export interface Stored extends Omit<Receipt, "duplicate"> {
  readonly key: string | undefined;
  readonly headers: Entry["headers"];
  readonly encoded: Encoded;
}

/** An entry that cannot be decoded or cloned has its bytes for a payload, and no attempts left. */
export function decode(stored: Stored, codec: Codec | undefined, clone: boolean): Entry {
  const { id, topic, partition, offset, timestamp, key, headers, encoded } = stored;
  try {
    // A codec gets a copy, since the payload that it returns may be a view that a reader changes.
    let payload = codec
      ? codec.decode(new Uint8Array(bytesOf(encoded)))
      : fromJson(textOf(encoded));
    // Each delivery will clone it. Trying that now turns a failure into a dead letter.
    if (clone) payload = snapshot(topic, payload);
    return { id, topic, partition, offset, timestamp, key, headers, payload, clone, encoded };
  } catch (cause) {
    const reason = cause instanceof InvalidPayloadError ? cause.issues[0]!.message : show(cause);
    const message = `Cannot decode offset ${offset} of ${show(topic)}: ${reason}`;
    const error = new Error(message, { cause });
    return {
      ...stored,
      payload: new Uint8Array(bytesOf(encoded)),
      clone: true,
      spent: UNDECODABLE,
      error,
    };
  }
}

/** Returns a copy of `entry` whose payload is decoded anew, unless each reader gets a clone. */
export function renew(entry: Entry, codec: Codec | undefined): Entry {
  return entry.clone ? entry : { ...entry, ...decode(entry as Stored, codec, false) };
}

export function encodeHeaders(headers: Entry["headers"]): string | null {
  return headers === NO_HEADERS ? null : JSON.stringify(headers);
}

export function decodeHeaders(json: string | null): Entry["headers"] {
  return json === null ? NO_HEADERS : Object.freeze(JSON.parse(json));
}
