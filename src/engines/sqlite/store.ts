import type { Codec } from "../codec/codec.ts";
import type { Store } from "../../storage/engine.ts";
import type { GroupSpec } from "../../storage/follower.ts";
import type { Host } from "../../storage/host.ts";
import type { Stated, Topic } from "../../storage/topic.ts";
import type { Database } from "./database.ts";
import { SqliteLetters } from "./letters.ts";
import { type Exact, fromExact, toExact } from "./schema.ts";
import type { Shared } from "./shared.ts";
import { SqliteTopic } from "./topic.ts";
import { Writer } from "./writer.ts";

export class SqliteStore implements Store {
  readonly durable = true;
  readonly letters: SqliteLetters;
  readonly #shared: Shared;

  constructor(db: Database, codec: Codec | undefined, host: Host) {
    const writer = new Writer(db, host);
    this.#shared = { db, writer, codec, host, groups: new Set(), leases: new Set(), nextId: 0 };
    this.letters = new SqliteLetters(this.#shared);
  }

  topic(name: string, stated: Stated): Topic {
    // After a failed commit the file is behind, and may still have a topic that is deleted.
    if (this.#shared.writer.behind) this.#shared.writer.commit();
    return this.#shared.db.read(() => new SqliteTopic(this.#shared, name, stated));
  }

  topicNames(): string[] {
    const { db } = this.#shared;
    const rows = db.read(() => db.all<{ name: Exact }>("SELECT name FROM topics"));
    return rows.map(({ name }) => fromExact(name));
  }

  groups(): GroupSpec[] {
    const { db, groups } = this.#shared;
    type Row = { name: Exact; topics: string; ordering: GroupSpec["order"] };
    return db.read(() =>
      db.all<Row>("SELECT * FROM groups").map((row) => {
        const name = fromExact(row.name);
        groups.add(name);
        return { name, topics: JSON.parse(row.topics), order: row.ordering };
      })
    );
  }

  saveGroup({ name, topics, order }: GroupSpec): void {
    const { db, writer, groups } = this.#shared;
    if (groups.has(name)) return;
    groups.add(name); // Its positions are saved from here on, and so in the same commit.
    try {
      const values = [toExact(name), JSON.stringify(topics), order];
      writer.commit(() => db.run("REPLACE INTO groups VALUES (?, ?, ?)", ...values));
    } catch (error) {
      groups.delete(name);
      throw error;
    }
  }

  deleteGroup(name: string): void {
    const { db, writer, groups } = this.#shared;
    if (!groups.has(name)) return;
    // A note, so that no commit frees the group's backlog and leaves the group.
    groups.delete(name);
    writer.note({
      save(): void {
        db.run("DELETE FROM groups WHERE name = ?", toExact(name));
        db.run("DELETE FROM positions WHERE group_name = ?", toExact(name));
        db.run("DELETE FROM attempts WHERE group_name = ?", toExact(name));
      },
      saved(): void {},
    });
    writer.commit();
  }

  close(): void {
    const { db, writer, leases, host } = this.#shared;
    for (const lease of leases) lease.surrender();
    writer.close();
    try {
      db.close();
    } catch (cause) {
      host.report(db.failure("close", cause));
    }
  }
}
