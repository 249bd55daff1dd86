// Format 1 of what is on the server. docs/nats.md describes it, and any change needs a new version.

import { createHash } from "node:crypto";
import { cannot, isObject } from "../../base/check.ts";
import { show } from "../../base/show.ts";
import { type Entry, NO_HEADERS } from "../../storage/entry.ts";
import { bytesOf, type Codec, encode } from "../codec/codec.ts";
import type { Api, HeaderFields } from "./api.ts";
import type { NatsMessage } from "./client.ts";
import { type ConsumerInfo, listConsumers } from "./jetstream.ts";

const VERSION = 1;
/** The server allows 64 KiB of headers, and counts them as payload. */
const MAX_FIELD_BYTES = 60_000;
/** Left free for the headers that are added on sending. */
const OWN_FIELD_BYTES = 256;

/** Turns any name into one token of a subject, which is also valid in a stream or consumer name. */
export function tokenOf(name: string): string {
  if (/^[\w.-]{1,80}$/.test(name)) return name.replaceAll(".", "~");
  const hash = createHash("sha256").update(name, "utf16le").digest("hex").slice(0, 32);
  return `${name.slice(0, 32).replace(/\W/g, "_")}=${hash}`;
}

/** Returns a stream's description, which marks it as ours. `Infinity` is stored as `null`. */
export function describe(settings: object = {}): string {
  return JSON.stringify({ sluice: VERSION, ...settings });
}

/** Parses a stream's description. Throws unless the stream is ours, and of this format. */
export function settingsOf<T>(stream: { name: string; description?: string }): T {
  let settings;
  try {
    settings = JSON.parse(stream.description!, (_, value) => value ?? Infinity);
  } catch {
    // Refused below.
  }
  if (settings?.sluice === VERSION) return settings;
  const reason = settings?.sluice > VERSION
    ? `it has format ${settings.sluice}, and this release reads format ${VERSION}`
    : 'Sluice did not make it. Choose another "prefix"';
  throw new Error(`Cannot use the NATS stream ${show(stream.name)}: ${reason}`);
}

/** How a consumer's name begins: g for a group, s a subscription, k one that skips, x a seek. */
export type ConsumerKind = "g" | "s" | "k" | "x";

export function consumerName(kind: ConsumerKind, token: string, partition: number): string {
  return `${kind}_${token}_${partition}`;
}

/** The consumer of a group or subscription, as the server has listed it. */
export interface OwnConsumer {
  readonly kind: ConsumerKind;
  readonly partition: number;
  /** The name of its group or subscription. */
  readonly name: string;
  readonly info: ConsumerInfo;
}

/** Lists the consumers of every broker's groups and subscriptions, and leaves out any others. */
export async function listOwnConsumers(api: Api, stream: string): Promise<OwnConsumer[]> {
  return (await listConsumers(api, stream)).flatMap((info) => {
    const [, kind, partition] = /^([gsk])_.+_(\d+)$/.exec(info.name) ?? [];
    const { description } = info.config;
    if (!kind || !description?.startsWith('"')) return [];
    const name = JSON.parse(description);
    return { kind: kind as ConsumerKind, partition: Number(partition), name, info };
  });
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

/** Returns the payload's bytes. Throws unless the whole message fits in `limit`. */
export function bodyOf(entry: Entry, codec: Codec | undefined, limit: number): Uint8Array {
  const size = Object.values(fieldsOf(entry)).reduce((sum, { length }) => sum + length, 0);
  if (size <= MAX_FIELD_BYTES) return bytesOf(encode(entry, codec, limit - size - OWN_FIELD_BYTES));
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
  { headers: fields }: NatsMessage,
  { time }: DeliveryInfo,
): Pick<Entry, "key" | "headers" | "timestamp"> {
  const metadata = { key: undefined as string | undefined, headers: NO_HEADERS, timestamp: time };
  let headers: [string, unknown][] | undefined;
  for (const name of fields?.keys() ?? []) {
    if (name.startsWith("Nats-")) continue;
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
