import { Lane, type Queued, type Source } from "./lane.ts";
import { PartitionReader } from "./partition_reader.ts";

/** Fills one lane from a whole partition. */
export class PartitionSource extends PartitionReader implements Source {
  protected readonly lane: Lane = new Lane(this.assignment, this);
  /** The oldest offset that is read and not known to be settled. */
  #oldest: number | undefined;

  get settledUpTo(): number {
    return this.#oldest ?? this.cursor.position;
  }

  get unsettled(): number {
    return this.lane.size;
  }

  protected get firstUntaken(): number {
    return this.cursor.position;
  }

  pending(): boolean {
    return this.cursor.pending();
  }

  next(): Queued | undefined {
    const entry = this.read();
    if (entry === undefined) return undefined;
    this.#oldest ??= entry.offset;
    return this.skips ? this.takeSkipping(entry) : entry;
  }

  commit(oldest: Queued | undefined): void {
    this.#oldest = oldest?.offset;
    this.commitCursor();
  }

  handBack(_entries: readonly Queued[], delay: number): boolean {
    if (this.assignment.closed || !this.cursor.handBack(delay)) return false;
    this.#oldest = undefined;
    return true;
  }

  takeRetry(): boolean {
    return false;
  }

  rest(): void {
    this.lane.rest();
  }
}
