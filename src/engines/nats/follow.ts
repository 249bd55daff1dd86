// Sets up the consumers of a new follower.

import { cannot } from "../../base/check.ts";
import type { Follower, StartPosition } from "../../storage/follower.ts";
import { isExact, locate, notSingle, startOn } from "../../storage/start.ts";
import type { Topic } from "../../storage/topic.ts";
import type { Source } from "./feed.ts";
import { GroupFeed } from "./group_feed.ts";
import { registerGroup } from "./groups.ts";
import type { Janitor } from "./janitor.ts";
import type { Partition } from "./partition.ts";
import { SoloFeed } from "./solo_feed.ts";

type Followed = Topic & Source & {
  readonly partitions: readonly Partition[];
  readonly janitor: Janitor;
};

function isWanted(topic: Followed, follower: Follower): boolean {
  return topic.followers.has(follower) && !topic.janitor.stopped;
}

/** Where each partition starts, and how many messages are missed by starting there. */
async function startsOf(
  topic: Followed,
  follower: Follower,
  from: StartPosition,
): Promise<{ offsets: number[]; missed: number }> {
  const { partitions, stream } = topic;
  if (startOn(topic, from, true) !== "latest") await topic.janitor.sweep();
  const state = await topic.look();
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
      follower.skips,
    );
    return { offsets: [offset], missed };
  }
  // Never before a partition's own start: a feed moves only by what is delivered.
  const offsets = partitions.map(async ({ index }) => {
    const oldest = from === "latest" ? end : await stream.startOf(state, index) ?? end;
    return from instanceof Date ? Math.max(oldest, await stream.seek(index, +from)) : oldest;
  });
  return { offsets: await Promise.all(offsets), missed: 0 };
}

export async function followAlone(
  topic: Followed,
  follower: Follower,
  from: StartPosition,
): Promise<void> {
  const { offsets, missed } = await startsOf(topic, follower, from);
  const feeds = topic.partitions.map((partition) => new SoloFeed(topic, partition, follower));
  const opened = await Promise.allSettled(feeds.map((feed, index) => feed.open(offsets[index]!)));
  const failure = opened.find((result) => result.status === "rejected");
  if (failure || !isWanted(topic, follower)) {
    for (const feed of feeds) feed.close();
    if (failure) throw failure.reason;
    return;
  }
  for (const feed of feeds) follower.attach(feed);
  if (missed > 0) feeds[0]!.reader.skip(missed, offsets[0]!);
}

export async function followAsGroup(
  topic: Followed,
  follower: Follower,
  from: StartPosition,
): Promise<void> {
  const feeds = topic.partitions.map((partition) => new GroupFeed(topic, partition, follower));
  const found = await Promise.all(feeds.map((feed) => feed.find()));
  const starts = found.includes(false) ? await startsOf(topic, follower, from) : undefined;
  await registerGroup(topic.shared, follower.shared!);
  await Promise.all(
    feeds.map((feed, index) => found[index] || feed.create(starts!.offsets[index]!)),
  );
  if (!isWanted(topic, follower)) return;
  for (const feed of feeds) {
    topic.partitions[feed.partition]!.feeds.add(feed);
    topic.shared.chores.start(feed);
    follower.attach(feed);
  }
}
