// What is on the server, as docs/formats.md describes it. Each stream has a format of its own, and a
// change that an older release would misread needs a new one.

import { createHash } from "node:crypto";
import { cannot, isObject } from "../../base/check.ts";
import { escapeChar, show } from "../../base/show.ts";
import { type Entry, NO_HEADERS } from "../../storage/entry.ts";
import { bytesOf, type Codec, encode } from "../codec/codec.ts";
import type { NatsHeaders } from "./client.ts";
import type { HeaderFields } from "./link.ts";

/** The server allows 64 KiB of headers, and counts them as payload. */
export const MAX_FIELD_BYTES = 60_000;
/** Left free for the headers that are added on sending. */
const OWN_FIELD_BYTES = 256;
/** The same for a message with an idempotency key, whose ids are longer. */
const KEYED_FIELD_BYTES = 320;

/** Turns any name into one token of a subject, which is also valid in a stream or consumer name. */
export function tokenOf(name: string): string {
  if (/^[\w.-]{1,80}$/.test(name)) return name.replaceAll(".", "~");
  return `${name.slice(0, 32).replace(/\W/g, "_")}=${hashOf(name)}`;
}

export function hashOf(text: string): string {
  return createHash("sha256").update(text, "utf16le").digest("hex").slice(0, 32);
}

/** The number in a subject's last token: a partition, or in the waiting stream an offset. */
export function lastNumberOf(subject: string): number {
  return Number(subject.slice(subject.lastIndexOf(".") + 1));
}

/** Returns a stream's description, which marks it as ours. `Infinity` is stored as `null`. */
export function describe(settings: object = {}, format = 1): string {
  return JSON.stringify({ sluice: format, ...settings });
}

/** Parses a stream's description. Throws unless the stream is ours, and of that format. */
export function settingsOf<T>(stream: { name: string; description?: string }, format = 1): T {
  let settings;
  try {
    settings = JSON.parse(stream.description!, (_, value) => value ?? Infinity);
  } catch {
    // Refused below.
  }
  if (settings?.sluice === format) return settings;
  const reason = settings?.sluice > format
    ? `it has format ${settings.sluice}, and this release reads format ${format}`
    : 'Sluice did not make it. Choose another "prefix"';
  throw new Error(`Cannot use the NATS stream ${show(stream.name)}: ${reason}`);
}

/** The key of the record of a group's attempts in one partition of the topic with that token. */
export function attemptsKey(token: string, group: string, partition: number | "*"): string {
  return `attempts.${token}.${tokenOf(group)}.${partition}`;
}

/**
 * How a consumer's name begins: g for a group, s a subscription, k one that skips, and x a search or
 * a subscription that peeks, for which no purge waits.
 */
export type ConsumerKind = "g" | "s" | "k" | "x";

export function consumerName(kind: ConsumerKind, token: string, partition: number): string {
  return `${kind}_${token}_${partition}`;
}

/**
 * JSON in ASCII, because a header's value is trimmed and cannot hold a line end. It never spells
 * out "Nats-", which servers before 2.11.11 would take for the start of a header of their own.
 */
export function ascii(value: unknown): string {
  return JSON.stringify(value).replace(/[^ -~]|N(?=ats-)/g, escapeChar);
}

/** Adds the key and headers to `fields`. */
export function fieldsOf(
  { key, headers }: Pick<Entry, "key" | "headers">,
  fields: HeaderFields = {},
): HeaderFields {
  if (key !== undefined) fields["Sluice-Key"] = ascii(key);
  if (headers !== NO_HEADERS) fields["Sluice-Headers"] = ascii(headers);
  return fields;
}

export function sizeOf(fields: HeaderFields): number {
  return Object.values(fields).reduce((sum, { length }) => sum + length, 0);
}

/** Returns the payload's bytes. Throws unless the whole message fits in `limit`. */
export function bodyOf(entry: Entry, codec: Codec | undefined, limit: number): Uint8Array {
  const size = sizeOf(fieldsOf(entry));
  const own = entry.idempotencyKey === undefined ? OWN_FIELD_BYTES : KEYED_FIELD_BYTES;
  if (size <= MAX_FIELD_BYTES) return bytesOf(encode(entry, codec, limit - size - own));
  const reason = `the key and headers take ${size} bytes, and NATS allows ${MAX_FIELD_BYTES}`;
  throw new RangeError(`${cannot("publish to", entry.topic)}: ${reason}`);
}

function parseOrKeep(json: string): unknown {
  try {
    return JSON.parse(json);
  } catch {
    return json;
  }
}

function asText(value: unknown): string {
  return typeof value === "string" ? value : JSON.stringify(value);
}

/** Anyone may have published the message, so nothing in it is trusted to be well formed. */
export function metadataOf(
  { headers: fields }: { headers?: Pick<NatsHeaders, "get" | "keys"> | undefined },
  { time }: { time: number },
): Pick<Entry, "key" | "headers" | "timestamp"> {
  const metadata = { key: undefined as string | undefined, headers: NO_HEADERS, timestamp: time };
  let headers: [string, unknown][] | undefined;
  for (const name of fields?.keys() ?? []) {
    if (name.startsWith("Nats-") || name === "Sluice-Attempts" || name === "Sluice-Scheduled") {
      continue;
    }
    const value = fields!.get(name);
    if (name === "Sluice-Time") {
      metadata.timestamp = /^\d{1,15}$/.test(value) ? Number(value) : time;
    } else if (name === "Sluice-Key") {
      metadata.key = asText(parseOrKeep(value));
    } else {
      const given = name === "Sluice-Headers" && parseOrKeep(value);
      headers = (headers ?? []).concat(isObject(given) ? Object.entries(given) : [[name, value]]);
    }
  }
  if (headers) {
    metadata.headers = Object.freeze(Object.fromEntries(headers.map(([k, v]) => [k, asText(v)])));
  }
  return metadata;
}

/** What the server says of one delivery, in the subject that acknowledges it. */
export interface DeliveryInfo {
  /** That subject. */
  readonly reply: string;
  /** How often the consumer has delivered this message. */
  readonly count: number;
  /** An offset is the stream's sequence number less one. */
  readonly offset: number;
  /** The consumer's own sequence number. */
  readonly sequence: number;
  /** When the server stored the message, in milliseconds since the epoch. */
  readonly time: number;
  /** How many messages the consumer has yet to deliver. */
  readonly pending: number;
}

const DOT = ".".charCodeAt(0);
const ZERO = "0".charCodeAt(0);
const numbers = new Float64Array(16);

/** Reads each token as a number, in one pass. To split the subject costs a tenth of a delivery. */
export function deliveryInfoOf(reply: string): DeliveryInfo {
  let tokens = 0;
  let number = 0;
  for (let i = 0; i < reply.length; i++) {
    const char = reply.charCodeAt(i);
    if (char === DOT) numbers[tokens++] = number;
    number = char === DOT ? 0 : number * 10 + char - ZERO;
  }
  numbers[tokens++] = number;
  // The longer form has a domain and an account before the stream.
  const at = tokens === 9 ? 4 : 6;
  return {
    reply,
    count: numbers[at]!,
    offset: numbers[at + 1]! - 1,
    sequence: numbers[at + 2]!,
    time: Math.floor(numbers[at + 3]! / 1e6),
    pending: numbers[at + 4]!,
  };
}
