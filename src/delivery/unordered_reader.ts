// With `order: "none"`, each entry has a lane to itself.
//
// One lane, the spare, has no entry. When a member receives it, it takes the oldest entry that may
// go, and another lane becomes the spare. A lane keeps its entry through a backoff, and then hands
// it back, so that all entries go out through the spare, oldest first.

import { Heap } from "../base/heap.ts";
import { type Place, Queue } from "../base/queue.ts";
import type { Cursor } from "../storage/engine.ts";
import { Lane, type Queued, type Source } from "./lane.ts";
import { PartitionReader } from "./partition_reader.ts";

/** Deals out one partition's entries, and knows how far they are all settled. */
export class UnorderedReader extends PartitionReader {
  /** The offsets that are read and not settled, in order. */
  readonly #unsettled = new Queue<number>();
  /** The entries among those that are due for another attempt. */
  readonly #retries = new Heap<{ entry: Queued; place: Place<number> }>();
  #spare = new UnorderedSource(this);
  /** A lane that is done, kept to be the next spare. */
  #retired: UnorderedSource | undefined;

  get settledUpTo(): number {
    return Math.min(this.#unsettled.first?.value ?? Infinity, this.cursor.position);
  }

  get unsettled(): number {
    return this.#unsettled.size;
  }

  protected get firstUntaken(): number {
    return this.cursor.position;
  }

  protected get lane(): Lane {
    return this.#spare.lane;
  }

  /** The next entry for the lane of `source`. A loop also asks the one it has just emptied. */
  next(source: UnorderedSource): Queued | undefined {
    if (source !== this.#spare) return undefined;
    const retry = this.#retries.shift();
    if (retry === undefined && this.overloaded(this.#unsettled.size)) return undefined;
    const entry = retry?.entry ?? this.read();
    if (entry === undefined) return undefined;
    source.begin(retry?.place ?? this.#unsettled.push(entry.offset));
    this.#spare = this.#retired ?? new UnorderedSource(this);
    this.#retired = undefined;
    const taken = this.skips && retry === undefined ? this.takeSkipping(entry) : entry;
    if (this.#retries.size > 0 || this.cursor.pending()) this.readOn(entry);
    return taken;
  }

  /** The entry at `place`, which the lane of `source` had, is settled. */
  settle(source: UnorderedSource, place: Place<number>): void {
    place.cancel();
    this.commitCursor();
    this.#retired = source;
    if (this.skips && this.cursor.pending()) this.lane.wake(); // It may have been overloaded.
  }

  retry(entry: Queued, place: Place<number>): void {
    this.#retries.push({ entry, place }, entry.offset);
    this.lane.wake();
  }

  /** Lanes keep what they have. */
  rest(): void {
    if (!this.assignment.closed) this.cursor.handBack(0);
  }
}

/** Fills one lane with one entry at a time. */
class UnorderedSource implements Source {
  readonly lane: Lane;
  readonly #reader: UnorderedReader;
  #place: Place<number> | undefined;

  constructor(reader: UnorderedReader) {
    this.#reader = reader;
    this.lane = new Lane(reader.assignment, this);
  }

  get cursor(): Cursor {
    return this.#reader.cursor;
  }

  get urgent(): boolean {
    return true;
  }

  /** The lane has taken the entry at `place`. */
  begin(place: Place<number>): void {
    this.#place = place;
  }

  pending(): boolean {
    return false;
  }

  next(): Queued | undefined {
    return this.#reader.next(this);
  }

  commit(oldest: Queued | undefined): void {
    if (oldest === undefined) this.#reader.settle(this, this.#place!);
  }

  handBack(): boolean {
    return false;
  }

  takeRetry(entry: Queued): boolean {
    this.#reader.retry(entry, this.#place!);
    return true;
  }
}
