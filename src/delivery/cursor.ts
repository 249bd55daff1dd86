import type { Entry } from "../storage/entry.ts";
import type { Feed, FeedReader } from "../storage/follower.ts";
import { Lane, type Tally } from "./lane.ts";

/** A subscription's or group's place in one partition, which it reads as a single lane. */
export class Cursor extends Lane implements FeedReader {
  readonly feed: Feed;
  /** Where it began. */
  readonly origin: number;
  /** Entries from this offset on are left unread, for `until: "end"`. */
  limit: number;
  /** Skips that no message has told of yet. */
  #skipped = 0;
  /** The offset of the oldest entry that is read and not settled, or -1. */
  #oldest = -1;

  constructor(tap: Tally, feed: Feed, limit: number) {
    super(tap, feed.ledger);
    this.feed = feed;
    this.origin = feed.position;
    this.limit = limit;
  }

  /** Everything before this offset is settled. */
  get position(): number {
    this.tap.group.interrupt();
    return this.#oldest < 0 ? this.feed.position : this.#oldest;
  }

  get due(): number {
    return this.feed.due;
  }

  protected override get pressed(): boolean {
    return this.feed.pressed || this.feed.position >= this.limit;
  }

  wake(): void {
    this.offer();
    this.tap.group.changed();
  }

  skip(count: number, _hold: number): void {
    this.#skipped += count;
    this.tap.skip(count);
    this.report();
    this.tap.group.changed();
  }

  /** `entry`, with the number of skips that came before it. */
  withSkips(entry: Entry): Entry {
    const skipped = this.#skipped;
    this.#skipped = 0;
    return skipped === 0 ? entry : { ...entry, skipped };
  }

  protected pull(): Entry | undefined {
    const entry = this.feed.next(this.limit);
    if (entry === undefined) return undefined;
    this.tap.open++;
    if (this.#oldest < 0) this.#oldest = entry.offset;
    if (!this.tap.skips) return entry;
    const counted = this.withSkips(entry);
    this.report();
    return counted;
  }

  /** Whether a streak could start here. */
  get free(): boolean {
    const { entries, feed, tap } = this;
    return feed.slide !== undefined && feed.unread > 0 && entries.length === 1 &&
      this.limit === Infinity && !tap.skips && !tap.closed && tap.group.undisturbed;
  }

  /** A streak has moved the feed. Gives whether another entry is in hand by now. */
  catchUp(): boolean {
    const offset = this.feed.position - 1;
    if (offset === this.#oldest) return false;
    this.tap.acknowledged += offset - this.#oldest;
    this.entries[0] = this.feed.reread!(this.#oldest = offset)!;
    return true;
  }

  /** The group has no members here, so a shared engine may want back what is not in hand. */
  rest(): void {
    if (this.held || this.tap.closed || !this.feed.rest?.(this.delay)) return;
    this.tap.open -= this.entries.splice(0).length;
    this.#oldest = -1;
    this.endWait();
    this.offer();
  }

  protected advance(): boolean {
    if (this.tap.group.members.size === 0) this.rest();
    this.#oldest = this.entries.length === 0 ? -1 : this.entries[0]!.offset;
    this.report();
    return !this.tap.closed && this.feed.pending();
  }

  /** The oldest offset that has not been handed over. */
  protected get firstUnread(): number {
    return this.feed.position;
  }

  /** Tells the engine what it may let go of. One that skips holds nothing it has read. */
  report(): void {
    if (this.tap.closed) return;
    const { position } = this;
    this.feed.release(position, this.tap.skips ? this.firstUnread : position);
  }
}
