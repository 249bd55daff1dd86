// What the file knows of one cursor: its gaps, its attempts, and for a group its frontier.
//
// A lone subscription's rows only keep its messages in the file and its errors out of the heap.
// They are deleted when it ends, or by the next broker after a crash.

import type { Entry } from "../../storage/entry.ts";
import { packThrown, unpackThrown } from "../codec/thrown.ts";
import type { StoredConsumer } from "./consumers.ts";
import type { SqlitePartition } from "./partition.ts";
import { Reach } from "./reach.ts";
import { type Exact, FORGET_PLACE, inPartition, MAX_OFFSET, OFFSET_BITS, ROWID } from "./schema.ts";
import type { Change } from "./writer.ts";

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
  /** What is left of its backoff. */
  left: number | null,
];

export interface StoredPlace {
  readonly frontier: number;
  readonly reach: number;
  readonly gaps: number[];
  readonly failed: FailedRow[];
}

/** A group's row of `positions`. */
export interface Position {
  readonly frontier: number;
  readonly gaps: number;
  readonly reach: number;
}

export function loadPlace(log: SqlitePartition, consumer: number): StoredPlace {
  const { db } = log.topic.store;
  const key = [log.id, consumer];
  const { frontier = 0, reach = 0 } = db.get<{ frontier: number; reach: number }>(
    "SELECT frontier, reach FROM positions WHERE partition = ? AND consumer = ?",
    ...key,
  ) ?? {};
  return {
    frontier: Math.min(Math.max(frontier, log.start), log.end),
    reach,
    gaps: loadGaps(log, consumer),
    failed: loadFailures(log, consumer),
  };
}

/** The oldest first. */
export function loadGaps(log: SqlitePartition, consumer: number, limit = -1): number[] {
  const sql =
    `SELECT message & ${MAX_OFFSET} FROM unsettled WHERE ${OWN} ORDER BY message LIMIT ?3`;
  return log.topic.store.db.tuples<[number]>(sql, log.id, consumer, limit).map(([gap]) => gap);
}

export function loadFailures(log: SqlitePartition, consumer: number): FailedRow[] {
  // If the clock has been set back, a backoff starts again rather than last that much longer.
  const sql = `SELECT message & ${MAX_OFFSET}, key, spent, crashes, solo,
    retry_at - max(?3, failed_at)
    FROM attempts JOIN messages ON id = message WHERE ${OWN}`;
  return log.topic.store.db.tuples<FailedRow>(sql, log.id, consumer, Date.now());
}

export function loadError(log: SqlitePartition, consumer: number, offset: number): unknown {
  const sql = `SELECT error FROM attempts WHERE message = ${ROWID} AND consumer = ?`;
  const row = log.topic.store.db.get<{ error: string | null }>(sql, log.id, offset, consumer);
  return unpackThrown(JSON.parse(row?.error ?? "null"));
}

/** Gathers the changes to a cursor's place, and saves them at the next commit. */
export class PlaceWriter implements Change {
  readonly log: SqlitePartition;
  readonly consumer: StoredConsumer;
  #frontier: number;
  #gaps: number;
  /** Whether the file has yet to get its row. */
  #isNew: boolean;
  readonly #reach: Reach;
  // The changes that the file has yet to learn of.
  readonly #opened = new Set<number>();
  #closedGaps: number[] = [];
  readonly #attempts = new Map<number, Attempt>();
  #forgotten: number[] = [];
  #unsaved = false;
  #closed = false;
  /** Whether the rows in the file are of an earlier place, and whether a later one has replaced it. */
  #replaces = false;
  #abandoned = false;

  constructor(
    log: SqlitePartition,
    consumer: StoredConsumer,
    frontier: number,
    stored?: StoredPlace,
  ) {
    this.log = log;
    this.consumer = consumer;
    this.#frontier = frontier;
    this.#gaps = stored?.gaps.length ?? 0;
    this.#isNew = stored === undefined;
    this.#reach = new Reach(stored?.reach ?? 0);
    if (consumer.grouped && this.#isNew) this.markUnsaved();
  }

  get unsynced(): boolean {
    return !this.consumer.grouped;
  }

  get isNew(): boolean {
    return this.#isNew;
  }

  get abandoned(): boolean {
    return this.#abandoned;
  }

  /** The `reach` that a clean stop would leave. */
  get reachAtStop(): number {
    return this.#reach.toWatch;
  }

  /** Whether the file is to have its rows. A new group has cursors before it is stored. */
  get #belongs(): boolean {
    const { deleted, name } = this.log.topic;
    return !deleted && (!this.consumer.grouped || this.consumer.reads(name));
  }

  /** The group has been moved here, so the next commit deletes the rows of its earlier place. */
  replace(): void {
    this.#replaces = true;
  }

  /** Another place has taken over, so the file hears no more of this one. */
  abandon(): void {
    this.#abandoned = true;
  }

  moveTo(frontier: number): void {
    if (this.#closed || frontier === this.#frontier) return;
    this.#frontier = frontier;
    if (this.consumer.grouped) this.markUnsaved();
  }

  gapOpened(offset: number): void {
    if (this.#closed) return;
    this.#opened.add(offset);
    this.#gaps++;
    if (this.consumer.grouped) this.markUnsaved();
    else this.log.topic.store.writer.addLazily(this);
  }

  gapClosed(offset: number): void {
    if (this.#closed) return;
    this.#gaps--;
    if (this.#opened.delete(offset)) return;
    this.#closedGaps.push(offset);
    this.markUnsaved();
  }

  failed({ offset, spent, error, backoff }: Entry): void {
    if (this.#closed) return;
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
    const json = this.#attempts.get(offset)?.[3];
    return json ? unpackThrown(JSON.parse(json)) : loadError(this.log, this.consumer.id, offset);
  }

  /** `count` messages are about to be handed over. Returns whether a crash has made them suspect. */
  delivering(count: number): boolean {
    if (!this.consumer.grouped) return false;
    if (!this.#reach.running) this.log.topic.store.setDelivering(this, true);
    const watched = this.#reach.deliver(count);
    const reach = this.#reach.extend();
    if (reach !== undefined) this.log.noteReach(this, reach);
    return watched;
  }

  ended(): void {
    this.#reach.end();
  }

  /** Has the file learn that deliveries have stopped cleanly. */
  stop(): void {
    if (!this.#reach.running) return;
    this.#reach.stop();
    this.log.topic.store.setDelivering(this, false);
    this.markUnsaved();
  }

  close(): void {
    this.stop();
    this.#closed = true;
  }

  markUnsaved(): void {
    if (this.#unsaved || this.#closed || this.#abandoned) return;
    this.#unsaved = true;
    this.log.topic.store.writer.add(this);
  }

  save(): void {
    if (!this.#belongs || this.#abandoned) return;
    const { db } = this.log.topic.store;
    const { id, grouped } = this.consumer;
    const key = [this.log.id, id];
    if (this.#replaces) FORGET_PLACE.forEach((sql) => db.run(sql, ...key));
    const position = { frontier: this.#frontier, gaps: this.#gaps, reach: this.#reach.next };
    if (grouped && !this.log.savePosition(this, position)) return;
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

  saved(): void {
    this.#unsaved = false;
    if (!this.#belongs) {
      if (this.#isNew && !this.log.topic.deleted) this.markUnsaved();
      return;
    }
    this.#replaces = this.#isNew = false;
    this.#reach.committed();
    this.#closedGaps = [];
    this.#forgotten = [];
    if (this.#opened.size > 0) this.#opened.clear();
    if (this.#attempts.size > 0) this.#attempts.clear();
  }
}
