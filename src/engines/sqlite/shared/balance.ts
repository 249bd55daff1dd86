// Chooses the broker that each partition of a group should belong to: its `assignee`. Whoever changes
// the members or the partitions does so in the same commit, so there is no leader. A partition stays
// where it is unless moving it makes the shares more even.

import { selects } from "../../../storage/selector.ts";
import type { Database } from "../database.ts";
import { type Exact, fromExact } from "../schema.ts";
import { ABSENT, selectorOf, type Wants } from "./members.ts";

const ASSIGN = "UPDATE positions SET assignee = ? WHERE partition = ? AND consumer = ?";

/** How many partitions of a group each broker has, and which brokers may have which. */
export class Shares {
  readonly #db: Database;
  readonly #group: number;
  readonly #byTopic = new Map<string, number[]>();
  readonly #patterns: (Wants & { broker: number })[] = [];
  #counts: Map<number | null, number> | undefined;

  constructor(db: Database, group: number) {
    this.#db = db;
    this.#group = group;
    const sql =
      "SELECT DISTINCT broker, topic, pattern FROM members WHERE consumer = ? AND generation != ?";
    for (const row of db.all<Wants & { broker: number }>(sql, group, ABSENT)) {
      if (row.topic === null) {
        this.#patterns.push(row);
      } else {
        const topic = fromExact(row.topic);
        this.#byTopic.set(topic, [...this.#byTopic.get(topic) ?? [], row.broker]);
      }
    }
  }

  /** The brokers that have a member that reads `topic`. */
  readersOf(topic: string): number[] {
    const matching = this.#patterns.filter((row) => selects(selectorOf(row), topic));
    return [...this.#byTopic.get(topic) ?? [], ...matching.map(({ broker }) => broker)];
  }

  countOf(broker: number): number {
    const sql = "SELECT assignee, count(*) FROM positions WHERE consumer = ? GROUP BY assignee";
    this.#counts ??= new Map(this.#db.tuples<[number | null, number]>(sql, this.#group));
    return this.#counts.get(broker) ?? 0;
  }

  /** The reader of `topic` that has the least. */
  poorest(topic: string): number | null {
    return this.readersOf(topic).reduce<number | null>(
      (best, broker) => best === null || this.countOf(broker) < this.countOf(best) ? broker : best,
      null,
    );
  }

  move(partition: number, from: number | null, to: number | null): void {
    this.#db.run(ASSIGN, to, partition, this.#group);
    const counts = this.#counts;
    counts?.set(from, (counts.get(from) ?? 0) - 1).set(to, (counts.get(to) ?? 0) + 1);
  }
}

interface Place {
  readonly partition: number;
  readonly topic: string;
  readonly number: number;
  readonly owner: number | null;
  assignee: number | null;
  moved?: true;
}

/** Deals a group's partitions out again, inside a commit. Returns them all. */
export function rebalance(db: Database, group: number): Place[] {
  const shares = new Shares(db, group);
  const sql = `SELECT partition, topic, number, owner, assignee
    FROM positions JOIN partitions ON id = partition WHERE consumer = ?`;
  const places: Place[] = db.all<Omit<Place, "topic"> & { topic: Exact }>(sql, group)
    .map((row) => ({ ...row, topic: fromExact(row.topic) }));
  const move = (place: Place, to: number | null) => {
    if (to === place.assignee) return;
    shares.move(place.partition, place.assignee, to);
    place.assignee = to;
    place.moved = true;
  };
  for (const place of places) {
    const { topic, assignee } = place;
    if (!shares.readersOf(topic).includes(assignee!)) move(place, shares.poorest(topic));
  }
  // Each move makes the shares more even, so this comes to an end.
  for (let uneven = true; uneven;) {
    uneven = false;
    for (const place of places) {
      const poorest = shares.poorest(place.topic);
      if (poorest === null || poorest === place.assignee) continue;
      if (shares.countOf(place.assignee!) - shares.countOf(poorest) < 2) continue;
      move(place, poorest);
      uneven = true;
    }
  }
  return places;
}
