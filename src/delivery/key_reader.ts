// With `order: "key"`, a partition is sorted into a lane for each key.
//
// One lane, the spare, has no key. When a member receives it, it reads on: an entry whose key has a
// lane goes to wait there, and the first whose key has none makes the spare that key's lane. So each
// entry is sorted once, and choosing the next message never scans the backlog.
//
// Invariants:
// - A key has a lane exactly while it has entries that are read and not settled.
// - An entry without a key has a lane to itself.

import { nextTurn, pace } from "../base/pace.ts";
import { type Place, Queue } from "../base/queue.ts";
import { Ring } from "../base/ring.ts";
import type { Cursor } from "../storage/engine.ts";
import { Lane, type Queued, type Source } from "./lane.ts";
import { PartitionReader } from "./partition_reader.ts";

/** Past this many waiting entries only the offset of another is kept, to read it again. */
const KEPT_PER_KEY = 16;
const KEPT_IN_ALL = 2048;

/** An entry that is read and not settled. */
interface Sorted {
  readonly offset: number;
  /** Only while it waits, and not always then. */
  entry: Queued | undefined;
  /** Where it waits, until the lane takes it. */
  waitsIn: KeySource | undefined;
}

/** Sorts one partition's entries by key, and knows how far they are all settled. */
export class KeyReader extends PartitionReader {
  readonly #byKey = new Map<string | undefined, KeySource>();
  /** The lane that was last given a key. A quick handler is done before it has to enter the map. */
  #newest: KeySource | undefined;
  /** By offset. */
  readonly #unsettled = new Queue<Sorted>();
  /** The first of those that still waits. */
  #firstWaiting: Place<Sorted> | undefined;
  #waiting = 0;
  /** How many of those have their entry kept. */
  #kept = 0;
  #spare = new KeySource(this);
  /** A lane whose key is done, kept to be the next spare. */
  #retired: KeySource | undefined;

  get settledUpTo(): number {
    return this.#unsettled.first?.value.offset ?? this.cursor.position;
  }

  get unsettled(): number {
    return this.#unsettled.size;
  }

  protected get firstUntaken(): number {
    return this.#firstWaiting?.value.offset ?? this.cursor.position;
  }

  protected get lane(): Lane {
    return this.#spare.lane;
  }

  /** The next entry for the lane of `source`. */
  next(source: KeySource): Queued | undefined {
    if (source !== this.#spare) return this.#take(source);
    if (this.overloaded(this.#unsettled.size - this.#waiting)) return undefined;
    const entry = this.#sortUntilNewKey();
    if (entry === undefined) return undefined;
    const place = this.#unsettled.push({
      offset: entry.offset,
      entry: undefined,
      waitsIn: undefined,
    });
    source.begin(entry.key, place);
    this.#newest = source;
    this.#spare = this.#retired ?? new KeySource(this);
    this.#retired = undefined;
    const taken = this.skips ? this.takeSkipping(entry) : entry;
    if (this.cursor.pending()) this.readOn(entry);
    return taken;
  }

  /** Returns the first entry whose key has no lane. */
  #sortUntilNewKey(): Queued | undefined {
    const newest = this.#newest;
    this.#newest = undefined;
    if (newest?.key !== undefined) this.#byKey.set(newest.key, newest);
    while (true) {
      const entry = this.read();
      if (entry === undefined || this.#byKey.size === 0) return entry;
      const source = this.#byKey.get(entry.key);
      if (source === undefined) return entry;
      const kept = source.waiting < KEPT_PER_KEY && this.#kept < KEPT_IN_ALL ? entry : undefined;
      if (kept !== undefined) this.#kept++;
      this.#waiting++;
      const place = this.#unsettled.push({ offset: entry.offset, entry: kept, waitsIn: source });
      this.#firstWaiting ??= place;
      source.add(place);
      const turn = pace();
      if (turn !== undefined) {
        this.assignment.wakeAfter(turn, this.lane);
        return undefined;
      }
    }
  }

  #take(source: KeySource): Queued | undefined {
    const sorted = source.peek();
    if (sorted === undefined) {
      // All that waited there was skipped, or a loop is asking the lane that it has just emptied.
      this.#retire(source);
      return undefined;
    }
    const entry = sorted.entry ?? this.cursor.reread(sorted.offset);
    if (entry === undefined) {
      // Storage has failed, which fails the members. One that joins later tries again.
      this.assignment.wakeAfter(nextTurn(), source.lane);
      return undefined;
    }
    source.take();
    this.#stopWaiting(sorted);
    return this.skips ? this.takeSkipping(entry) : entry;
  }

  #stopWaiting(sorted: Sorted): void {
    if (sorted.entry !== undefined) this.#kept--;
    this.#waiting--;
    sorted.entry = sorted.waitsIn = undefined;
    while (this.#firstWaiting !== undefined && this.#firstWaiting.value.waitsIn === undefined) {
      this.#firstWaiting = this.#firstWaiting.next;
    }
  }

  /** The entry at `place`, which the lane of `source` had taken, is settled. */
  settle(source: KeySource, place: Place<Sorted>): void {
    place.cancel();
    this.commitCursor();
    if (source.waiting === 0) this.#retire(source);
    if (this.skips && this.cursor.pending()) this.lane.wake(); // It may have been overloaded.
  }

  #retire(source: KeySource): void {
    if (source === this.#newest) this.#newest = undefined;
    else this.#byKey.delete(source.key);
    this.#retired = source;
  }

  override skip(count: number, offset: number): void {
    while (this.#firstWaiting !== undefined && this.#firstWaiting.value.offset < offset) {
      // The oldest entry that waits anywhere is also the first that waits in its own lane.
      const place = this.#firstWaiting;
      place.value.waitsIn!.drop();
      this.#stopWaiting(place.value);
      place.cancel();
      count++;
    }
    super.skip(count, offset);
  }

  /** The lanes of keys keep what they have, so the cursor can rest only if there are none. */
  rest(): void {
    if (this.#unsettled.size === 0 && !this.assignment.closed) this.cursor.handBack(0);
  }
}

/** Fills one lane with the entries of one key. */
class KeySource implements Source {
  readonly lane: Lane;
  readonly cursor: Cursor;
  readonly urgent = true;
  readonly #reader: KeyReader;
  readonly #waiting = new Ring<Place<Sorted>>();
  #key: string | undefined;
  /** What the lane has taken and not settled. Batches are not read by key, so it is one entry. */
  #taken: Place<Sorted> | undefined;

  constructor(reader: KeyReader) {
    this.#reader = reader;
    this.cursor = reader.cursor;
    this.lane = new Lane(reader.assignment, this);
  }

  get key(): string | undefined {
    return this.#key;
  }

  get waiting(): number {
    return this.#waiting.size;
  }

  /** The lane is now that of `key`, and has taken its first entry. */
  begin(key: string | undefined, taken: Place<Sorted>): void {
    this.#key = key;
    this.#taken = taken;
  }

  add(place: Place<Sorted>): void {
    this.#waiting.push(place);
  }

  peek(): Sorted | undefined {
    return this.#waiting.size === 0 ? undefined : this.#waiting.at(0).value;
  }

  take(): void {
    this.#taken = this.#waiting.shift();
  }

  drop(): void {
    this.#waiting.shift();
  }

  pending(): boolean {
    return this.#waiting.size > 0;
  }

  next(): Queued | undefined {
    return this.#reader.next(this);
  }

  commit(oldest: Queued | undefined): void {
    if (oldest !== undefined) return;
    const taken = this.#taken!;
    this.#taken = undefined;
    this.#reader.settle(this, taken);
  }

  handBack(): boolean {
    return false;
  }

  takeRetry(): boolean {
    return false;
  }
}
