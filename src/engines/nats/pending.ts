// What the server has of the messages that groups have begun and not settled.

import type { Unsettled } from "../../storage/entry.ts";
import { decode } from "../codec/codec.ts";
import { unpackThrown } from "../codec/thrown.ts";
import { listOwnConsumers, mapFew, type OwnConsumer } from "./consumers.ts";
import { attemptsKey, metadataOf } from "./format.ts";
import { floorOf, type StoredMessage } from "./jetstream.ts";
import { recordOf } from "./job.ts";
import { type AttemptsRecord, type PartitionRecord, waitOf } from "./lease.ts";
import type { NatsTopic } from "./topic.ts";

/** Up to `limit` for each partition of each group, or of one. */
export async function pendingOn(
  topic: NatsTopic,
  group: string | undefined,
  limit: number,
): Promise<Unsettled[]> {
  // Or what this broker has just settled would be listed.
  const cursors = topic.partitions.flatMap(({ cursors }) => [...cursors]);
  await Promise.all(cursors.map((cursor) => cursor.flushAcks()));
  const consumers = (await listOwnConsumers(topic.context.api, topic.stream))
    .filter(({ kind, name }) => kind === "g" && name === (group ?? name));
  const found = await mapFew(consumers, (consumer) => {
    return consumer.unordered ? jobsOf(topic, consumer, limit) : messageOf(topic, consumer);
  });
  return found.flat();
}

/** A group in order has at most one message out in a partition. */
async function messageOf(topic: NatsTopic, consumer: OwnConsumer): Promise<Unsettled[]> {
  const { context: { records }, stream, partitions } = topic;
  const { name, partition, info } = consumer;
  if (info.num_ack_pending === 0) return [];
  const [message, found] = await Promise.all([
    stream.read(floorOf(info), partition),
    records.getJson<PartitionRecord>(attemptsKey(stream.token, name, partition)),
  ]);
  if (message === undefined) return [];
  const offset = message.seq - 1;
  const record = found?.id === partitions[partition]!.ids.at(offset) ? found : undefined;
  const inHand = record?.handedBack !== info.delivered.consumer_seq && waitOf(record) <= 0;
  return unsettledOf(topic, consumer, message, offset, record ?? { spent: 0, error: null }, inHand);
}

/** A job is in the waiting stream once it has failed, or has been in hand for a while. */
async function jobsOf(
  topic: NatsTopic,
  consumer: OwnConsumer,
  limit: number,
): Promise<Unsettled[]> {
  if (consumer.waiting === 0) return [];
  const { waiting } = topic.stream;
  const root = waiting.rootOf(consumer.name, topic.partitions[consumer.partition]!);
  const { offsets } = await waiting.offsets(root);
  const found: Unsettled[] = [];
  while (offsets.length > 0 && found.length < limit) {
    const jobs = await mapFew(offsets.splice(0, Math.min(limit, 1000)), async (offset) => {
      const message = await waiting.read(root, offset);
      if (message === undefined) return [];
      const record = recordOf(message);
      // The copy of a job in hand counts its member as lost, for the time after the ack wait.
      const inHand = record.losses !== undefined && waitOf(record) > 0;
      return unsettledOf(topic, consumer, message, offset, record, inHand);
    });
    found.push(...jobs.flat());
  }
  return found;
}

function unsettledOf(
  { name: topic, partitions, host, context }: NatsTopic,
  { name: subscription, partition }: OwnConsumer,
  message: StoredMessage,
  offset: number,
  record: AttemptsRecord,
  inHand: boolean,
): Unsettled[] {
  const { spent, error, backoff } = record;
  if (!inHand && spent === 0 && !error && !backoff) return []; // It was handed back untried.
  const id = partitions[partition]!.ids.at(offset);
  const stored = { id, topic, partition, offset, ...metadataOf(message, message) };
  const entry = decode({ ...stored, encoded: message.data }, context.codec, host.clones(topic));
  const retryAt = inHand ? null : Math.round(Date.now() + Math.max(0, waitOf(record)));
  return [{ entry: { ...entry, spent, error: unpackThrown(error) }, subscription, retryAt }];
}
