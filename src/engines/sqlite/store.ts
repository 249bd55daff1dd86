import type { StatedConfig } from "../../storage/config.ts";
import type {
  AgingTopic,
  Host,
  LetterStore,
  MaybePromise,
  Store,
  StoredGroup,
  StoreFile,
  Topic,
} from "../../storage/engine.ts";
import type { Entry } from "../../storage/entry.ts";
import { type Codec, renew } from "../codec/codec.ts";
import { StoredConsumers } from "./consumers.ts";
import { Crashes } from "./crashes.ts";
import type { Database } from "./database.ts";
import type { PlaceWriter } from "./place.ts";
import type { ScheduledTable } from "./scheduled.ts";
import { type Exact, fromExact, MAX_PARTITIONS, OFFSET_BITS } from "./schema.ts";
import type { Writer } from "./writer.ts";

/** One open file, and what its topics share. `OwnedStore` and `SharedStore` are its two modes. */
export abstract class SqliteStore implements Store {
  readonly durable = true;
  readonly db: Database;
  readonly writer: Writer;
  readonly scheduled: ScheduledTable;
  readonly codec: Codec | undefined;
  readonly host: Host;
  readonly consumers: StoredConsumers;
  readonly crashes: Crashes;
  /** The places that have to be told of a stop for it to count as clean. */
  readonly #delivering = new Set<PlaceWriter>();

  constructor(db: Database, codec: Codec | undefined, host: Host) {
    this.db = db;
    this.codec = codec;
    this.host = host;
    this.writer = this.createWriter();
    this.scheduled = this.writer.scheduled;
    this.consumers = new StoredConsumers(this);
    this.crashes = new Crashes(this.writer, host);
  }

  get file(): StoreFile {
    return this.db;
  }

  abstract readonly letters: LetterStore;
  abstract topic(name: string, stated: StatedConfig): Topic;
  abstract close(): MaybePromise<void>;
  protected abstract createWriter(): Writer;
  /** A number for a new partition. It is taken modulo the limit, and passed over if that is in use. */
  protected abstract nextPartitionId(): number;
  abstract nextGroupId(): number;
  abstract nextLoneId(): number;
  /** For a row of `scheduled`. `null` leaves it to SQLite. */
  abstract nextSequence(): number | null;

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
    for (let tries = 0; tries < MAX_PARTITIONS; tries++) {
      const id = this.nextPartitionId() % MAX_PARTITIONS;
      if (!db.get("SELECT 1 FROM partitions WHERE id = ?", id)) return id;
    }
    throw new RangeError(`a file holds at most ${MAX_PARTITIONS} partitions`);
  }

  /** Has the next commit say that this broker has stopped cleanly. */
  protected stopDelivering(): void {
    this.crashes.release();
    for (const place of this.#delivering) place.stop();
  }

  protected closeFile(): void {
    try {
      this.db.close();
    } catch (cause) {
      this.host.report(this.db.failure("close", cause));
    }
  }
}
