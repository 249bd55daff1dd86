// What the file knows of one cursor: its gaps, its attempts, and for a group its position.
//
// A lone subscription's rows only keep its messages in the file and its errors out of the heap.
// They are deleted when it ends, or when the file is next opened.

import type { Entry } from "../../storage/entry.ts";
import { packThrown, unpackThrown } from "../codec/thrown.ts";
import type { StoredConsumer } from "./consumers.ts";
import type { SqlitePartition } from "./partition.ts";
import { type Exact, FORGET_PLACE, inPartition, MAX_OFFSET, OFFSET_BITS, ROWID } from "./schema.ts";
import type { Change } from "./writer.ts";

/** The least that a reach is set ahead. */
const MIN_REACH = 4;

/** These take a partition, a consumer, and offsets as JSON. */
const LISTED = `?1 << ${OFFSET_BITS} | value`;
const ADD_GAPS = `INSERT OR IGNORE INTO unsettled SELECT ${LISTED}, ?2 FROM json_each(?3)`;
const IN_LIST = `WHERE consumer = ?2 AND message IN (SELECT ${LISTED} FROM json_each(?3))`;
const OWN = `${inPartition("message")} AND consumer = ?2`;

/** A row of `attempts`, as far as a running broker changes it. */
type Attempt = [spent: number, failedAt: number, retryAt: number | null, error: string];

export type FailedRow = [
  offset: number,
  key: Exact | null,
  spent: number,
  crashes: number,
  retryAt: number | null,
];

export interface StoredPlace {
  readonly position: number;
  readonly reach: number;
  readonly gaps: number[];
  readonly failed: FailedRow[];
}

export function loadPlace(log: SqlitePartition, consumer: number): StoredPlace {
  const { db } = log.topic.store;
  const key = [log.id, consumer];
  const { position = 0, reach = 0 } = db.get<{ position: number; reach: number }>(
    "SELECT position, reach FROM positions WHERE partition = ? AND consumer = ?",
    ...key,
  ) ?? {};
  const gaps = `SELECT message & ${MAX_OFFSET} FROM unsettled WHERE ${OWN} ORDER BY message`;
  const failed = `SELECT message & ${MAX_OFFSET}, key, spent, crashes, retry_at
    FROM attempts JOIN messages ON id = message WHERE ${OWN}`;
  return {
    position: Math.min(Math.max(position, log.start), log.end),
    reach: Math.min(reach, log.end),
    gaps: db.tuples<[number]>(gaps, ...key).map(([offset]) => offset),
    failed: db.tuples<FailedRow>(failed, ...key),
  };
}

export class Position implements Change {
  readonly log: SqlitePartition;
  readonly consumer: StoredConsumer;
  #position: number;
  /** No message from this offset on has been handed over. A clean stop resets it. */
  #reach: number;
  /** The offset after the newest message that was handed over, now and at the last commit. */
  #reached: number;
  #reachedAtCommit: number;
  // The changes that the file has yet to learn of.
  readonly #opened = new Set<number>();
  #closedGaps: number[] = [];
  readonly #attempts = new Map<number, Attempt>();
  #forgotten: number[] = [];
  #unsaved = false;
  #hasRows = false;
  #closed = false;

  constructor(log: SqlitePartition, consumer: StoredConsumer, position: number, reach: number) {
    this.log = log;
    this.consumer = consumer;
    this.#position = this.#reached = this.#reachedAtCommit = position;
    this.#reach = reach;
    if (reach > 0) log.topic.store.setReaching(this, true);
  }

  /** Whether the file is to have its rows. A new group has cursors before it is stored. */
  get #belongs(): boolean {
    const { deleted, name } = this.log.topic;
    return !deleted && (!this.consumer.grouped || this.consumer.reads(name));
  }

  moveTo(position: number): void {
    if (this.#closed || position === this.#position) return;
    this.#position = position;
    if (this.consumer.grouped) this.markUnsaved();
  }

  gapOpened(offset: number): void {
    if (this.#closed) return;
    this.#opened.add(offset);
    if (this.consumer.grouped) this.markUnsaved();
    else this.log.topic.store.writer.addLazily(this);
  }

  gapClosed(offset: number): void {
    if (this.#closed || this.#opened.delete(offset)) return;
    this.#closedGaps.push(offset);
    this.markUnsaved();
  }

  failed({ offset, spent, error, backoff }: Entry): void {
    const now = Date.now();
    const retryAt = backoff?.left ? Math.ceil(now + backoff.left) : null;
    this.#attempts.set(offset, [spent!, now, retryAt, JSON.stringify(packThrown(error))]);
    this.markUnsaved();
  }

  /** A message that has failed is settled. */
  forget(offset: number): void {
    this.#attempts.delete(offset);
    this.#forgotten.push(offset);
    this.markUnsaved();
  }

  errorOf(offset: number): unknown {
    const json = this.#attempts.get(offset)?.[3] ?? this.log.topic.store.db.get<{ error: string }>(
      `SELECT error FROM attempts WHERE message = ${ROWID} AND consumer = ?`,
      ...[this.log.id, offset, this.consumer.id],
    )?.error;
    return unpackThrown(JSON.parse(json ?? "null"));
  }

  /** The message at `offset` is about to be handed over, so the file's reach has to be past it. */
  reach(offset: number): void {
    if (offset >= this.#reached) this.#reached = offset + 1;
    if (offset < this.#reach) return;
    const { store } = this.log.topic;
    this.#reach = this.#reachAhead();
    store.setReaching(this, true);
    const sql = "UPDATE positions SET reach = ? WHERE partition = ? AND consumer = ?";
    store.writer.note(() => store.db.run(sql, this.#reach, this.log.id, this.consumer.id), true);
  }

  /** Far enough that the next commit usually comes first, and no further: see `crashes.ts`. */
  #reachAhead(): number {
    return this.#reached + 2 * (this.#reached - this.#reachedAtCommit) + MIN_REACH;
  }

  dropReach(): void {
    this.#reach = 0;
    this.log.topic.store.setReaching(this, false);
    this.markUnsaved();
  }

  close(): void {
    if (this.consumer.grouped || this.#hasRows) this.dropReach();
    this.#closed = true;
  }

  markUnsaved(): void {
    if (this.#unsaved || this.#closed) return;
    this.#unsaved = true;
    this.log.topic.store.writer.add(this);
  }

  save(): void {
    if (!this.#belongs) return;
    const { db } = this.log.topic.store;
    const { id, grouped } = this.consumer;
    const key = [this.log.id, id];
    if (this.#closed && !grouped) return FORGET_PLACE.forEach((sql) => db.run(sql, ...key));
    if (grouped) {
      const sql =
        "REPLACE INTO positions (partition, consumer, position, reach) VALUES (?, ?, ?, ?)";
      db.run(sql, ...key, this.#position, this.#reachToSave);
    }
    const runFor = (offsets: number[], sql: string) => {
      if (offsets.length > 0) db.run(sql, ...key, JSON.stringify(offsets));
    };
    runFor([...this.#opened], ADD_GAPS);
    runFor(this.#closedGaps, `DELETE FROM unsettled ${IN_LIST}`);
    runFor(this.#forgotten, `DELETE FROM attempts ${IN_LIST}`);
    for (const [offset, attempt] of this.#attempts) {
      const sql = `REPLACE INTO attempts (message, consumer, spent, failed_at, retry_at, error)
        VALUES (${ROWID}, ?, ?, ?, ?, ?)`;
      db.run(sql, this.log.id, offset, id, ...attempt);
    }
  }

  get #reachToSave(): number {
    return this.#reach === 0 ? 0 : Math.max(this.#reach, this.#reachAhead());
  }

  saved(): void {
    this.#unsaved = false;
    if (!this.#belongs) {
      if (!this.log.topic.deleted) this.markUnsaved();
      return;
    }
    this.#hasRows = true;
    this.#reach = this.#reachToSave;
    this.#reachedAtCommit = this.#reached;
    this.#closedGaps = [];
    this.#forgotten = [];
    if (this.#opened.size > 0) this.#opened.clear();
    if (this.#attempts.size > 0) this.#attempts.clear();
  }
}
