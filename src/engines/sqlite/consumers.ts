import type { GroupSpec, StoredGroup, Subscriber } from "../../storage/engine.ts";
import { selects } from "../../storage/selector.ts";
import type { Database } from "./database.ts";
import { type Exact, FORGET_CONSUMER, FORGET_PLACE, fromExact, toExact } from "./schema.ts";
import type { Writer } from "./writer.ts";

interface Row {
  id: number;
  name: Exact;
  topics: string;
  ordering: GroupSpec["order"];
  paused: number;
}

/** Whose place a cursor's rows are about: a group, or one cursor of a lone subscription. */
export class StoredConsumer {
  readonly id: number;
  /** A group's topics as the file has them, if it does. Only `StoredConsumers` writes this. */
  topics: GroupSpec["topics"] | undefined;

  constructor(id: number) {
    this.id = id;
  }

  get grouped(): boolean {
    return this.id > 0;
  }

  /** Whether the file has it as a group that reads `topic`. */
  reads(topic: string): boolean {
    return this.topics !== undefined && selects(this.topics, topic);
  }
}

/** The table of groups, and the ids of all consumers. */
export class StoredConsumers {
  readonly #db: Database;
  readonly #writer: Writer;
  readonly #groups = new Map<string, StoredConsumer>();
  #lastGroupId = 0;
  #lastLoneId = 0;

  constructor(db: Database, writer: Writer) {
    this.#db = db;
    this.#writer = writer;
  }

  load(): StoredGroup[] {
    return this.#db.all<Row>("SELECT * FROM groups ORDER BY id").map((row) => {
      const spec = {
        name: fromExact(row.name),
        topics: JSON.parse(row.topics),
        order: row.ordering,
        paused: row.paused === 1,
      };
      const group = new StoredConsumer(this.#lastGroupId = row.id);
      group.topics = spec.topics;
      this.#groups.set(spec.name, group);
      return spec;
    });
  }

  of({ group }: Subscriber): StoredConsumer {
    return group ? this.#group(group.name) : new StoredConsumer(--this.#lastLoneId);
  }

  #group(name: string): StoredConsumer {
    if (!this.#groups.has(name)) this.#groups.set(name, new StoredConsumer(++this.#lastGroupId));
    return this.#groups.get(name)!;
  }

  /** Stores a group with its places on new topics, and without those on topics that have gone. */
  save({ name, topics, order, paused }: StoredGroup): void {
    const db = this.#db;
    const group = this.#group(name);
    const before = group.topics;
    group.topics = topics;
    try {
      this.#writer.commit(() => {
        db.run(
          `INSERT INTO groups (id, name, topics, ordering, paused) VALUES (?1, ?2, ?3, ?4, ?5)
          ON CONFLICT (id) DO UPDATE SET topics = ?3, ordering = ?4, paused = ?5`,
          ...[group.id, toExact(name), JSON.stringify(topics), order, Number(paused)],
        );
        if (before !== undefined) this.#forgetOtherTopics(group);
      });
    } catch (error) {
      group.topics = before;
      throw error;
    }
  }

  #forgetOtherTopics(group: StoredConsumer): void {
    const places = this.#db.all<{ id: number; topic: Exact }>(
      "SELECT id, topic FROM positions JOIN partitions ON id = partition WHERE consumer = ?",
      group.id,
    );
    for (const { id, topic } of places) {
      if (group.reads(fromExact(topic))) continue;
      for (const sql of FORGET_PLACE) this.#db.run(sql, id, group.id);
    }
  }

  delete(name: string): void {
    const group = this.#groups.get(name);
    if (group === undefined) return;
    this.#groups.delete(name);
    group.topics = undefined;
    // As a change, it outlasts a failed commit. Otherwise a later one could free the group's
    // backlog and leave the group.
    this.#writer.add({
      save: () => {
        this.#db.run("DELETE FROM groups WHERE id = ?", group.id);
        for (const sql of FORGET_CONSUMER) this.#db.run(sql, group.id);
      },
      saved(): void {},
    });
    this.#writer.commit();
  }
}
