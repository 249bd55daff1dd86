// Brings a broker up to date with what the feed says that others have changed.

import { show } from "../../../base/show.ts";
import { type Exact, fromExact, MAX_OFFSET, OFFSET_BITS, toExact } from "../schema.ts";
import type { Item, News } from "./feed.ts";
import type { SharedStore } from "./store.ts";
import type { SharedTopic } from "./topic.ts";

const UNREAD = `EXISTS (SELECT 1 FROM messages
  WHERE id BETWEEN partition << ${OFFSET_BITS} | frontier
    AND partition << ${OFFSET_BITS} | ${MAX_OFFSET})`;
const IN_PARTITION = "partition = (SELECT id FROM partitions WHERE topic = ?1 AND number = ?2)";
const BACKLOG = `SELECT 1 FROM positions WHERE ${IN_PARTITION} AND (gaps > 0 OR ${UNREAD})
  UNION ALL SELECT 1 FROM holds
  WHERE ${IN_PARTITION} AND broker = ?3 AND (progress < frontier OR ${UNREAD}
    OR frontier < (SELECT start FROM partitions WHERE id = partition))`;
const TOPIC = "SELECT 1 FROM topics WHERE name = ?";

const namesPartition = (item: Item) => item.length === 3;

/**
 * It has to run in one snapshot of the file, and may be run again if it throws. Returns `false` if it
 * was all traffic on topics that no one reads here.
 */
export function applyNews(store: SharedStore, news: News | undefined): boolean {
  const { db, brokers, letters, scheduled, host: { mirror } } = store;
  let items = news?.items ?? everything(store);
  const has = (kind: Item[0]) => items.some((item) => item[0] === kind);
  const named = (wanted: Item[0]) =>
    new Set(items.flatMap(([kind, name]) => kind === wanted ? name! : []));
  const topicOf = (name: string) => mirror.topic(name) as SharedTopic | undefined;

  if (has("brokers") && !brokers.reload()) {
    takenForDead(store);
    items = everything(store);
  }
  // Deletions come first, so that nothing after them is taken for the topic or group that is gone.
  for (const name of named("topic")) topicOf(name)?.refresh();
  for (const name of named("group")) followGroup(store, name);
  // Those topics were read before the groups had cursors, and may have let go of their backlogs.
  if (has("group")) named("topic").forEach((name) => topicOf(name)?.refreshPartitions());
  const partitions = items.filter(namesPartition);
  for (const [name, some] of Map.groupBy(partitions, ([, name]) => name)) {
    topicOf(name)?.refreshPartitions(new Set(some.map(([, , number]) => number)));
  }
  for (const [kind, name, number] of partitions) {
    if (kind === "starved") topicOf(name)?.partition(number)?.turns.yield();
  }
  for (const name of named("schedule")) topicOf(name)?.schedule.plan();
  for (const [kind, name, number] of partitions) {
    if (kind === "work" && !topicOf(name) && hasBacklog(store, name, number)) mirror.offer(name);
  }
  for (const name of named("schedule")) {
    if (!topicOf(name) && db.get(TOPIC, toExact(name))) mirror.offer(name);
  }
  if (has("letters")) letters.changed();
  if (has("redrives")) letters.takeRequests();
  scheduled.adjustCount(news?.scheduled);
  return items.some((item) => !namesPartition(item) || topicOf(item[1])?.wanted);
}

/**
 * Whether a group, or a lone subscription of this broker, has anything left in a partition. Opening
 * one that has not could evict another, whose change of hands would be news in turn, without end.
 */
function hasBacklog({ db, brokers }: SharedStore, topic: string, number: number): boolean {
  return db.get(BACKLOG, toExact(topic), number, brokers.id) !== undefined;
}

/** What may have changed, for a broker that has missed some of the feed. */
function everything(store: SharedStore): Item[] {
  const { db, consumers, host: { mirror } } = store;
  const groups = db.tuples<[Exact]>("SELECT name FROM groups").map(([name]) => fromExact(name));
  const open = mirror.topics().map(({ name }) => name);
  return [
    ["brokers"],
    ["letters"],
    ["redrives"],
    ...[...consumers.names, ...groups].map((name): Item => ["group", name]),
    ...open.map((name): Item => ["topic", name]),
    ...store.topicNames(">").map((name): Item => ["schedule", name]),
  ];
}

function followGroup({ consumers, members, host: { mirror } }: SharedStore, name: string): void {
  const before = consumers.find(name);
  const group = consumers.reload(name);
  if (before !== undefined && before !== consumers.find(name)) mirror.groupDeleted(name);
  if (group === undefined) return;
  mirror.groupStored(group);
  members.renew(name);
}

/** Groups carry on from what is stored, once the broker is listed again. Lone subscriptions cannot. */
function takenForDead({ db, members, host }: SharedStore): void {
  const error = new Error(
    `Another broker took this one for dead, so it may have missed messages: its file beside ` +
      `${show(db.path)} was deleted, or this process opened it without SQLite`,
  );
  host.report(error);
  for (const { subscribers } of host.mirror.topics()) {
    for (const subscriber of [...subscribers]) {
      if (!subscriber.group) subscriber.fail(error);
    }
  }
  members.renew();
}
