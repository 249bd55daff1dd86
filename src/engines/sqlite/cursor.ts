import { RESOLVED } from "../../base/pace.ts";
import { Countdown } from "../../base/timer.ts";
import { LocalCursor } from "../../log/cursor.ts";
import type { Subscriber } from "../../storage/engine.ts";
import { type Entry, type Stub, UNDECODABLE } from "../../storage/entry.ts";
import { decode } from "../codec/codec.ts";
import type { StoredConsumer } from "./consumers.ts";
import type { Suspicion } from "./crashes.ts";
import type { SqlitePartition } from "./partition.ts";
import { type FailedRow, PlaceWriter, type StoredPlace } from "./place.ts";
import { contentOf, type ContentRow, fromNullable, MAX_OFFSET, RANGE } from "./schema.ts";

/** A page ends at whichever of these it reaches first. No more of a backlog is in memory. */
const PAGE_ROWS = 256;
const PAGE_BYTES = 65_536;

const SELECT = `SELECT id & ${MAX_OFFSET} AS offset, timestamp, key, headers, payload ${RANGE}`;
const SELECT_BYTES =
  `SELECT total(length(payload)) + total(length(headers)) + total(length(key)) AS bytes
  ${RANGE}`;

interface Loader {
  load(stub: Stub): Entry | undefined;
}

/** A message that waits for its retry in the file. */
class SqliteStub implements Stub {
  readonly offset: number;
  readonly key: string | undefined;
  readonly spent: number;
  readonly backoff: Countdown | undefined;
  readonly #cursor: Loader;

  constructor(cursor: Loader, { offset, key, spent, backoff }: Omit<Stub, "load">) {
    this.offset = offset;
    this.key = key;
    this.spent = spent;
    this.backoff = backoff;
    this.#cursor = cursor;
  }

  load(): Entry | undefined {
    return this.#cursor.load(this);
  }
}

export function stubOf(cursor: Loader, [offset, key, spent, , , left]: FailedRow): Stub {
  const backoff = left !== null && left > 0 ? new Countdown(left) : undefined;
  return new SqliteStub(cursor, { offset, key: fromNullable(key), spent, backoff });
}

/** The entry that `stub` stands for. Throws if it cannot be read. */
export function entryOf(log: SqlitePartition, stub: Stub, error: () => unknown): Entry {
  const { offset, spent, backoff } = stub;
  const entry = decodeRow(log, offset, fetchRow(log, offset));
  return entry.spent === UNDECODABLE ? entry : { ...entry, spent, backoff, error: error() };
}

function fetchRow({ id, topic }: SqlitePartition, offset: number): ContentRow | undefined {
  return topic.store.db.tuples<ContentRow>(SELECT, id, offset, id, offset)[0];
}

function decodeRow(log: SqlitePartition, offset: number, row: ContentRow | undefined): Entry {
  const { ids, index, topic: { store, name, config } } = log;
  if (row?.[0] !== offset) throw new Error(`offset ${offset} is missing`);
  return decode(contentOf(row, ids.at(offset), name, index), store.codec, config.clone);
}

/** Reads a partition from the file, a page at a time, and tells the file what becomes of it. */
export class SqliteCursor extends LocalCursor<SqlitePartition> {
  readonly #place: PlaceWriter;
  readonly #suspects = new Map<number, Suspicion>();
  /** The rows that are fetched and unread, newest first. */
  #page: ContentRow[] = [];
  /** The size of the last page. */
  #rows = 8;

  /** It starts at a new position, or goes on from a group's stored place. */
  constructor(
    log: SqlitePartition,
    subscriber: Subscriber,
    consumer: StoredConsumer,
    from: number | StoredPlace,
  ) {
    const [position, stored] = typeof from === "number" ? [from] : [from.frontier, from];
    super(log, subscriber, position);
    this.#place = new PlaceWriter(log, consumer, position, stored);
    if (stored === undefined) return;
    this.restore(stored.gaps, stored.failed.map((row) => stubOf(this, row)));
    for (const [offset, , , crashes, solo] of stored.failed) {
      if (crashes > 0) this.#suspects.set(offset, { crashes, solo: solo === 1 });
    }
    if (this.#suspects.size > 0) log.topic.store.crashes.setSuspicious(this, true);
  }

  get place(): PlaceWriter {
    return this.#place;
  }

  // Reading.

  protected read(offset: number, inOrder: boolean): Entry | undefined {
    const { log } = this;
    try {
      return decodeRow(log, offset, inOrder ? this.#nextRow(offset) : fetchRow(log, offset));
    } catch (cause) {
      return this.#fail(offset, cause);
    }
  }

  load(stub: Stub): Entry | undefined {
    try {
      return entryOf(this.log, stub, () => this.#place.errorOf(stub.offset));
    } catch (cause) {
      return this.#fail(stub.offset, cause);
    }
  }

  #fail(offset: number, cause: unknown): undefined {
    this.#page = [];
    RESOLVED.then(() => {
      const { db } = this.log.topic.store;
      if (this.stillNeeds(offset)) this.subscriber.fail(db.failure("read", cause));
      this.listener.wake(); // A member that joins later tries again.
    });
  }

  /** `offset` could not be read. Returns `false` if that turns out not to matter. */
  protected stillNeeds(_offset: number): boolean {
    return true;
  }

  #nextRow(offset: number): ContentRow | undefined {
    let row = this.#page.pop();
    while (row !== undefined && row[0] < offset) row = this.#page.pop(); // Skipped, or settled.
    return row ?? this.#fetchPage(offset);
  }

  /** Returns the first row of the new page. */
  #fetchPage(offset: number): ContentRow | undefined {
    const { id, end, topic } = this.log;
    const { db } = topic.store;
    let rows = Math.min(this.#rows * 2, PAGE_ROWS, end - offset);
    const range = () => [id, offset, id, offset + rows - 1];
    const bytes = () => db.get<{ bytes: number }>(SELECT_BYTES, ...range())!.bytes;
    // Asking for the size first is cheaper than stopping midway, since iterating over rows costs
    // three times as much as fetching them all.
    while (rows > 1 && bytes() > PAGE_BYTES) rows >>= 1;
    this.#rows = rows;
    this.#page = db.tuples<ContentRow>(SELECT, ...range()).reverse();
    return this.#page.pop();
  }

  /** No one is reading, so the page need not take up memory. */
  override handBack(delay: number): boolean {
    this.#page = [];
    return super.handBack(delay);
  }

  override rewind(): void {
    this.#page = [];
    super.rewind();
  }

  // Attempts.

  override delivered(entries: Entry | Entry[]): void {
    const { crashes } = this.log.topic.store;
    const first = Array.isArray(entries) ? entries[0]! : entries;
    const watched = this.#place.delivering(Array.isArray(entries) ? entries.length : 1);
    const suspicion = this.#suspects.size > 0 ? this.#suspects.get(first.offset) : undefined;
    // What runs beside a suspect may be a killer too, and then has to become one.
    if (
      watched || suspicion !== undefined || (crashes.soloRunning && this.#place.consumer.grouped)
    ) {
      crashes.delivered(this.#place, [entries].flat().map(({ offset }) => offset), suspicion);
    } else if (crashes.watching) {
      crashes.overlap();
    }
  }

  override failed(entry: Entry): Entry | Stub {
    this.#ended(entry.offset);
    // The file does not keep what a subscriber that skips has taken.
    if (entry.spent === undefined || this.subscriber.skips) return super.failed(entry);
    const stub = new SqliteStub(this, entry as Omit<Stub, "load">);
    this.#place.failed(entry);
    this.remember(stub);
    return entry.backoff?.left ? stub : entry;
  }

  override settled(entry: Pick<Entry, "offset">): void {
    this.#ended(entry.offset);
    if (this.hasFailed(entry.offset) && !this.subscriber.skips) this.#place.forget(entry.offset);
    super.settled(entry);
    this.#place.moveTo(this.frontier);
  }

  #ended(offset: number): void {
    const { crashes } = this.log.topic.store;
    if (crashes.watching) crashes.ended(this.#place, offset);
    this.#place.ended();
    if (this.#suspects.size > 0 && this.#suspects.delete(offset) && this.#suspects.size === 0) {
      crashes.setSuspicious(this, false);
    }
  }

  protected gapOpened(offset: number): undefined {
    this.#place.gapOpened(offset);
  }

  protected override gapClosed(offset: number): void {
    this.#place.gapClosed(offset);
  }

  override close(): void {
    const { crashes } = this.log.topic.store;
    crashes.release(this.#place);
    crashes.setSuspicious(this, false);
    // A group's rows go, if at all, with the group or its topic.
    if (!this.#place.consumer.grouped) {
      for (const offset of this.gaps) this.#place.gapClosed(offset);
      for (const { offset } of this.failures) this.#place.forget(offset);
    }
    this.#place.close();
    super.close();
  }
}
