// The consumers that groups and subscriptions have on a topic's stream.

import type { GroupSpec } from "../../storage/engine.ts";
import type { Api } from "./api.ts";
import { type ConsumerKind, consumerName, tokenOf } from "./format.ts";
import {
  type ConsumerInfo,
  createConsumer,
  lagOf,
  listConsumers,
  NANOS_PER_MS,
  putConsumer,
} from "./jetstream.ts";
import type { Partition } from "./partition.ts";
import type { StreamState, TopicStream } from "./stream.ts";

/** How long after a member falls silent its message goes to another. */
export const ACK_WAIT_MS = 10_000;
/** How many partitions are set up at once. A cluster takes too long over a thousand together. */
const PARALLEL = 32;

/** The consumer of a group or subscription, as the server has listed it. */
export interface OwnConsumer {
  readonly kind: ConsumerKind;
  readonly partition: number;
  /** The name of its group or subscription. */
  readonly name: string;
  readonly info: ConsumerInfo;
  /** Whether it is of a group without order. */
  readonly unordered: boolean;
  /** How many messages it has not settled, and how many of those are in the waiting stream. */
  readonly lag: number;
  readonly waiting: number;
}

/** What names a partition on the server. */
export type Place = Pick<Partition, "epoch" | "index">;

/** The order of the group that a consumer belongs to. */
export function orderOf({ config }: ConsumerInfo): GroupSpec["order"] {
  return config.max_ack_pending === 1 ? "partition" : "none";
}

/** Lists the consumers of every broker's groups and subscriptions, and leaves out any others. */
export async function listOwnConsumers(api: Api, stream: TopicStream): Promise<OwnConsumer[]> {
  return await toOwnConsumers(api, stream, await listConsumers(api, stream.name));
}

/** The same, among `all` that the stream has. */
export async function toOwnConsumers(
  api: Api,
  stream: TopicStream,
  all: ConsumerInfo[],
): Promise<OwnConsumer[]> {
  const own = all.flatMap((info) => {
    const [, kind, partition] = /^([gsk])_.+_(\d+)$/.exec(info.name) ?? [];
    const { description } = info.config;
    if (!kind || !description?.startsWith('"')) return [];
    const name = JSON.parse(description);
    const unordered = kind === "g" && orderOf(info) === "none";
    return { kind: kind as ConsumerKind, partition: Number(partition), name, info, unordered };
  });
  // Second, so that a job that moves there meanwhile is counted twice rather than not at all.
  const waiters = own.some((c) => c.unordered) ? await listConsumers(api, stream.waiting.name) : [];
  const counts = new Map(waiters.map((info) => [info.name, lagOf(info)]));
  return own.map((consumer) => {
    const waiting = counts.get(consumer.info.name) ?? 0;
    return { ...consumer, lag: lagOf(consumer.info) + waiting, waiting };
  });
}

/** It includes the epoch, so that a cursor never pulls from a later topic of the same name. */
export function groupConsumerName(
  group: string,
  { epoch, index }: Place,
  kind: ConsumerKind = "g",
): string {
  return consumerName(kind, `${tokenOf(group)}_${epoch.slice(0, 8)}`, index);
}

/** Gives a group's consumer its order. If none was `found`, makes one that begins at `start`. */
export async function setUpGroupConsumer(
  api: Api,
  { stream, state }: { stream: TopicStream; state: StreamState | undefined },
  { name: group, order }: Pick<GroupSpec, "name" | "order">,
  partition: Place,
  found: ConsumerInfo | undefined,
  start: number,
): Promise<ConsumerInfo> {
  const name = groupConsumerName(group, partition);
  const max_ack_pending = order === "partition" ? 1 : -1;
  const config = {
    description: JSON.stringify(group),
    ack_policy: "explicit",
    ack_wait: ACK_WAIT_MS * NANOS_PER_MS,
    max_ack_pending,
  };
  const { waiting } = stream;
  if (order === "none") {
    const filter_subject = `${waiting.rootOf(group, partition)}*`;
    const copies = state?.info.config.num_replicas ?? 1;
    await waiting.addConsumer(name, { ...config, filter_subject }, copies);
  }
  const info = found ?? await createConsumer(api, stream.name, name, {
    ...config,
    filter_subject: stream.subject(partition.index),
    deliver_policy: "by_start_sequence",
    opt_start_seq: start + 1,
  });
  if (orderOf(info) === order) return info;
  return await putConsumer(api, stream.name, name, { ...info.config, max_ack_pending });
}

/** Maps `items` a few at a time. After a failure it begins no more, and rejects once all is still. */
export async function mapFew<T, U>(
  items: readonly T[],
  map: (item: T, index: number) => Promise<U>,
  parallel: number = PARALLEL,
): Promise<U[]> {
  const results: U[] = [];
  const failures: unknown[] = [];
  const remaining = items.entries();
  const work = async () => {
    for (const [index, item] of remaining) {
      if (failures.length === 0) results[index] = await map(item, index);
    }
  };
  await Promise.all(items.slice(0, parallel).map(() => work().catch((e) => failures.push(e))));
  if (failures.length > 0) throw failures[0];
  return results;
}
