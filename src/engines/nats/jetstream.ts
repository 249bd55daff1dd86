// The JetStream API's streams and consumers, as far as they are used.

import { Buffer } from "node:buffer";
import { fromBase64 } from "../codec/json.ts";
import { type Api, CONFIRM_MS, isBefore, RETRY_DELAY_MS } from "./api.ts";
import type { NatsHeaders } from "./client.ts";
import { CODES, isRefusal, Refused, RETRY_FOR_MS, Unanswered } from "./errors.ts";

export const NANOS_PER_MS = 1e6;
/** Stands for no limit, since 2.15 takes -1 to mean its default of 1,000. */
const MAX_CONSUMERS = 1_000_000;

export interface StreamConfig {
  name: string;
  description?: string;
  subjects?: string[];
  num_replicas: number;
  max_msgs_per_subject?: number;
  max_msgs?: number;
  max_age?: number;
  max_consumers?: number;
  duplicate_window?: number;
  allow_atomic?: boolean;
  metadata?: Record<string, string>;
}

export interface StreamInfo {
  config: StreamConfig;
  /** How many subjects matched, which may be more than `state` has. */
  total?: number;
  cluster?: { name?: string };
  state: {
    messages: number;
    bytes: number;
    first_seq: number;
    last_seq: number;
    first_ts: string;
    consumer_count: number;
    /** How many messages each subject has, if that was asked for. */
    subjects?: Record<string, number>;
  };
}

export interface ConsumerInfo {
  name: string;
  config: {
    description?: string;
    opt_start_seq?: number;
    ack_wait: number;
    max_ack_pending: number;
    /** The most that one pull may ask for. */
    max_batch?: number;
  };
  delivered: { stream_seq: number; consumer_seq: number };
  ack_floor: { stream_seq: number; consumer_seq: number };
  num_ack_pending: number;
  num_pending: number;
  /** How many pulls are open. */
  num_waiting: number;
}

/** The version of the server that keeps a stream, if it is known. */
export function versionOf(api: Api, { config }: StreamInfo): string | undefined {
  return config.metadata?.["_nats.ver"] ?? api.version;
}

/**
 * Whether it is safe to send a stream a message that it may refuse. Before 2.12 each replica refuses
 * it by itself. One that then crashes forgets that it did, stores later messages twice, and from
 * there on gives them other sequence numbers than its peers do.
 */
export function refusesSafely(api: Api, stream: StreamInfo): boolean {
  return stream.config.num_replicas === 1 || !isBefore(versionOf(api, stream), "2.12");
}

/** Creates the stream if it is missing and there is a `config`. Another broker may be first. */
export async function openStream(
  api: Api,
  name: string,
  config: StreamConfig | undefined,
  query?: object,
): Promise<StreamInfo | undefined> {
  const fetchInfo = (query?: object) =>
    api.call<StreamInfo>(`STREAM.INFO.${name}`, query, CODES.noStream);
  if (!config) return await fetchInfo(query);
  // Asking a 2.9 server about the subjects of a stream that it is just making can crash it.
  const found = await fetchInfo() ?? await createStream(api, config, fetchInfo);
  return query && found.state.messages > 0 ? await fetchInfo(query) ?? found : found;
}

async function createStream(
  api: Api,
  config: StreamConfig,
  fetchInfo: () => Promise<StreamInfo | undefined>,
): Promise<StreamInfo> {
  try {
    const endpoint = `STREAM.CREATE.${config.name}`;
    const made = await api.call<StreamInfo>(endpoint, config, CODES.streamExists);
    return made ?? await retryUntilFound(api, fetchInfo);
  } catch (error) {
    // In a race the server may find that the stream's subjects overlap with those of its twin.
    const twin = error instanceof Refused && await fetchInfo();
    if (twin) return twin;
    const { duplicate_window, ...rest } = config;
    // A server may limit the window, and then gives a stream that asks for none the most it can.
    if (!duplicate_window || !isRefusal(error, CODES.invalidStream)) throw error;
    return await createStream(api, rest, fetchInfo);
  }
}

/** A message as it is read from a stream, rather than delivered. */
export interface StoredMessage {
  readonly subject: string;
  readonly seq: number;
  readonly data: Uint8Array;
  readonly headers: Pick<NatsHeaders, "get" | "keys">;
  /** When the server stored it, in milliseconds since the epoch. */
  readonly time: number;
}

export async function readMessage(
  api: Api,
  stream: string,
  query: object,
  tolerated: number[] = [CODES.noMessage, CODES.noStream],
): Promise<StoredMessage | undefined> {
  type Raw = { subject: string; seq: number; time: string; data?: string; hdrs?: string };
  const found = await api.call<{ message: Raw }>(`STREAM.MSG.GET.${stream}`, query, ...tolerated);
  if (found === undefined) return undefined;
  const { subject, seq, time, data = "", hdrs = "" } = found.message;
  const lines = Buffer.from(hdrs, "base64").toString().matchAll(/\n([^:\r]+):([^\r]*)/g);
  const fields = new Map(Array.from(lines, ([, name, value]) => [name!, value!.trim()]));
  const headers = { get: (name: string) => fields.get(name) ?? "", keys: () => [...fields.keys()] };
  return { subject, seq, headers, data: fromBase64(data), time: Date.parse(time) };
}

/** Returns the number of messages that it removed. */
export async function purgeStream(api: Api, stream: string, query: object): Promise<number> {
  const done = await api.call<{ purged: number }>(`STREAM.PURGE.${stream}`, query, CODES.noStream);
  return done?.purged ?? 0;
}

export async function deleteMessage(api: Api, stream: string, seq: number): Promise<boolean> {
  const gone = [CODES.noSequence, CODES.deleteFailed, CODES.noStream];
  const body = { seq, no_erase: true };
  return await api.call(`STREAM.MSG.DELETE.${stream}`, body, ...gone) !== undefined;
}

/**
 * Removes the messages that match `filter` and come before `seq`, from a stream that has consumers.
 * Returns their number.
 *
 * If a purge empties its last block, a 2.9 server that then crashes starts the sequence over, and
 * consumers skip what follows. So there the newest message is deleted by itself, which is safe.
 */
export async function purgeBefore(
  api: Api,
  stream: string,
  filter: string,
  seq: number,
): Promise<number> {
  const old = isBefore(api.version, "2.10");
  const newest = old ? (await readMessage(api, stream, { last_by_subj: filter }))?.seq : Infinity;
  if (newest === undefined) return 0;
  const end = Math.min(seq, newest);
  // The server takes sequence 1 to mean everything.
  const count = end > 1 ? await purgeStream(api, stream, { filter, seq: end }) : 0;
  return newest < seq && await deleteMessage(api, stream, newest) ? count + 1 : count;
}

export function consumerInfo(
  api: Api,
  stream: string,
  name: string,
): Promise<ConsumerInfo | undefined> {
  return api.call(`CONSUMER.INFO.${stream}.${name}`, undefined, CODES.noConsumer, CODES.noStream);
}

/** Makes a consumer, or changes the one of that name. */
export async function putConsumer(
  api: Api,
  stream: string,
  name: string,
  config: object,
): Promise<ConsumerInfo> {
  const body = { stream_name: stream, config: { durable_name: name, ...config } };
  return (await api.call<ConsumerInfo>(`CONSUMER.DURABLE.CREATE.${stream}.${name}`, body))!;
}

/** If another broker has just made a consumer of that name, returns that one. */
export async function createConsumer(
  api: Api,
  stream: string,
  name: string,
  config: object,
  tries = 4,
): Promise<ConsumerInfo> {
  try {
    return await putConsumer(api, stream, name, config);
  } catch (error) {
    if (isRefusal(error, CODES.noStream) && tries > 1) {
      // A node of a cluster may report a stream missing that has only just been made.
      await api.link.sleep(CONFIRM_MS);
      return await createConsumer(api, stream, name, config, tries - 1);
    }
    const existing = error instanceof Refused && await consumerInfo(api, stream, name);
    if (existing) return existing;
    if (isRefusal(error, CODES.tooManyConsumers)) {
      // Many are refused at once, and an update for each would keep the server busy for seconds.
      await api.coalesce(`limit ${stream}`, () => liftConsumerLimit(api, stream));
    } else if (isRefusal(error, CODES.ackPendingTooHigh)) {
      config = { ...config, max_ack_pending: 0 };
    } else {
      throw error;
    }
    return await putConsumer(api, stream, name, config);
  }
}

/** Lifts the server's default if it can. A limit that someone has set stands. */
async function liftConsumerLimit(api: Api, stream: string): Promise<void> {
  const config = (await openStream(api, stream, undefined))?.config;
  if (config?.max_consumers !== -1) return;
  const lifted = { ...config, max_consumers: MAX_CONSUMERS };
  await api.call(`STREAM.UPDATE.${stream}`, lifted).catch(() => {});
}

export async function deleteConsumer(api: Api, stream: string, name: string): Promise<void> {
  await api.call(`CONSUMER.DELETE.${stream}.${name}`, undefined, CODES.noConsumer, CODES.noStream);
}

/** The oldest offset that a consumer still needs. */
export function floorOf({ num_ack_pending, delivered, ack_floor, config }: ConsumerInfo): number {
  const start = (config.opt_start_seq ?? 1) - 1;
  // A new leader reports none pending until it has loaded them.
  const idle = num_ack_pending === 0 && ack_floor.consumer_seq === delivered.consumer_seq;
  return Math.max(start, idle ? delivered.stream_seq : ack_floor.stream_seq);
}

export function lagOf(consumer: ConsumerInfo): number {
  return consumer.num_pending + consumer.num_ack_pending;
}

/** Lists every consumer of a stream. If one were missed, what it has not read would be purged. */
export function listConsumers(api: Api, stream: string): Promise<ConsumerInfo[]> {
  return list<ConsumerInfo>(api, `CONSUMER.LIST.${stream}`, {}, "consumers", ({ name }) => name);
}

export function listStreams(api: Api, subject: string): Promise<StreamInfo[]> {
  return list<StreamInfo>(api, "STREAM.LIST", { subject }, "streams", ({ config }) => config.name);
}

/** Pages overlap by one item, to show if the list has shifted. If so, it starts again. */
function list<T>(
  api: Api,
  endpoint: string,
  query: object,
  field: string,
  nameOf: (item: T) => string,
): Promise<T[]> {
  type Page = { total: number; missing?: string[] } & Record<string, T[] | null>;
  return retryUntilFound(api, async () => {
    const all: T[] = [];
    while (true) {
      const last = all.pop();
      const page = await api.call<Page>(endpoint, { ...query, offset: all.length }, CODES.noStream);
      if (page === undefined) return [];
      const items = page[field] ?? [];
      const shifted = last && (!items[0] || nameOf(items[0]) !== nameOf(last));
      if (shifted || page.missing?.length) return undefined;
      all.push(...items);
      // Two nodes that both think they lead a consumer answer for it, and another is left out.
      if (new Set(all.map(nameOf)).size < all.length) return undefined;
      if (all.length >= page.total) return all;
      if (items.length < 2) return undefined; // The next page would be this one again.
    }
  });
}

async function retryUntilFound<T>(api: Api, attempt: () => Promise<T | undefined>): Promise<T> {
  const deadline = api.link.runningTime() + RETRY_FOR_MS;
  for (let lastTry = false; !lastTry;) {
    lastTry = api.link.runningTime() > deadline;
    const result = await attempt();
    if (result !== undefined) return result;
    await api.link.sleep(RETRY_DELAY_MS);
  }
  throw new Unanswered();
}
