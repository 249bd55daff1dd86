import type { GroupSpec, StoredGroup, Subscriber } from "../../storage/engine.ts";
import { selects } from "../../storage/selector.ts";
import { type Exact, FORGET_CONSUMER, FORGET_PLACE, fromExact, toExact } from "./schema.ts";
import type { SqliteStore } from "./store.ts";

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
  /** A group as the file has it, if it does. Only `StoredConsumers` writes this. */
  stored: StoredGroup | undefined;

  constructor(id: number) {
    this.id = id;
  }

  get grouped(): boolean {
    return this.id > 0;
  }

  /** Whether the file has it as a group that reads `topic`. */
  reads(topic: string): boolean {
    return this.stored !== undefined && selects(this.stored.topics, topic);
  }
}

/** The table of groups, and the ids of all consumers. */
export class StoredConsumers {
  readonly #store: SqliteStore;
  readonly #groups = new Map<string, StoredConsumer>();
  /** The group that was last given an id. */
  #newest: string | undefined;

  constructor(store: SqliteStore) {
    this.#store = store;
  }

  load(): StoredGroup[] {
    return this.#store.db.all<Row>("SELECT * FROM groups ORDER BY id").map((row) => this.#add(row));
  }

  /** Reads one group again, which another broker may have made, changed or deleted. */
  reload(name: string): StoredGroup | undefined {
    const row = this.#store.db.get<Row>("SELECT * FROM groups WHERE name = ?", toExact(name));
    if (row?.id !== this.#groups.get(name)?.id) this.forget(name);
    return row && this.#add(row);
  }

  #add({ id, name: exact, topics, ordering: order, paused }: Row): StoredGroup {
    const name = fromExact(exact);
    const group = this.#groups.get(name) ?? new StoredConsumer(id);
    this.#groups.set(name, group);
    group.stored = { name, topics: JSON.parse(topics), order, paused: paused === 1 };
    return group.stored;
  }

  get names(): string[] {
    return [...this.#groups.keys()];
  }

  /** The group of that name, if the file has it. */
  find(name: string): StoredConsumer | undefined {
    const group = this.#groups.get(name);
    return group?.stored && group;
  }

  forget(name: string): void {
    const group = this.#groups.get(name);
    if (group !== undefined) group.stored = undefined;
    this.#groups.delete(name);
  }

  /** A group that failed to be stored must not keep its id, which another broker may be given. */
  forgetUnstored(): void {
    if (this.#newest !== undefined && !this.find(this.#newest)) this.forget(this.#newest);
    this.#newest = undefined;
  }

  of({ group }: Subscriber): StoredConsumer {
    return group ? this.#group(group.name) : new StoredConsumer(this.#store.nextLoneId());
  }

  #group(name: string): StoredConsumer {
    const groups = this.#groups;
    if (!groups.has(name)) {
      groups.set(name, new StoredConsumer(this.#store.nextGroupId()));
      this.#newest = name;
    }
    return groups.get(name)!;
  }

  /** Stores a group with its places on new topics, and without those on topics that have gone. */
  save({ name, topics, order, paused }: StoredGroup): void {
    const { db, writer } = this.#store;
    const group = this.#group(name);
    const before = group.stored;
    group.stored = { name, topics, order, paused };
    try {
      writer.commit(() => {
        db.run(
          `INSERT INTO groups (id, name, topics, ordering, paused) VALUES (?1, ?2, ?3, ?4, ?5)
          ON CONFLICT (id) DO UPDATE SET topics = ?3, ordering = ?4, paused = ?5,
            generation = generation + 1`,
          ...[group.id, toExact(name), JSON.stringify(topics), order, Number(paused)],
        );
        if (before !== undefined) this.#forgetOtherTopics(group);
      });
    } catch (error) {
      group.stored = before;
      throw error;
    }
  }

  #forgetOtherTopics(group: StoredConsumer): void {
    const { db } = this.#store;
    const places = db.all<{ id: number; topic: Exact }>(
      "SELECT id, topic FROM positions JOIN partitions ON id = partition WHERE consumer = ?",
      group.id,
    );
    for (const { id, topic } of places) {
      if (group.reads(fromExact(topic))) continue;
      for (const sql of FORGET_PLACE) db.run(sql, id, group.id);
    }
  }

  delete(name: string): void {
    const group = this.#groups.get(name);
    if (group === undefined) return;
    const { db, writer } = this.#store;
    this.forget(name);
    // As a change, it outlasts a failed commit. Otherwise a later one could free the group's
    // backlog and leave the group.
    writer.add({
      save: () => {
        // If another broker has changed the group since a commit failed, this one has loaded it again.
        if (this.find(name)?.id === group.id) return;
        db.run("DELETE FROM groups WHERE id = ?", group.id);
        for (const sql of FORGET_CONSUMER) db.run(sql, group.id);
      },
      saved(): void {},
    });
    writer.commit();
  }
}
