// The table `members` says which broker reads what: a row for each name that members go by, and each
// topic or pattern of theirs. `consumer` is their group, or 0.

import type { Membership } from "../../../storage/peers.ts";
import { namesOf, type Selector, selects } from "../../../storage/selector.ts";
import { type Exact, fromExact, toExact } from "../schema.ts";
import type { SharedStore } from "./store.ts";

/** One of these is `null`. */
export interface Wants {
  readonly topic: Exact | null;
  readonly pattern: Exact | null;
}

export function selectorOf({ topic, pattern }: Wants): Selector {
  return topic === null ? { match: fromExact(pattern!) } : [fromExact(topic)];
}

interface Reader extends Wants {
  readonly broker: number;
  readonly name: Exact;
  readonly skips: number;
}

/** The `generation` of a broker that has failed to claim a partition. It is given no more. */
export const ABSENT = -1;

const READERS = "SELECT broker, name, skips, topic, pattern FROM members WHERE consumer = ?1";

/** Writes this broker's rows, and reads everyone's. */
export class Members {
  readonly #store: SharedStore;
  /** The consumers that have members or rows, each with its number in `subscription`. */
  readonly #numbers = new Map<Membership, number>();
  #lastNumber = 0;
  readonly #changed = new Set<Membership>();

  constructor(store: SharedStore) {
    this.#store = store;
  }

  get any(): boolean {
    return this.#numbers.size > 0;
  }

  changed(consumer: Membership): void {
    if (!this.#numbers.has(consumer)) this.#numbers.set(consumer, ++this.#lastNumber);
    this.#changed.add(consumer);
    this.#store.writer.nudge();
  }

  /** Has the rows of a group, or all rows, written again. They then have its latest `generation`. */
  renew(group?: string): void {
    for (const consumer of this.#numbers.keys()) {
      if (consumer.name === (group ?? consumer.name)) this.changed(consumer);
    }
  }

  /** Has a group's partitions dealt out without `broker`, inside a commit, until that writes again. */
  passOver(broker: number, group: number, name: string): void {
    const { db, feed } = this.#store;
    db.run(
      "UPDATE members SET generation = ? WHERE consumer = ? AND broker = ?",
      ABSENT,
      group,
      broker,
    );
    feed.tell("group", name);
    this.renew(name);
  }

  /** Writes the rows that have changed, inside a commit. Returns the groups that they are of. */
  save(): Set<number> {
    const { db, brokers, consumers, feed } = this.#store;
    const groups = new Set<number>();
    for (const consumer of this.#changed) {
      const { name, grouped, skips, members } = consumer;
      const key = [brokers.id, this.#numbers.get(consumer)!];
      db.run("DELETE FROM members WHERE broker = ? AND subscription = ?", ...key);
      const group = grouped ? consumers.find(name)?.id : 0;
      if (group === undefined) continue;
      if (grouped) groups.add(group);
      const sql = `INSERT INTO members VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7,
        coalesce((SELECT generation FROM groups WHERE id = ?3), 0))`;
      for (const [name, topic, pattern] of rowsOf(members)) {
        db.run(sql, ...key, group, name, topic, pattern, Number(skips));
      }
    }
    if (groups.size > 0) feed.tell("members"); // A pause may be waiting for them.
    for (const { grouped, members, topics } of this.#changed) {
      if (!grouped && members.length === 0) this.#dropHolds(topics);
    }
    return groups;
  }

  /** A lone subscription has ended. A topic that is open sees to its own holds. */
  #dropHolds(topics: Selector): void {
    const { db, brokers, feed, host: { mirror } } = this.#store;
    if (!("match" in topics) && topics.every((name) => mirror.topic(name))) return;
    const sql = `SELECT DISTINCT id, topic, number
      FROM holds JOIN partitions ON id = partition WHERE broker = ?`;
    for (const [id, exact, number] of db.tuples<[number, Exact, number]>(sql, brokers.id)) {
      const topic = fromExact(exact);
      if (mirror.topic(topic) || !selects(topics, topic)) continue;
      if (this.readersOf(0, topic).some(({ broker }) => broker === brokers.id)) continue;
      db.run("DELETE FROM holds WHERE partition = ? AND broker = ?", id, brokers.id);
      feed.tell("progress", topic, number);
    }
  }

  saved(): void {
    for (const consumer of this.#changed) {
      const gone = consumer.members.length === 0;
      if (gone) this.#numbers.delete(consumer);
      // A new group gets its rows once it is stored itself.
      if (gone || !consumer.grouped || this.#store.consumers.find(consumer.name)) {
        this.#changed.delete(consumer);
      }
    }
  }

  /** The members of a group that read `topic`, or for 0 the lone subscriptions that do. */
  readersOf(consumer: number, topic: string): Reader[] {
    const sql = `${READERS} AND topic = ?2 UNION ALL ${READERS} AND topic IS NULL`;
    return this.#store.db.all<Reader>(sql, consumer, toExact(topic))
      .filter((row) => selects(selectorOf(row), topic));
  }

  /** The brokers that have a subscription of that name, or a group, that reads `topic`. */
  brokersWith(name: string, topic: string): number[] {
    const { db, consumers } = this.#store;
    const sql = "SELECT broker, topic, pattern FROM members WHERE name = ? OR consumer = ?";
    return db.all<Reader>(sql, toExact(name), consumers.find(name)?.id ?? -1)
      .filter((row) => selects(selectorOf(row), topic)).map(({ broker }) => broker);
  }

  /** The other brokers that have members of a group, and have yet to confirm `generation`. */
  othersIn(group: number, generation = Number.MAX_SAFE_INTEGER): number[] {
    const { db, brokers } = this.#store;
    const sql = `SELECT DISTINCT broker FROM members
      WHERE consumer = ? AND broker != ? AND generation < ?`;
    return db.read(() => db.tuples<[number]>(sql, group, brokers.id, generation)).map(([id]) => id);
  }
}

type Row = [name: Exact, topic: Exact | null, pattern: Exact | null];

function rowsOf(members: Membership["members"]): Iterable<Row> {
  const rows = new Map<string, Row>();
  for (const { name, topics } of members) {
    const exact = toExact(name);
    for (const topic of namesOf(topics)) {
      rows.set(`${name}\n${topic}`, [exact, toExact(topic), null]);
    }
    if ("match" in topics) {
      rows.set(`${name}\t${topics.match}`, [exact, null, toExact(topics.match)]);
    }
  }
  return rows.values();
}
