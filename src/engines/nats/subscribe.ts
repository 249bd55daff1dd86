// Sets up the consumers of a new subscriber or group.

import { isDate } from "../../base/rules.ts";
import type { GroupSpec, StartPosition, Subscriber, WantedGroup } from "../../storage/engine.ts";
import { topicDeleted } from "../../storage/errors.ts";
import { isSame, namesOf } from "../../storage/selector.ts";
import { isExact, locate, notSingle, startOn } from "../../storage/start.ts";
import { groupConsumerName, mapFew, setUpGroupConsumer } from "./consumers.ts";
import type { NatsContext } from "./context.ts";
import { Refused } from "./errors.ts";
import {
  checkStillReads,
  deleteGroup,
  redefineGroup,
  registerGroup,
  revertGroup,
  topicsOfGroup,
} from "./groups.ts";
import { type ConsumerInfo, consumerInfo } from "./jetstream.ts";
import { LoneCursor } from "./lone_cursor.ts";
import { Membership } from "./membership.ts";
import type { NatsTopic } from "./topic.ts";

/** The groups that a subscribe is making, and how many of their topics it has yet to set up. */
const unfinished = new WeakMap<GroupSpec, number>();

/** Whether the subscriber has not left, nor the topic been forgotten, during the set-up. */
function isWanted(topic: NatsTopic, subscriber: Subscriber): boolean {
  return topic.subscribers.has(subscriber) && !topic.forgotten;
}

/** Where each partition starts, and how many messages are missed by starting there. */
export async function startsOf(
  topic: NatsTopic,
  from: StartPosition,
  skips: boolean,
): Promise<{ offsets: number[]; missed: number }> {
  const { partitions, stream } = topic;
  if (from !== "latest") await topic.purger.sweep();
  const state = await topic.refresh();
  if (state === undefined) {
    throw topicDeleted("subscribe to", topic.name);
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
  const offsets = await mapFew(partitions, async ({ index }) => {
    const oldest = from === "latest" ? end : await stream.startOf(state, index) ?? end;
    if (!isDate(from)) return oldest;
    return Math.max(oldest, await stream.seek(index, from.getTime()));
  });
  return { offsets, missed: 0 };
}

export async function subscribeAlone(
  topic: NatsTopic,
  subscriber: Subscriber,
  from: StartPosition,
): Promise<void> {
  const { offsets, missed } = await startsOf(topic, startOn(topic, from, true), subscriber.skips);
  const tally = { since: Math.max(...offsets), count: 0 };
  const cursors = topic.partitions.map((log) => new LoneCursor(topic, log, subscriber, tally));
  const close = () => cursors.forEach((cursor) => cursor.close());
  await mapFew(cursors, (cursor, index) => cursor.open(offsets[index]!)).catch((error) => {
    close();
    throw error;
  });
  if (!isWanted(topic, subscriber)) return close();
  for (const cursor of cursors) subscriber.attach(cursor);
  if (missed > 0) cursors[0]!.missed(missed);
}

/**
 * Checks `from` if the group lacks consumers on `topic`. Returns a function that makes those, and
 * resolves with all of them.
 */
async function planConsumers(
  topic: NatsTopic,
  name: string,
  from: StartPosition,
): Promise<(order: GroupSpec["order"]) => Promise<ConsumerInfo[]>> {
  const { context, stream, partitions } = topic;
  const found = await mapFew(
    partitions,
    (partition) => consumerInfo(context.api, stream.name, groupConsumerName(name, partition)),
  );
  const { offsets = [] } = found.includes(undefined)
    ? await startsOf(topic, startOn(topic, from, true), false)
    : {};
  return async (order) => {
    const consumers = await mapFew(partitions, (partition, index) => {
      return setUpGroupConsumer(
        context.api,
        topic,
        { name, order },
        partition,
        found[index],
        offsets[index]!,
      );
    });
    if (found.includes(undefined)) await checkStillReads(context, name, topic.name);
    return consumers;
  };
}

export async function subscribeAsGroup(
  topic: NatsTopic,
  subscriber: Subscriber,
  from: StartPosition,
): Promise<void> {
  const { context } = topic;
  const group = subscriber.group!;
  let create = await planConsumers(topic, group.name, from);
  if (await registerGroup(context, group)) {
    unfinished.set(group, namesOf(group.topics).length);
    // Consumers that the first plan found may have gone with an earlier group of that name.
    create = await planConsumers(topic, group.name, from);
  }
  const left = unfinished.get(group) ?? 0;
  unfinished.set(group, Math.max(0, left - 1));
  const consumers = await create(group.order).catch(async (error) => {
    // Half a group would hold publishers back for good.
    if (left > 0 && error instanceof Refused) await deleteGroup(context, group.name);
    throw error;
  });
  if (isWanted(topic, subscriber)) await Membership.join(topic, subscriber, consumers);
}

/** `topics` must be open. Returns the order. If this is cut short, the next call finishes it. */
export async function defineGroup(
  context: NatsContext,
  spec: WantedGroup,
  topics: readonly NatsTopic[],
  from: StartPosition,
): Promise<GroupSpec["order"]> {
  const { name } = spec;
  const known = await topicsOfGroup(context, name) ?? [];
  const added = topics.filter((topic) => !known.includes(topic.name));
  if (isExact(from) && added.length > 1) throw notSingle(name, "create group");
  const plan = () => Promise.all(topics.map((topic) => planConsumers(topic, name, from)));
  let plans = await plan();
  const before = await redefineGroup(context, spec);
  const { order = before.order } = spec;
  // Consumers that the first plan found may have gone in a change that came before this one.
  if (!isSame(before.topics, spec.topics)) plans = await plan();
  await mapFew(plans, (create) => create(order)).catch(async (error) => {
    // On the topics that were new, half a group would hold publishers back for good.
    if (error instanceof Refused) await revertGroup(context, name, before);
    throw error;
  });
  return order;
}
