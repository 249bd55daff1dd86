import type { Assignment } from "../delivery/assignment.ts";
import type { SubscriptionStats } from "../delivery/types.ts";
import type { Backlog } from "../storage/engine.ts";
import type { Entry } from "../storage/entry.ts";
import type { Parts } from "./parts.ts";
import { entriesInHand } from "./pending.ts";
import { assignmentsOf, type TopicHandle } from "./topics.ts";
import type { BrokerStats, TopicStats } from "./types.ts";

/** Opens the stored topics, as far as `maxTopics` allows, since only an open one has figures. */
export async function collectStats({ store, topics, context }: Parts): Promise<BrokerStats> {
  store.peers?.catchUp();
  if (store.server) await store.server.refresh();
  for (const name of store.topicNames(">")) {
    if (!topics.full && !topics.find(name)) topics.open([topics.get(name, "read stats")]);
  }
  const inHand = entriesInHand(context);
  const [deadLetters, ...described] = await Promise.all([
    context.deadLetters.count(),
    ...topics.all().map((handle) => describe(handle, inHand)),
  ]);
  return { deadLetters, topics: described };
}

/** For telemetry, which asks often. So unlike `stats` it opens no topic, and counts nothing else. */
export async function collectBacklogs({ store, topics, context }: Parts): Promise<Backlog[]> {
  const { server, peers } = store;
  const stored = server ? await server.backlogs() : [];
  const lags = new Map(
    stored.flatMap((one) => "subscriber" in one ? [[one.subscriber, one.lag]] : []),
  );
  peers?.catchUp();
  const inHand = entriesInHand(context);
  const own = topics.all().flatMap(assignmentsOf)
    .filter(({ group, peeks }) => !peeks && !(group && server))
    .map((assignment) => ({
      topic: assignment.topic.name,
      subscription: assignment.group?.name ?? assignment.members[0]?.policy.observer?.name,
      lag: Math.max(assignment.lag, lags.get(assignment) ?? 0),
      oldestAt: oldestAtOf(assignment, inHand.get(assignment)),
    }));
  return [...own, ...stored.filter((one) => "topic" in one)];
}

/** On an engine that answers at once, every figure is of the moment of the call. */
async function describe(
  handle: TopicHandle,
  inHand: Map<Assignment, Entry[]>,
): Promise<TopicStats> {
  const { topic } = handle;
  const state = topic.describe();
  const { held, scheduled, partitions, groups } = state instanceof Promise ? await state : state;
  const stored = new Map(groups?.map((group) => [group.name, group]));
  const subscriptions = assignmentsOf(handle).map((assignment): SubscriptionStats => {
    const { stats, group } = assignment;
    const shared = group && stored.get(group.name);
    if (!shared) return { ...stats, oldestAt: oldestAtOf(assignment, inHand.get(assignment)) };
    stored.delete(shared.name);
    const { paused, oldestAt, brokers } = shared;
    return { ...stats, paused, oldestAt, members: stats.members + brokers };
  });
  const idle = { inFlight: 0, acknowledged: 0, retried: 0, deadLettered: 0, skipped: 0 };
  for (const { brokers, ...group } of stored.values()) {
    subscriptions.push({ ...group, members: brokers, ...idle });
  }
  const { name, published, waiting: waitingPublishers } = topic;
  return { name, published, held, scheduled, waitingPublishers, partitions, subscriptions };
}

function oldestAtOf(assignment: Assignment, inHand: Entry[] = []): number | null {
  // A cursor does not count redriven letters, nor what a subscription that skips has taken.
  const failures = assignment.skips ? assignment.failures : [assignment.redrives?.failures ?? []];
  const gathered = assignment.skips ? assignment.readers.map(({ gathered }) => gathered) : [];
  const entries = [inHand, ...failures, ...gathered].flatMap((some) => [...some] as Entry[]);
  const oldest = [
    ...assignment.readers.map(({ cursor }) => cursor.oldestAt ?? Infinity),
    ...entries.map(({ timestamp }) => timestamp),
  ].reduce((a, b) => Math.min(a, b), Infinity);
  return oldest === Infinity ? null : oldest;
}
