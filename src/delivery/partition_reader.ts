import { pace } from "../base/pace.ts";
import type { Cursor, CursorListener } from "../storage/engine.ts";
import type { Assignment } from "./assignment.ts";
import type { Progress } from "./barrier.ts";
import type { Lane, Queued } from "./lane.ts";

/** A consumer that skips may always have this many in lanes, however small the capacity. */
const MIN_TAKEN = 1000;

/** Reads one partition for a consumer, into one lane or into many. */
export abstract class PartitionReader implements CursorListener, Progress {
  declare readonly assignment: Assignment;
  declare readonly cursor: Cursor;
  protected readonly skips: boolean;
  /** Where it began. */
  readonly origin: number;
  /** Entries from this offset on are left unread, for `until: "end"`. */
  #limit: number | undefined;
  /** Skips that no message has told of yet. */
  #skipped = 0;

  constructor(assignment: Assignment, cursor: Cursor) {
    this.assignment = assignment;
    this.cursor = cursor;
    this.origin = cursor.position;
    this.skips = assignment.skips;
    this.#limit = assignment.consumer.limitOf(this);
    cursor.listen(this);
  }

  abstract readonly settledUpTo: number;
  /** How many entries are read and not settled. */
  abstract readonly unsettled: number;
  /** The oldest offset that no lane has taken. */
  protected abstract readonly firstUntaken: number;
  /** The lane that reads on when the cursor has more. */
  protected abstract readonly lane: Lane;
  /** The last member has left, the assignment has closed, or the engine wants its entries back. */
  abstract rest(): void;

  /** Entries that a lane has read, and no member has been handed. */
  get gathered(): readonly Queued[] {
    return this.lane.queued;
  }

  get due(): number {
    return this.cursor.due;
  }

  get urgent(): boolean {
    return this.cursor.urgent || this.#atLimit();
  }

  #atLimit(): boolean {
    return this.#limit !== undefined && this.cursor.position >= this.#limit;
  }

  limitTo(limit: number | undefined): void {
    const stopped = this.#atLimit();
    this.#limit = limit;
    if (stopped && !this.#atLimit()) this.lane.wake();
  }

  wake(): void {
    this.lane.wake();
    this.assignment.consumer.changed();
  }

  skip(count: number, _offset: number): void {
    this.#skipped += count;
    this.assignment.countSkipped(count);
    this.commitCursor();
    this.assignment.consumer.changed();
  }

  /** The cursor's next entry, unless that is past the limit. */
  protected read(): Queued | undefined {
    return this.#atLimit() ? undefined : this.cursor.next(this.#limit);
  }

  /**
   * Whether a consumer that skips has so much in backoff that it has to stop reading, and be
   * skipped. Nothing else would bound it, since the log does not count what lanes have taken.
   */
  protected overloaded(taken: number): boolean {
    return this.skips && taken >= Math.max(this.assignment.topic.config.capacity, MIN_TAKEN);
  }

  /** `entry` has been given a lane of its own. Offers the lane that reads next. */
  protected readOn(entry: Queued): void {
    // One that is still backing off runs no user code, so nothing else lets the event loop turn.
    const turn = entry.spent === undefined ? undefined : pace();
    if (turn === undefined) this.lane.wake();
    else this.assignment.wakeAfter(turn, this.lane);
  }

  /** A lane of a consumer that skips has taken `entry`. Returns it with the skips before it. */
  protected takeSkipping(entry: Queued): Queued {
    const skipped = this.#skipped;
    this.#skipped = 0;
    this.cursor.settled(entry);
    this.commitCursor();
    return skipped === 0 ? entry : { ...entry, skipped };
  }

  /** A consumer that skips must hold no one back, so it commits what it has in flight too. */
  protected commitCursor(): void {
    if (!this.assignment.closed) {
      this.cursor.commit(this.skips ? this.firstUntaken : this.settledUpTo);
    }
  }
}
