// Invariants:
// - The file has every entry from `start` to `end`, and may still have some before `start`.
// - Staged publishes get their offsets in the commit, so one that fails uses none.

import { encodeHeaders } from "../codec/codec.ts";
import type { Entry } from "../../storage/entry.ts";
import type { Follower } from "../../storage/follower.ts";
import { type Admission, Ticket } from "../../storage/line.ts";
import type { LocalFeed } from "../../log/feed.ts";
import { LocalPartition } from "../../log/partition.ts";
import { SqliteFeed } from "./feed.ts";
import { MAX_OFFSET, MAX_PARTITIONS, RANGE, ROWID, toExact } from "./schema.ts";
import type { StoredTopic } from "./shared.ts";
import type { Appender, Note } from "./writer.ts";

/** The most rows that one commit deletes, so that dropping a backlog does not stop timers. */
const DELETE_STEP = 10_000;

/** Rows that share a statement cost a third as much. */
const ROWS_AT_ONCE = 32;
const INSERT_ONE = `INSERT INTO messages VALUES (${ROWID}, ?, ?, ?, ?)`;
const INSERT_MANY = INSERT_ONE + `, (${ROWID}, ?, ?, ?, ?)`.repeat(ROWS_AT_ONCE - 1);

export interface PartitionRow {
  id: number;
  number: number;
  start: number;
}

export class SqlitePartition extends LocalPartition implements Note, Appender {
  declare readonly topic: StoredTopic;
  /** -1 until it is first saved. */
  id = -1;
  #stored = false;
  readonly #tickets: Ticket[] = [];
  /** How many of them the commit had. Concluding another partition can stage more. */
  #inserted = 0;
  /** The oldest offset that has a row. */
  #kept = 0;

  load({ id, start }: PartitionRow): void {
    const edge = (order: string) =>
      this.topic.shared.db.get<{ offset: number }>(
        `SELECT id & ${MAX_OFFSET} AS offset ${RANGE} ORDER BY id ${order} LIMIT 1`,
        ...[id, 0, id, MAX_OFFSET],
      )?.offset;
    this.id = id;
    this.#stored = true;
    this.#kept = edge("ASC") ?? start;
    this.resume(start, Math.max(start, (edge("DESC") ?? -1) + 1));
  }

  protected write(entry: Entry, admission: Admission, ticket?: Ticket): Ticket {
    const { writer } = this.topic.shared;
    ticket ??= new Ticket(entry, admission);
    if (!this.#stored) writer.note(this);
    if (this.#tickets.push(ticket) === 1) writer.append(this);
    this.staged++;
    return ticket;
  }

  insert(now: number): void {
    const total = this.#inserted = this.#tickets.length;
    if (this.end + total > MAX_OFFSET) throw new RangeError("a partition is out of offsets");
    for (let done = 0; done < total;) {
      const rows = total - done >= ROWS_AT_ONCE ? ROWS_AT_ONCE : 1;
      const values = [];
      for (const stop = done + rows; done < stop; done++) {
        const { entry } = this.#tickets[done]!;
        this.stamp(entry, this.end + done, now);
        const key = entry.key === undefined ? null : toExact(entry.key);
        values.push(
          this.id,
          entry.offset,
          entry.timestamp,
          key,
          encodeHeaders(entry.headers),
          entry.encoded!,
        );
      }
      this.topic.shared.db.prepare(rows === 1 ? INSERT_ONE : INSERT_MANY).run(...values);
    }
  }

  conclude(error: Error | undefined): void {
    if (error) this.unstage(() => error);
    else {
      const tickets = this.#tickets.splice(0, this.#inserted);
      if (this.#tickets.length > 0) this.topic.shared.writer.append(this);
      this.staged -= tickets.length;
      for (const ticket of tickets) ticket.resolve();
      this.grow(tickets.length);
    }
    if (this.line.size > 0) this.review();
  }

  /** Rejects the staged publishes. */
  unstage(error: () => Error): void {
    const tickets = this.#tickets.splice(0);
    this.staged = 0;
    for (const ticket of tickets) ticket.reject(error());
    if (tickets.length > 0) this.withdrawn();
  }

  protected timestampAt(offset: number): number {
    const { db, host } = this.topic.shared;
    try {
      const sql = `SELECT timestamp FROM messages WHERE id = ${ROWID}`;
      return db.get<{ timestamp: number }>(sql, this.id, offset)!.timestamp;
    } catch (cause) {
      host.report(db.failure("read", cause));
      return Date.now(); // What cannot be dated is young, and so is kept.
    }
  }

  protected discard(): void {
    this.topic.shared.writer.note(this);
  }

  get #keptNext(): number {
    return Math.min(this.start, this.#kept + DELETE_STEP);
  }

  save(): void {
    const { shared: { db }, exact, deleted } = this.topic;
    if (deleted) return;
    if (this.#stored) {
      db.run("UPDATE partitions SET start = ? WHERE id = ?", this.start, this.id);
      if (this.start > this.#kept) this.#delete(this.#keptNext - 1);
    } else {
      this.id = this.#freeId();
      db.run("INSERT INTO partitions VALUES (?, ?, ?, 0)", this.id, exact, this.index);
    }
  }

  saved(): void {
    if (this.topic.deleted) return;
    this.#stored = true;
    this.#kept = this.#keptNext;
    if (this.#kept < this.start) this.discard();
  }

  #freeId(): number {
    const { shared } = this.topic;
    const highest = () => shared.db.get<{ id: number }>("SELECT max(id) AS id FROM partitions")!.id;
    shared.nextId ||= highest();
    for (let tries = 0; tries < MAX_PARTITIONS; tries++) {
      const id = shared.nextId++ % MAX_PARTITIONS;
      if (!shared.db.get("SELECT 1 FROM partitions WHERE id = ?", id)) return id;
    }
    throw new RangeError(`a file holds at most ${MAX_PARTITIONS} partitions`);
  }

  #delete(last: number): void {
    this.topic.shared.db.run(`DELETE ${RANGE}`, this.id, 0, this.id, last);
  }

  erase(): void {
    if (this.#stored) this.#delete(MAX_OFFSET);
  }

  protected createFeed(follower: Follower, position: number): LocalFeed {
    return new SqliteFeed(this, follower, position);
  }
}
