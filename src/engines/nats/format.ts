// Format 1 of what is on the server. docs/nats.md describes it, and any change needs a new version.

import { createHash } from "node:crypto";
import { cannot, isObject } from "../../base/check.ts";
import { show } from "../../base/show.ts";
import { type Entry, NO_HEADERS } from "../../storage/entry.ts";
import { bytesOf, type Codec, encode } from "../codec/codec.ts";
import type { HeaderFields } from "./api.ts";
import type { NatsMessage } from "./client.ts";

const VERSION = 1;
/** The server allows 64 KiB of headers, and counts them as payload. */
const MAX_FIELD_BYTES = 60_000;
const OWN_FIELD_BYTES = 256;

/** Any name as one token of a subject, which is also fit for a stream or consumer name. */
export function tokenOf(name: string): string {
  if (/^[\w.-]{1,80}$/.test(name)) return name.replaceAll(".", "~");
  const hash = createHash("sha256").update(name, "utf16le").digest("hex").slice(0, 32);
  return `${name.slice(0, 32).replace(/\W/g, "_")}=${hash}`;
}

/** A stream's description, which says that it is ours. `null` is `Infinity`. */
export function describe(settings: object = {}): string {
  return JSON.stringify({ sluice: VERSION, ...settings });
}

/** Throws unless the stream is ours, and of this format. */
export function settingsOf<T>(stream: { name: string; description?: string }): T {
  let settings;
  try {
    settings = JSON.parse(stream.description!, (_, value) => value ?? Infinity);
  } catch {
    // Refused below.
  }
  if (settings?.sluice === VERSION) return settings;
  throw new Error(
    `Cannot use the NATS stream ${show(stream.name)}: ` +
      (settings?.sluice > VERSION
        ? `it has format ${settings.sluice}, and this release reads format ${VERSION}`
        : 'Sluice did not make it. Choose another "prefix"'),
  );
}

/** The first letter of a consumer's name: a group, a subscription, one that skips, or a probe. */
export type ConsumerKind = "g" | "s" | "k" | "x";

export function consumerName(kind: ConsumerKind, token: string, partition: number): string {
  return `${kind}_${token}_${partition}`;
}

/** JSON in ASCII, because a header's value is trimmed and cannot hold a line end. */
function ascii(value: unknown): string {
  const escape = (char: string) => `\\u${char.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return JSON.stringify(value).replace(/[^ -~]/g, escape);
}

export function fieldsOf({ key, headers }: Entry): HeaderFields {
  const fields: HeaderFields = {};
  if (key !== undefined) fields["Sluice-Key"] = ascii(key);
  if (headers !== NO_HEADERS) fields["Sluice-Headers"] = ascii(headers);
  return fields;
}

/** The payload's bytes. Throws unless the whole message fits in `limit`. */
export function bodyOf(entry: Entry, codec: Codec | undefined, limit: number): Uint8Array {
  const size = Object.values(fieldsOf(entry)).reduce((sum, { length }) => sum + length, 0);
  if (size <= MAX_FIELD_BYTES) return bytesOf(encode(entry, codec, limit - size - OWN_FIELD_BYTES));
  const reason = `the key and headers take ${size} bytes, and NATS allows ${MAX_FIELD_BYTES}`;
  throw new RangeError(`${cannot("publish to", entry.topic)}: ${reason}`);
}

function parsed(json: string): unknown {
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
  { headers: fields }: NatsMessage,
  { time }: DeliveryInfo,
): Pick<Entry, "key" | "headers" | "timestamp"> {
  const metadata = { key: undefined as string | undefined, headers: NO_HEADERS, timestamp: time };
  let headers: [string, unknown][] | undefined;
  for (const name of fields?.keys() ?? []) {
    if (name.startsWith("Nats-")) continue;
    const value = fields!.get(name);
    if (name === "Sluice-Time") metadata.timestamp = /^\d{1,15}$/.test(value) ? +value : time;
    else if (name === "Sluice-Key") metadata.key = asText(parsed(value));
    else {
      const given = name === "Sluice-Headers" && parsed(value);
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
  readonly reply: string;
  /** How often the consumer has delivered this message. */
  readonly count: number;
  /** An offset is the stream's sequence number less one. */
  readonly offset: number;
  /** The consumer's own sequence number. */
  readonly sequence: number;
  readonly time: number;
  /** How many messages the consumer has yet to deliver. */
  readonly pending: number;
}

export function deliveryInfoOf(reply: string): DeliveryInfo {
  const tokens = reply.split(".");
  // The longer form has a domain and an account before the stream.
  const at = tokens.length === 9 ? 4 : 6;
  return {
    reply,
    count: Number(tokens[at]),
    offset: Number(tokens[at + 1]) - 1,
    sequence: Number(tokens[at + 2]),
    time: Number(tokens[at + 3]!.slice(0, -6)),
    pending: Number(tokens[at + 4]),
  };
}
