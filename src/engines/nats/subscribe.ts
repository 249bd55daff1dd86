// Sets up the consumers of a new subscriber.

import { cannot } from "../../base/check.ts";
import type { StartPosition, Subscriber } from "../../storage/engine.ts";
import { isExact, locate, notSingle, startOn } from "../../storage/start.ts";
import { GroupCursor } from "./group_cursor.ts";
import { registerGroup } from "./groups.ts";
import { LoneCursor } from "./lone_cursor.ts";
import type { NatsTopic } from "./topic.ts";

/** Whether the subscriber has not left, nor the topic been forgotten, during the set-up. */
function isWanted(topic: NatsTopic, subscriber: Subscriber): boolean {
  return topic.subscribers.has(subscriber) && !topic.forgotten;
}

/** Where each partition starts, and how many messages are missed by starting there. */
async function startsOf(
  topic: NatsTopic,
  subscriber: Subscriber,
  from: StartPosition,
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
      subscriber.skips,
    );
    return { offsets: [offset], missed };
  }
  // A cursor must not start before its partition does, since only a delivery moves it on.
  const offsets = partitions.map(async ({ index }) => {
    const oldest = from === "latest" ? end : await stream.startOf(state, index) ?? end;
    if (!(from instanceof Date)) return oldest;
    return Math.max(oldest, await stream.seek(index, from.getTime()));
  });
  return { offsets: await Promise.all(offsets), missed: 0 };
}

export async function subscribeAlone(
  topic: NatsTopic,
  subscriber: Subscriber,
  from: StartPosition,
): Promise<void> {
  const { offsets, missed } = await startsOf(topic, subscriber, from);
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

export async function subscribeAsGroup(
  topic: NatsTopic,
  subscriber: Subscriber,
  from: StartPosition,
): Promise<void> {
  const cursors = topic.partitions.map((partition) =>
    new GroupCursor(topic, partition, subscriber)
  );
  const found = await Promise.all(cursors.map((cursor) => cursor.load()));
  const starts = found.includes(false) ? await startsOf(topic, subscriber, from) : undefined;
  await registerGroup(topic.context, subscriber.group!);
  const missing = cursors.filter((cursor) => !found[cursor.partition]);
  await Promise.all(missing.map((cursor) => cursor.create(starts!.offsets[cursor.partition]!)));
  if (!isWanted(topic, subscriber)) return;
  for (const cursor of cursors) {
    topic.partitions[cursor.partition]!.attach(cursor);
    topic.context.scheduler.startTicking(cursor);
    subscriber.attach(cursor);
  }
}
