import { Place, type Queue } from "../base/queue.ts";
import type { Entry } from "../storage/entry.ts";
import type { Feed, FeedReader, Follower } from "../storage/follower.ts";

/** A partition, as its feeds see it. */
export interface Log {
  readonly index: number;
  readonly end: number;
  readonly staged: number;
  readonly line: { readonly size: number };
  readonly parked: Queue<LocalFeed>;
  moved(offset: number): void;
  detach(feed: LocalFeed): void;
}

/** One follower's place in a partition that this process owns. `hold <= position <= end`. */
export abstract class LocalFeed<L extends Log = Log> implements Feed {
  readonly log: L;
  readonly follower: Follower;
  reader!: FeedReader;
  index = 0;
  position: number;
  /** The oldest offset that the partition has to keep for this feed. */
  hold: number;
  /** Where `hold` could be, if the feed has put off saying so. */
  settled = 0;
  /** Whether it has let its turn pass, so that publishers skip it without giving another. */
  stuck = false;
  /** Its `hold` when publishers last gave it a turn. */
  holdAtGrace = -1;
  readonly #parking: Place<LocalFeed> = new Place(this);

  constructor(log: L, follower: Follower, position: number) {
    this.log = log;
    this.follower = follower;
    this.position = this.hold = position;
  }

  /** The entry at `offset`, which is below `end`. `undefined` if storage failed to give it. */
  protected abstract read(offset: number): Entry | undefined;

  get partition(): number {
    return this.log.index;
  }

  get end(): number {
    return this.log.end;
  }

  get due(): number {
    return this.log.end + this.log.staged + this.log.line.size;
  }

  get unread(): number {
    return this.log.end - this.position;
  }

  get pressed(): boolean {
    return this.log.line.size > 0;
  }

  pending(): boolean {
    if (this.position < this.log.end) return true;
    if (this.#parking.queue === undefined) this.log.parked.append(this.#parking);
    return false;
  }

  next(limit: number): Entry | undefined {
    if (this.position >= limit || !this.pending()) return undefined;
    const entry = this.read(this.position);
    if (entry !== undefined) this.position++;
    return entry;
  }

  release(_settled: number, hold: number): void {
    if (hold <= this.hold) return;
    const before = this.hold;
    this.hold = hold;
    this.stuck = false;
    this.log.moved(before);
  }

  /** Gives up everything unread before `hold`. */
  skipTo(hold: number): void {
    const count = Math.max(0, hold - this.position);
    this.position += count;
    const { stuck } = this;
    this.reader.skip(count, hold);
    this.stuck = stuck; // The reader has released, but not by reading.
  }

  close(): void {
    this.#parking.cancel();
    this.log.detach(this);
  }
}
