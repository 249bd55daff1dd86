// Invariants:
// - The file has every entry from `start` to `end`, and may still have some from `#trimmed` on.
//   Before that it has only those that a row of `unsettled` names.
// - Staged publishes get their offsets in the commit, so one that fails uses none.

import type { LocalCursor } from "../../log/cursor.ts";
import { LocalPartition } from "../../log/partition.ts";
import type { Subscriber } from "../../storage/engine.ts";
import type { Entry } from "../../storage/entry.ts";
import { type AppendOptions, PendingPublish } from "../../storage/publish_queue.ts";
import { encodeHeaders } from "../codec/codec.ts";
import type { StoredConsumer } from "./consumers.ts";
import { SqliteCursor } from "./cursor.ts";
import { insertKeys } from "./keys.ts";
import { loadPlace, type PlaceWriter, type Position, type StoredPlace } from "./place.ts";
import { DELETE_STEP, insertOf, insertRows } from "./rows.ts";
import type { DueEntry } from "./schedule.ts";
import { FORGET_PARTITION, MAX_OFFSET, RANGE, ROWID, toNullable } from "./schema.ts";
import type { SqliteTopic } from "./topic.ts";
import type { Change } from "./writer.ts";

const INSERT = insertOf("INSERT INTO messages", `(${ROWID}, ?, ?, ?, ?)`);

const TRIM = `DELETE ${RANGE} AND id NOT IN (
  SELECT message FROM unsettled WHERE message BETWEEN ${ROWID} AND ${ROWID})`;

export interface PartitionRow {
  id: number;
  number: number;
  start: number;
  trimmed: number;
  clock_falls: string | null;
}

export class SqlitePartition extends LocalPartition implements Change {
  declare readonly topic: SqliteTopic;
  /** Trimming can be done again, and a new row comes with the publish that needs it. */
  readonly unsynced = true;
  #id: number | undefined;
  #stored = false;
  /** The staged publishes: those that have room, and wait for the next commit. */
  protected readonly publishes: PendingPublish[] = [];
  /** How many of them the last commit inserted. More can be staged before `conclude` is called. */
  #inserted = 0;
  #trimmed = 0;

  /** The id of its row, which may not be saved yet. */
  get id(): number {
    return this.#id ??= this.topic.store.freePartitionId();
  }

  /** Whether the file has its row. */
  get stored(): boolean {
    return this.#stored;
  }

  /** Has the next commit choose the id of a row that is not stored. */
  protected dropId(): void {
    this.#id = undefined;
  }

  get staged(): number {
    return this.publishes.length;
  }

  load({ id, start, trimmed, clock_falls }: PartitionRow): void {
    const sql = `SELECT id & ${MAX_OFFSET} AS offset ${RANGE} ORDER BY id DESC LIMIT 1`;
    const newest = this.topic.store.db.get<{ offset: number }>(sql, id, start, id, MAX_OFFSET);
    this.#id = id;
    this.#stored = true;
    this.#trimmed = trimmed;
    this.restore(start, newest ? newest.offset + 1 : start);
    this.timeline.restore(JSON.parse(clock_falls ?? "[]"));
    if (trimmed < start) this.discard();
  }

  protected write(entry: Entry, options: AppendOptions, publish?: PendingPublish): PendingPublish {
    const { writer } = this.topic.store;
    publish ??= new PendingPublish(entry, options);
    if (!this.#stored) writer.add(this);
    this.publishes.push(publish);
    if (this.publishes.length === 1) writer.append(this);
    return publish;
  }

  /** Stamps and inserts the staged publishes, inside a commit. */
  insert(now: number): void {
    const total = this.publishes.length;
    this.#inserted = total;
    if (this.end + total > MAX_OFFSET) throw new RangeError("a partition is out of offsets");
    const { db, scheduled } = this.topic.store;
    const withKeys: Entry[] = [];
    insertRows(db, INSERT, total, (index, values) => {
      const entry: DueEntry = this.publishes[index]!.entry;
      this.stamp(entry, this.end + index, now);
      const { offset, timestamp, key, headers, encoded } = entry;
      values.push(this.id, offset, timestamp, toNullable(key), encodeHeaders(headers), encoded!);
      if (entry.idempotencyKey !== undefined) withKeys.push(entry);
      if (entry.sequence !== undefined) scheduled.deleteRow(entry.sequence);
    });
    if (withKeys.length > 0) insertKeys(this.topic, withKeys);
  }

  /** Whether `insert` would run just one statement, which needs no transaction around it. */
  get takesOneStatement(): boolean {
    if (this.staged !== 1) return false;
    const { idempotencyKey, sequence }: DueEntry = this.publishes[0]!.entry;
    return idempotencyKey === undefined && sequence === undefined;
  }

  /** The commit is over, and has failed if there is an `error`. */
  conclude(error: Error | undefined): void {
    if (error) {
      this.unstage(() => error);
    } else {
      const publishes = this.publishes.splice(0, this.#inserted);
      if (this.publishes.length > 0) this.topic.store.writer.append(this);
      for (const publish of publishes) publish.resolve();
      this.grow(publishes.length);
    }
    if (this.queue.size > 0) this.review();
  }

  /** Rejects the staged publishes. */
  unstage(error: () => Error): void {
    const publishes = this.publishes.splice(0);
    for (const publish of publishes) publish.reject(error());
    if (publishes.length > 0) this.wake();
  }

  timestampAt(offset: number): number {
    const { store: { db }, host } = this.topic;
    try {
      const sql = `SELECT timestamp FROM messages WHERE id = ${ROWID}`;
      return db.get<{ timestamp: number }>(sql, this.id, offset)?.timestamp ?? this.missing(offset);
    } catch (cause) {
      host.report(db.failure("read", cause));
      return Date.now(); // Taking it for new means that retention keeps it.
    }
  }

  /** The timestamp of a message that the file does not have. */
  protected missing(offset: number): number {
    throw new Error(`offset ${offset} is missing`);
  }

  protected discard(): void {
    this.topic.store.writer.add(this);
  }

  override fallsChanged(): void {
    this.topic.store.writer.add(this);
  }

  /** What `#trimmed` will be after the next commit. */
  get #trimmedNext(): number {
    return Math.min(this.start, this.#trimmed + DELETE_STEP);
  }

  save(): void {
    const { store: { db }, exact, deleted } = this.topic;
    if (deleted || this.#stored) return;
    db.run(
      "INSERT INTO partitions (id, topic, number) VALUES (?, ?, ?)",
      this.id,
      exact,
      this.index,
    );
  }

  trim(): void {
    const { store: { db }, deleted } = this.topic;
    if (deleted) return;
    const { id, start, timeline: { falls } } = this;
    // A topic that is no longer open goes on trimming, and by then it may have been opened anew.
    db.run(
      `UPDATE partitions SET start = max(start, ?), trimmed = max(trimmed, ?),
        clock_falls = coalesce(?, clock_falls) WHERE id = ?`,
      ...[start, this.#trimmedNext, falls.length > 0 ? JSON.stringify(falls) : null, id],
    );
    const range = [id, this.#trimmed, id, this.#trimmedNext - 1];
    if (this.#trimmed < start) db.run(TRIM, ...range, ...range);
  }

  saved(): void {
    if (this.topic.deleted) return;
    this.#stored = true;
    this.#trimmed = this.#trimmedNext;
    if (this.#trimmed < this.start) this.discard();
  }

  /** Deletes all that is stored of it, inside a commit. */
  erase(): void {
    for (const sql of FORGET_PARTITION) this.topic.store.db.run(sql, this.id);
  }

  // The places of consumers.

  /** Writes a group's row, inside a commit. Returns whether the rest of its place is to follow. */
  savePosition({ consumer }: PlaceWriter, { frontier, gaps, reach }: Position): boolean {
    const sql = `REPLACE INTO positions (partition, consumer, frontier, gaps, reach)
      VALUES (?, ?, ?, ?, ?)`;
    this.topic.store.db.run(sql, this.id, consumer.id, frontier, gaps, reach);
    return true;
  }

  /** Stores a group's reach at once. */
  noteReach({ consumer }: PlaceWriter, reach: number): void {
    const { db, writer } = this.topic.store;
    const sql = "UPDATE positions SET reach = ? WHERE partition = ? AND consumer = ?";
    writer.note(() => db.run(sql, reach, this.id, consumer.id), true);
  }

  protected createCursor(subscriber: Subscriber, position: number, moved: boolean): LocalCursor {
    const { store, name } = this.topic;
    const consumer = store.consumers.of(subscriber);
    if (!moved && consumer.reads(name)) return this.resume(subscriber, consumer);
    const cursor = this.newCursor(subscriber, consumer, position);
    if (!moved) return cursor;
    cursor.place.replace();
    for (const old of this.cursors()) {
      if (old instanceof SqliteCursor && old.place.consumer === consumer) old.place.abandon();
    }
    return cursor;
  }

  /** Returns a cursor that goes on where a stored group was. */
  protected resume(subscriber: Subscriber, group: StoredConsumer): LocalCursor {
    const from = this.end === 0 ? 0 : this.topic.store.db.read(() => loadPlace(this, group.id));
    return this.newCursor(subscriber, group, from);
  }

  protected newCursor(
    subscriber: Subscriber,
    consumer: StoredConsumer,
    from: number | StoredPlace,
  ): SqliteCursor {
    return new SqliteCursor(this, subscriber, consumer, from);
  }
}
