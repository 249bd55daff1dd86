import type { StatedConfig } from "../../storage/config.ts";
import type { AgingTopic, Host, Store, StoredGroup, Topic } from "../../storage/engine.ts";
import type { Entry } from "../../storage/entry.ts";
import { type Codec, renew } from "../codec/codec.ts";
import { StoredConsumers } from "./consumers.ts";
import { Crashes } from "./crashes.ts";
import type { Database } from "./database.ts";
import { SqliteLetters } from "./letters.ts";
import type { PlaceWriter } from "./place.ts";
import type { ScheduledTable } from "./scheduled.ts";
import { type Exact, fromExact, MAX_PARTITIONS, OFFSET_BITS } from "./schema.ts";
import { SqliteTopic } from "./topic.ts";
import { Writer } from "./writer.ts";

/** One open file, and what its topics share. */
export class SqliteStore implements Store {
  readonly durable = true;
  readonly db: Database;
  readonly writer: Writer;
  readonly scheduled: ScheduledTable;
  readonly codec: Codec | undefined;
  readonly host: Host;
  readonly letters: SqliteLetters;
  readonly consumers: StoredConsumers;
  readonly crashes: Crashes;
  /** The places that have to be told of a stop for it to count as clean. */
  readonly #delivering = new Set<PlaceWriter>();
  /** Where the search for a free partition id starts. */
  #nextId = 0;

  constructor(db: Database, codec: Codec | undefined, host: Host) {
    this.db = db;
    this.writer = new Writer(db, host);
    this.scheduled = this.writer.scheduled;
    this.codec = codec;
    this.letters = new SqliteLetters(this);
    this.host = host;
    this.consumers = new StoredConsumers(db, this.writer);
    this.crashes = new Crashes(db, this.writer, host);
    try {
      this.writer.commit(() => this.#recover());
    } catch (error) {
      db.close();
      throw error;
    }
  }

  /** Clears up after the last broker. */
  #recover(): void {
    const { db } = this;
    db.run("DELETE FROM unsettled WHERE consumer < 0");
    db.run("DELETE FROM attempts WHERE consumer < 0");
    this.crashes.recover();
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

  agingTopics(): AgingTopic[] {
    const { db } = this;
    // An oldest message that is stamped in the future may be too old all the same.
    const sql = `SELECT name, retain_age, idempotency_age, created
      FROM topics JOIN partitions p ON topic = name
      JOIN messages m ON m.id = p.id << ${OFFSET_BITS} | start
      WHERE retain_age IS NOT NULL
        AND (timestamp NOT BETWEEN ?1 - retain_age AND ?1 OR clock_falls IS NOT NULL)
      UNION SELECT name, retain_age, idempotency_age, created FROM topics
      WHERE EXISTS (SELECT 1 FROM idempotency_keys) AND ?1 - idempotency_age >= (
        SELECT timestamp FROM idempotency_keys WHERE topic = name ORDER BY sequence LIMIT 1)`;
    type Row = [Exact, number | null, number | null, number];
    return db.read(() => db.tuples<Row>(sql, Date.now())).map((row) => ({
      name: fromExact(row[0]),
      retainAge: row[1] ?? Infinity,
      idempotencyAge: row[2] ?? Infinity,
      created: row[3] === 1,
    }));
  }

  renew(entry: Entry): Entry {
    return renew(entry, this.codec);
  }

  groups(): StoredGroup[] {
    return this.db.read(() => this.consumers.load());
  }

  saveGroup(group: StoredGroup): void {
    this.consumers.save(group);
  }

  deleteGroup(name: string): void {
    this.consumers.delete(name);
  }

  /** Notes whether `place` has handed anything over. */
  setDelivering(place: PlaceWriter, delivering: boolean): void {
    if (delivering) this.#delivering.add(place);
    else this.#delivering.delete(place);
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
    this.crashes.release();
    for (const place of this.#delivering) place.stop();
    this.writer.close();
    try {
      this.db.close();
    } catch (cause) {
      this.host.report(this.db.failure("close", cause));
    }
  }
}
