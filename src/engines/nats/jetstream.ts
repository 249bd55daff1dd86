// The JetStream API's streams and consumers, as far as they are used.

import { type Api, CODES, Refused, RETRY_DELAY_MS, RETRY_FOR_MS, unanswered } from "./api.ts";
import { realNow } from "./clock.ts";

export const NANOS_PER_MS = 1e6;

export interface StreamConfig {
  name: string;
  description?: string;
  max_msgs_per_subject?: number;
}

export interface StreamInfo {
  config: StreamConfig;
  state: {
    messages: number;
    first_seq: number;
    last_seq: number;
    first_ts: string;
    /** How many messages each subject has, if that was asked for. */
    subjects?: Record<string, number>;
  };
}

export interface ConsumerInfo {
  name: string;
  config: { description?: string; opt_start_seq?: number; ack_wait: number };
  delivered: { stream_seq: number; consumer_seq: number };
  ack_floor: { stream_seq: number };
  num_ack_pending: number;
  num_pending: number;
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
    throw error;
  }
}

export async function readMessage(
  api: Api,
  stream: string,
  query: object,
): Promise<{ seq: number; data?: string } | undefined> {
  type Found = { message: { seq: number; data?: string } };
  const tolerated = [CODES.noMessage, CODES.noStream];
  return (await api.call<Found>(`STREAM.MSG.GET.${stream}`, query, ...tolerated))?.message;
}

/** Returns the number of messages that it removed. */
export async function purgeStream(api: Api, stream: string, query: object): Promise<number> {
  const done = await api.call<{ purged: number }>(`STREAM.PURGE.${stream}`, query, CODES.noStream);
  return done?.purged ?? 0;
}

export function consumerInfo(
  api: Api,
  stream: string,
  name: string,
): Promise<ConsumerInfo | undefined> {
  return api.call(`CONSUMER.INFO.${stream}.${name}`, undefined, CODES.noConsumer, CODES.noStream);
}

/** If another broker has just made a consumer of that name, returns that one. */
export async function createConsumer(
  api: Api,
  stream: string,
  name: string,
  config: object,
): Promise<ConsumerInfo> {
  try {
    const body = { stream_name: stream, config: { durable_name: name, ...config } };
    return (await api.call<ConsumerInfo>(`CONSUMER.DURABLE.CREATE.${stream}.${name}`, body))!;
  } catch (error) {
    const existing = error instanceof Refused && await consumerInfo(api, stream, name);
    if (existing) return existing;
    throw error;
  }
}

export async function deleteConsumer(api: Api, stream: string, name: string): Promise<void> {
  await api.call(`CONSUMER.DELETE.${stream}.${name}`, undefined, CODES.noConsumer, CODES.noStream);
}

/** The oldest offset that a consumer still needs. */
export function floorOf({ num_ack_pending, delivered, ack_floor, config }: ConsumerInfo): number {
  const start = (config.opt_start_seq ?? 1) - 1;
  return Math.max(start, num_ack_pending === 0 ? delivered.stream_seq : ack_floor.stream_seq);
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
      if (all.length >= page.total) return all;
      if (items.length < 2) return undefined; // The next page would be this one again.
    }
  });
}

async function retryUntilFound<T>(api: Api, attempt: () => Promise<T | undefined>): Promise<T> {
  const deadline = realNow() + RETRY_FOR_MS;
  while (realNow() < deadline) {
    const result = await attempt();
    if (result !== undefined) return result;
    await api.sleep(RETRY_DELAY_MS);
  }
  throw unanswered();
}
