import type { Cursor, CursorListener } from "../storage/engine.ts";
import type { Entry } from "../storage/entry.ts";
import type { Assignment } from "./assignment.ts";
import type { Progress } from "./barrier.ts";
import { Lane, type Source } from "./lane.ts";

/** Reads one partition for a consumer, into one lane or into a lane for each key. */
export abstract class PartitionReader implements CursorListener, Progress {
  readonly assignment: Assignment;
  readonly cursor: Cursor;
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
    this.#limit = assignment.consumer.bounded ? 0 : undefined;
    cursor.listen(this);
  }

  abstract readonly settledUpTo: number;
  /** The oldest offset that no lane has taken. */
  protected abstract readonly firstUntaken: number;
  /** The lane that reads on when the cursor has more. */
  protected abstract readonly lane: Lane;
  /** The last member has left, or the assignment has closed. */
  abstract rest(): void;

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

  protected read(): Entry | undefined {
    if (this.#limit !== undefined && this.#atLimit()) return undefined;
    const entry = this.cursor.next();
    if (entry !== undefined) this.assignment.countRead(1);
    return entry;
  }

  /** A lane of a consumer that skips has taken `entry`. Returns it with the skips before it. */
  protected takeSkipping(entry: Entry): Entry {
    const skipped = this.#skipped;
    this.#skipped = 0;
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

/** Fills one lane from a whole partition. */
export class PartitionSource extends PartitionReader implements Source {
  protected readonly lane: Lane = new Lane(this.assignment, this);
  /** The oldest offset that is read and not known to be settled, or -1. */
  #oldest = -1;

  get settledUpTo(): number {
    return this.#oldest < 0 ? this.cursor.position : this.#oldest;
  }

  protected get firstUntaken(): number {
    return this.cursor.position;
  }

  pending(): boolean {
    return this.cursor.pending();
  }

  next(): Entry | undefined {
    const entry = this.read();
    if (entry === undefined) return undefined;
    if (this.#oldest < 0) this.#oldest = entry.offset;
    return this.skips ? this.takeSkipping(entry) : entry;
  }

  commit(oldest: Entry | undefined): void {
    this.#oldest = oldest === undefined ? -1 : oldest.offset;
    this.commitCursor();
  }

  handBack(_entries: readonly Entry[], delay: number): boolean {
    if (this.assignment.closed || !this.cursor.handBack(delay)) return false;
    this.#oldest = -1;
    return true;
  }

  rest(): void {
    this.lane.rest();
  }
}
