// What the file knows of one cursor: its gaps, its attempts, and for a group its frontier.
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
  solo: number,
  retryAt: number | null,
];

export interface StoredPlace {
  readonly frontier: number;
  readonly reach: number;
  readonly gaps: number[];
  readonly failed: FailedRow[];
}

export function loadPlace(log: SqlitePartition, consumer: number): StoredPlace {
  const { db } = log.topic.store;
  const key = [log.id, consumer];
  const { frontier = 0, reach = 0 } = db.get<{ frontier: number; reach: number }>(
    "SELECT frontier, reach FROM positions WHERE partition = ? AND consumer = ?",
    ...key,
  ) ?? {};
  const gaps = `SELECT message & ${MAX_OFFSET} FROM unsettled WHERE ${OWN} ORDER BY message`;
  const failed = `SELECT message & ${MAX_OFFSET}, key, spent, crashes, solo, retry_at
    FROM attempts JOIN messages ON id = message WHERE ${OWN}`;
  return {
    frontier: Math.min(Math.max(frontier, log.start), log.end),
    reach: Math.min(reach, log.end),
    gaps: db.tuples<[number]>(gaps, ...key).map(([offset]) => offset),
    failed: db.tuples<FailedRow>(failed, ...key),
  };
}

/** Gathers the changes to a cursor's place, and saves them at the next commit. */
export class PlaceWriter implements Change {
  readonly log: SqlitePartition;
  readonly consumer: StoredConsumer;
  #frontier: number;
  /** Messages before this may have been in hand in an earlier crash. */
  readonly crashedBefore: number;
  /** The same if this broker crashes now. A clean stop takes it back to `crashedBefore`. */
  #reach: number;
  /** The offset after the newest message that was handed over, now and at the last commit. */
  #delivered: number;
  #deliveredAtCommit: number;
  // The changes that the file has yet to learn of.
  readonly #opened = new Set<number>();
  #closedGaps: number[] = [];
  readonly #attempts = new Map<number, Attempt>();
  #forgotten: number[] = [];
  #unsaved = false;
  #hasRows = false;
  #closed = false;

  constructor(log: SqlitePartition, consumer: StoredConsumer, frontier: number, reach: number) {
    this.log = log;
    this.consumer = consumer;
    this.#frontier = this.#delivered = this.#deliveredAtCommit = frontier;
    this.#reach = this.crashedBefore = reach;
  }

  /** Whether the file is to have its rows. A new group has cursors before it is stored. */
  get #belongs(): boolean {
    const { deleted, name } = this.log.topic;
    return !deleted && (!this.consumer.grouped || this.consumer.reads(name));
  }

  moveTo(frontier: number): void {
    if (this.#closed || frontier === this.#frontier) return;
    this.#frontier = frontier;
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
  extendReachPast(offset: number): void {
    if (offset >= this.#delivered) this.#delivered = offset + 1;
    if (offset < this.#reach) return;
    const { store } = this.log.topic;
    this.#reach = this.#reachAhead();
    store.setReaching(this, true);
    const sql = "UPDATE positions SET reach = ? WHERE partition = ? AND consumer = ?";
    store.writer.note(() => store.db.run(sql, this.#reach, this.log.id, this.consumer.id), true);
  }

  /** Far enough that the next commit usually comes first, and no further: see `crashes.ts`. */
  #reachAhead(): number {
    return this.#delivered + 2 * (this.#delivered - this.#deliveredAtCommit) + MIN_REACH;
  }

  withdrawReach(): void {
    this.#reach = this.crashedBefore;
    this.log.topic.store.setReaching(this, false);
    this.markUnsaved();
  }

  close(): void {
    if (this.consumer.grouped || this.#hasRows) this.withdrawReach();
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
        "REPLACE INTO positions (partition, consumer, frontier, reach) VALUES (?, ?, ?, ?)";
      db.run(sql, ...key, this.#frontier, this.#reachToSave);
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
    const extended = this.#reach > this.crashedBefore;
    return extended ? Math.max(this.#reach, this.#reachAhead()) : this.#reach;
  }

  saved(): void {
    this.#unsaved = false;
    if (!this.#belongs) {
      if (!this.log.topic.deleted) this.markUnsaved();
      return;
    }
    this.#hasRows = true;
    this.#reach = this.#reachToSave;
    this.#deliveredAtCommit = this.#delivered;
    this.#closedGaps = [];
    this.#forgotten = [];
    if (this.#opened.size > 0) this.#opened.clear();
    if (this.#attempts.size > 0) this.#attempts.clear();
  }
}
