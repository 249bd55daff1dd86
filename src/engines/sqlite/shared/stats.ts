import type { LocalCursor } from "../../../log/cursor.ts";
import type { GroupState, PendingFilter } from "../../../storage/engine.ts";
import type { Stub, Unsettled } from "../../../storage/entry.ts";
import type { SharedPartition } from "./partition.ts";
import type { SharedStore } from "./store.ts";
import type { SharedTopic } from "./topic.ts";

/** The groups that other brokers read a topic for, and their slowest lone subscriptions. */
export function readersElsewhere(
  { store: { consumers, members }, subscribers }: SharedTopic,
  logs: readonly SharedPartition[],
): GroupState[] {
  const cursors = Map.groupBy(logs.flatMap((log) => log.cursors()), (cursor) => cursor.subscriber);
  const lone = logs.flatMap(({ holds }) => holds.others);
  const states: GroupState[] = [];
  for (const subscriber of subscribers) {
    const own = cursors.get(subscriber) ?? []; // A topic has no cursors before its first message.
    const group = subscriber.group && consumers.find(subscriber.group.name);
    if (!group?.stored) continue;
    const { name, paused } = group.stored;
    const brokers = members.othersIn(group.id).length;
    if (brokers > 0) states.push({ ...figuresOf(own), name, paused, brokers });
  }
  for (const [name, own] of Map.groupBy(lone, ({ subscriber }) => subscriber.name)) {
    states.push({ ...figuresOf(own), name, paused: false, brokers: 1 });
  }
  return states;
}

export function firstInLine(
  store: SharedStore,
  { topic, subscription }: PendingFilter,
  limit: number,
): Unsettled[] {
  const topics = store.host.mirror.topics() as SharedTopic[];
  const standbys = topics.flatMap(({ name, standbys }) => (topic ?? name) === name ? standbys : []);
  return [...Map.groupBy(standbys, ({ group }) => group?.stored)]
    .filter(([group]) => group?.paused === false && (subscription ?? group.name) === group.name)
    .flatMap(([group, standbys]) => store.readElsewhere(group!.name) ? standbys : [])
    .flatMap((standby) => {
      const first = standby.firstInLine();
      return first ? { standby, ...first } : [];
    })
    .sort((one, other) => one.timestamp - other.timestamp)
    .slice(0, limit)
    .flatMap(({ standby, offset }) => {
      const entry = standby.load({ offset } as Stub);
      return entry ? { entry, subscription: standby.subscriber.name, retryAt: null } : [];
    });
}

function figuresOf(cursors: LocalCursor[]): Pick<GroupState, "lag" | "oldestAt"> {
  const lag = cursors.reduce((sum, { end, progress }) => sum + end - progress, 0);
  const oldest = Math.min(...cursors.map(({ oldestAt }) => oldestAt ?? Infinity));
  return { lag, oldestAt: oldest === Infinity ? null : oldest };
}
