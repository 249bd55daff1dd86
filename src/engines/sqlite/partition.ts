// Invariants:
// - The file has every entry from `start` to `end`, and may still have some before `start`.
// - Staged publishes get their offsets in the commit, so one that fails uses none.

import type { LocalCursor } from "../../log/cursor.ts";
import { LocalPartition } from "../../log/partition.ts";
import type { Subscriber } from "../../storage/engine.ts";
import type { Entry } from "../../storage/entry.ts";
import { type AppendOptions, PendingPublish } from "../../storage/publish_queue.ts";
import { encodeHeaders } from "../codec/codec.ts";
import { SqliteCursor } from "./cursor.ts";
import { MAX_OFFSET, RANGE, ROWID, toExact } from "./schema.ts";
import type { SqliteTopic } from "./topic.ts";
import type { Change } from "./writer.ts";

/** The most rows that one commit deletes, so that dropping a backlog does not stop timers. */
const DELETE_STEP = 10_000;

/** Inserting many rows with one statement costs a third as much for each. */
const ROWS_AT_ONCE = 32;
const INSERT_ONE = `INSERT INTO messages VALUES (${ROWID}, ?, ?, ?, ?)`;
const INSERT_MANY = INSERT_ONE + `, (${ROWID}, ?, ?, ?, ?)`.repeat(ROWS_AT_ONCE - 1);

export interface PartitionRow {
  id: number;
  number: number;
  start: number;
}

export class SqlitePartition extends LocalPartition implements Change {
  declare readonly topic: SqliteTopic;
  #id = -1;
  #stored = false;
  /** The staged publishes: those that have room, and wait for the next commit. */
  readonly #publishes: PendingPublish[] = [];
  /** How many of them the last commit inserted. More can be staged before `conclude` is called. */
  #inserted = 0;
  /** The oldest offset that has a row. */
  #kept = 0;

  /** The id of its row, once it has been saved. */
  get id(): number {
    return this.#id;
  }

  get staged(): number {
    return this.#publishes.length;
  }

  load({ id, start }: PartitionRow): void {
    const edge = (order: string) =>
      this.topic.store.db.get<{ offset: number }>(
        `SELECT id & ${MAX_OFFSET} AS offset ${RANGE} ORDER BY id ${order} LIMIT 1`,
        ...[id, 0, id, MAX_OFFSET],
      )?.offset;
    this.#id = id;
    this.#stored = true;
    this.#kept = edge("ASC") ?? start;
    this.restore(start, Math.max(start, (edge("DESC") ?? -1) + 1));
  }

  protected write(entry: Entry, options: AppendOptions, publish?: PendingPublish): PendingPublish {
    const { writer } = this.topic.store;
    publish ??= new PendingPublish(entry, options);
    if (!this.#stored) writer.add(this);
    this.#publishes.push(publish);
    if (this.#publishes.length === 1) writer.append(this);
    return publish;
  }

  /** Stamps and inserts the staged publishes, inside a commit. */
  insert(now: number): void {
    const total = this.#publishes.length;
    this.#inserted = total;
    if (this.end + total > MAX_OFFSET) throw new RangeError("a partition is out of offsets");
    let done = 0;
    while (done < total) {
      const rows = total - done >= ROWS_AT_ONCE ? ROWS_AT_ONCE : 1;
      const values = [];
      for (let i = done; i < done + rows; i++) {
        const { entry } = this.#publishes[i]!;
        this.stamp(entry, this.end + i, now);
        const key = entry.key === undefined ? null : toExact(entry.key);
        values.push(
          this.#id,
          entry.offset,
          entry.timestamp,
          key,
          encodeHeaders(entry.headers),
          entry.encoded!,
        );
      }
      this.topic.store.db.prepare(rows === 1 ? INSERT_ONE : INSERT_MANY).run(...values);
      done += rows;
    }
  }

  /** The commit is over, and has failed if there is an `error`. */
  conclude(error: Error | undefined): void {
    if (error) {
      this.unstage(() => error);
    } else {
      const publishes = this.#publishes.splice(0, this.#inserted);
      if (this.#publishes.length > 0) this.topic.store.writer.append(this);
      for (const publish of publishes) publish.resolve();
      this.grow(publishes.length);
    }
    if (this.queue.size > 0) this.review();
  }

  /** Rejects the staged publishes. */
  unstage(error: () => Error): void {
    const publishes = this.#publishes.splice(0);
    for (const publish of publishes) publish.reject(error());
    if (publishes.length > 0) this.wake();
  }

  protected timestampAt(offset: number): number {
    const { store: { db }, host } = this.topic;
    try {
      const sql = `SELECT timestamp FROM messages WHERE id = ${ROWID}`;
      return db.get<{ timestamp: number }>(sql, this.#id, offset)!.timestamp;
    } catch (cause) {
      host.report(db.failure("read", cause));
      return Date.now(); // Taking it for new means that retention keeps it.
    }
  }

  protected discard(): void {
    this.topic.store.writer.add(this);
  }

  /** What `#kept` will be after the next commit. */
  get #keptNext(): number {
    return Math.min(this.start, this.#kept + DELETE_STEP);
  }

  save(): void {
    const { store: { db }, exact, deleted } = this.topic;
    if (deleted) return;
    if (this.#stored) {
      db.run("UPDATE partitions SET start = ? WHERE id = ?", this.start, this.#id);
      if (this.start > this.#kept) this.#delete(this.#keptNext - 1);
    } else {
      this.#id = this.topic.store.freePartitionId();
      db.run("INSERT INTO partitions VALUES (?, ?, ?, 0)", this.#id, exact, this.index);
    }
  }

  saved(): void {
    if (this.topic.deleted) return;
    this.#stored = true;
    this.#kept = this.#keptNext;
    if (this.#kept < this.start) this.discard();
  }

  #delete(last: number): void {
    this.topic.store.db.run(`DELETE ${RANGE}`, this.#id, 0, this.#id, last);
  }

  /** Deletes all its messages, inside a commit. */
  erase(): void {
    if (this.#stored) this.#delete(MAX_OFFSET);
  }

  protected createCursor(subscriber: Subscriber, position: number): LocalCursor {
    return new SqliteCursor(this, subscriber, position);
  }
}
