// Sets up the consumers of a new subscriber or group.

import { cannot } from "../../base/check.ts";
import { isDate } from "../../base/rules.ts";
import type { GroupSpec, StartPosition, Subscriber } from "../../storage/engine.ts";
import { isExact, locate, notSingle, startOn } from "../../storage/start.ts";
import type { NatsContext } from "./context.ts";
import { GroupCursor } from "./group_cursor.ts";
import {
  checkStillReads,
  createGroupConsumer,
  groupConsumerName,
  registerGroup,
  setTopicsOfGroup,
  topicsOfGroup,
} from "./groups.ts";
import { type ConsumerInfo, consumerInfo } from "./jetstream.ts";
import { LoneCursor } from "./lone_cursor.ts";
import type { NatsTopic } from "./topic.ts";

/** Whether the subscriber has not left, nor the topic been forgotten, during the set-up. */
function isWanted(topic: NatsTopic, subscriber: Subscriber): boolean {
  return topic.subscribers.has(subscriber) && !topic.forgotten;
}

/** Where each partition starts, and how many messages are missed by starting there. */
async function startsOf(
  topic: NatsTopic,
  from: StartPosition,
  skips: boolean,
): Promise<{ offsets: number[]; missed: number }> {
  const { partitions, stream } = topic;
  if (startOn(topic, from, true) !== "latest") await topic.purger.sweep();
  const state = await topic.refresh();
  if (state === undefined) {
    throw new Error(`${cannot("subscribe to", topic.name)}: the topic was deleted`);
  }
  const { start, end } = state;
  if (isExact(from)) {
    if (partitions.length > 1) throw notSingle(topic.name);
    const { offset, missed } = locate(
      topic.name,
      from,
      { ids: partitions[0]!.ids, start, end },
      skips,
    );
    return { offsets: [offset], missed };
  }
  // A cursor must not start before its partition does, since only a delivery moves it on.
  const offsets = partitions.map(async ({ index }) => {
    const oldest = from === "latest" ? end : await stream.startOf(state, index) ?? end;
    if (!isDate(from)) return oldest;
    return Math.max(oldest, await stream.seek(index, from.getTime()));
  });
  return { offsets: await Promise.all(offsets), missed: 0 };
}

export async function subscribeAlone(
  topic: NatsTopic,
  subscriber: Subscriber,
  from: StartPosition,
): Promise<void> {
  const { offsets, missed } = await startsOf(topic, from, subscriber.skips);
  const cursors = topic.partitions.map((partition) => new LoneCursor(topic, partition, subscriber));
  const opened = await Promise.allSettled(
    cursors.map((cursor, index) => cursor.open(offsets[index]!)),
  );
  const failure = opened.find((result) => result.status === "rejected");
  if (failure || !isWanted(topic, subscriber)) {
    for (const cursor of cursors) cursor.close();
    if (failure) throw failure.reason;
    return;
  }
  for (const cursor of cursors) subscriber.attach(cursor);
  if (missed > 0) cursors[0]!.missed(missed);
}

/**
 * Checks `from` if the group lacks consumers on `topic`. Returns a function that makes those, and
 * resolves with all of them.
 */
async function planConsumers(
  topic: NatsTopic,
  group: string,
  from: StartPosition,
): Promise<() => Promise<ConsumerInfo[]>> {
  const { context: { api }, stream, partitions } = topic;
  const found = await Promise.all(
    partitions.map((partition) =>
      consumerInfo(api, stream.name, groupConsumerName(group, partition))
    ),
  );
  const { offsets = [] } = found.includes(undefined) ? await startsOf(topic, from, false) : {};
  return async () => {
    const consumers = await Promise.all(partitions.map((partition, index) => {
      return found[index] ?? createGroupConsumer(topic, group, partition, offsets[index]!);
    }));
    if (found.includes(undefined)) await checkStillReads(topic.context, group, topic.name);
    return consumers;
  };
}

export async function subscribeAsGroup(
  topic: NatsTopic,
  subscriber: Subscriber,
  from: StartPosition,
): Promise<void> {
  const { context, partitions } = topic;
  const group = subscriber.group!;
  let create = await planConsumers(topic, group.name, from);
  // Consumers that the first plan found may have gone with an earlier group of that name.
  if (await registerGroup(context, group)) create = await planConsumers(topic, group.name, from);
  const consumers = await create();
  if (!isWanted(topic, subscriber)) return;
  for (const partition of partitions) {
    const cursor = new GroupCursor(topic, partition, subscriber);
    cursor.update(consumers[partition.index]!);
    partition.attach(cursor);
    context.scheduler.startTicking(cursor);
    subscriber.attach(cursor);
  }
}

/** `topics` must be open. If this is cut short, the next call finishes it. */
export async function defineGroup(
  context: NatsContext,
  spec: GroupSpec,
  topics: readonly NatsTopic[],
  from: StartPosition,
): Promise<void> {
  const { name } = spec;
  const before = await topicsOfGroup(context, name) ?? [];
  const added = topics.filter((topic) => !before.includes(topic.name));
  if (isExact(from) && added.length > 1) throw notSingle(name, "create group");
  const plan = () => Promise.all(topics.map((topic) => planConsumers(topic, name, from)));
  let plans = await plan();
  // Consumers that the first plan found may have gone in a change that came before this one.
  if (await setTopicsOfGroup(context, spec)) plans = await plan();
  await Promise.all(plans.map((create) => create()));
}
