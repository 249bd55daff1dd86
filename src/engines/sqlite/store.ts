import type { StatedConfig } from "../../storage/config.ts";
import type { GroupSpec, Host, Store, Topic } from "../../storage/engine.ts";
import type { Codec } from "../codec/codec.ts";
import type { Database } from "./database.ts";
import { SqliteLetters } from "./letters.ts";
import type { Position } from "./position.ts";
import { type Exact, fromExact, MAX_PARTITIONS, toExact } from "./schema.ts";
import { SqliteTopic } from "./topic.ts";
import { Writer } from "./writer.ts";

/** One open file, and what its topics share. */
export class SqliteStore implements Store {
  readonly durable = true;
  readonly db: Database;
  readonly writer: Writer;
  readonly codec: Codec | undefined;
  readonly host: Host;
  readonly letters: SqliteLetters;
  /** The names of the stored groups. */
  readonly #groups = new Set<string>();
  /** The positions whose reach has to be taken back for a stop to count as clean. */
  readonly #reaching = new Set<Position>();
  /** Where the search for a free partition id starts. */
  #nextId = 0;

  constructor(db: Database, codec: Codec | undefined, host: Host) {
    this.db = db;
    this.writer = new Writer(db, host);
    this.codec = codec;
    this.letters = new SqliteLetters(this);
    this.host = host;
  }

  topic(name: string, stated: StatedConfig): Topic {
    // After a failed commit the file is behind, and may still have a topic that is deleted.
    if (this.writer.behind) this.writer.commit();
    return this.db.read(() => new SqliteTopic(this, name, stated));
  }

  topicNames(pattern: string): string[] {
    const { db } = this;
    const parts = pattern.toWellFormed().split(".");
    const prefix = parts.join(".").split(/[*>]/)[0]!;
    const glob = parts
      .map((part) => part === "*" || part === ">" ? "*" : part.replace(/[*?[]/g, "[$&]"))
      .join(".");
    // The range lets SQLite use its index. No byte of UTF-8 is FF, and the names that are stored as
    // bytes sort after all text.
    const sql = `SELECT name FROM topics
      WHERE name >= ? AND name < ? || CAST(x'ff' AS TEXT) AND name GLOB ?
      UNION ALL SELECT name FROM topics WHERE name >= x''`;
    const rows = db.read(() => db.all<{ name: Exact }>(sql, prefix, prefix, glob));
    return rows.map(({ name }) => fromExact(name));
  }

  groups(): GroupSpec[] {
    const { db } = this;
    type Row = { name: Exact; topics: string; ordering: GroupSpec["order"] };
    return db.read(() =>
      db.all<Row>("SELECT * FROM groups").map((row) => {
        const name = fromExact(row.name);
        this.#groups.add(name);
        return { name, topics: JSON.parse(row.topics), order: row.ordering };
      })
    );
  }

  hasGroup(name: string): boolean {
    return this.#groups.has(name);
  }

  saveGroup({ name, topics, order }: GroupSpec): void {
    if (this.hasGroup(name)) return;
    this.#groups.add(name); // Its positions are saved from here on, and so in the same commit.
    try {
      const values = [toExact(name), JSON.stringify(topics), order];
      this.writer.commit(() => this.db.run("REPLACE INTO groups VALUES (?, ?, ?)", ...values));
    } catch (error) {
      this.#groups.delete(name);
      throw error;
    }
  }

  deleteGroup(name: string): void {
    const { db, writer } = this;
    if (!this.#groups.delete(name)) return;
    // As a change, it outlasts a failed commit. Otherwise a later one could free the group's
    // backlog and leave the group.
    writer.add({
      save(): void {
        db.run("DELETE FROM groups WHERE name = ?", toExact(name));
        db.run("DELETE FROM positions WHERE group_name = ?", toExact(name));
        db.run("DELETE FROM attempts WHERE group_name = ?", toExact(name));
      },
      saved(): void {},
    });
    writer.commit();
  }

  /** Notes whether `position` has a reach in the file. */
  setReaching(position: Position, reaching: boolean): void {
    if (reaching) this.#reaching.add(position);
    else this.#reaching.delete(position);
  }

  freePartitionId(): number {
    const { db } = this;
    this.#nextId ||= db.get<{ id: number }>("SELECT max(id) AS id FROM partitions")!.id;
    for (let tries = 0; tries < MAX_PARTITIONS; tries++) {
      const id = this.#nextId++ % MAX_PARTITIONS;
      if (!db.get("SELECT 1 FROM partitions WHERE id = ?", id)) return id;
    }
    throw new RangeError(`a file holds at most ${MAX_PARTITIONS} partitions`);
  }

  close(): void {
    for (const position of this.#reaching) position.dropReach();
    this.writer.close();
    try {
      this.db.close();
    } catch (cause) {
      this.host.report(this.db.failure("close", cause));
    }
  }
}
