// A subscriber has settled all before its frontier, except for the gaps. While it settles in order
// there are none. Its progress is the frontier less the gaps: where it would be if it had settled
// as many in order. Room goes by that, so a gap takes one place however far behind it lies.
//
// Invariants:
// - progress <= hold <= frontier <= the partition's end.
// - `hold` and `progress` are as the partition last heard of them, and so may lag.

import type { Cursor, CursorListener, Subscriber } from "../storage/engine.ts";
import type { Entry, Stub } from "../storage/entry.ts";
import type { LocalPartition } from "./partition.ts";

/** The hold of a cursor that has nothing more to release. */
const CLOSED = -1;
/** How many offsets are tried for the oldest gap, before the map is asked. */
const GUESSES = 64;

/** One subscriber's place in a partition that this process owns. */
export abstract class LocalCursor<Log extends LocalPartition = LocalPartition> implements Cursor {
  declare protected readonly log: Log;
  readonly subscriber: Subscriber;
  protected listener!: CursorListener;
  // These start as numbers, so that V8 stores them as small integers.
  #position = 0;
  #frontier = 0;
  #hold = 0;
  #progress = 0;
  /** By rising offset, each with its entry if storage will not keep that. */
  #gaps: Map<number, Entry | undefined> | undefined;
  /** The unsettled entries that have had an attempt. */
  #failed: Map<number, Entry | Stub> | undefined;
  /** None of those is this far on, so that most entries need not be looked up. */
  #failedBefore = 0;
  /** While it reads its gaps again: the offsets to read after `position`, with the next one last. */
  #replay: number[] | undefined;
  /** Where the log ended when it last went back. Only entries before that can have been read. */
  #rewoundAt = 0;
  /** The offset after the last gap that was skipped. */
  #skippedUpTo = 0;
  /** Whether it has read everything, and wants waking. */
  #waiting = false;

  constructor(log: Log, subscriber: Subscriber, position: number) {
    this.log = log;
    this.subscriber = subscriber;
    this.#position = this.#frontier = position;
    this.#hold = this.#progress = position;
  }

  /** The entry at `offset`, from `start` to `end` or in a gap. `undefined` if storage fails. */
  protected abstract read(offset: number, inOrder: boolean): Entry | undefined;
  /** `offset` has become a gap. Returns its entry, unless storage will keep that. */
  protected abstract gapOpened(offset: number): Entry | undefined;
  protected gapClosed(_offset: number): void {}

  /** Takes over what an earlier broker left unsettled. It must not be attached yet. */
  protected restore(gaps: readonly number[], failed: readonly Stub[]): void {
    if (gaps.length > 0) this.#gaps = new Map();
    for (const offset of gaps) this.#gaps!.set(offset, undefined);
    for (const stub of failed) this.remember(stub);
    this.#progress -= gaps.length;
    this.rewind();
  }

  get partition(): number {
    return this.log.index;
  }

  get position(): number {
    return this.#position;
  }

  /** The offset after the newest entry that is settled. */
  get frontier(): number {
    return this.#frontier;
  }

  get gaps(): Iterable<number> {
    return this.#gaps?.keys() ?? [];
  }

  /** The partition keeps every entry from here on for this cursor. */
  get hold(): number {
    return this.#hold;
  }

  get progress(): number {
    return this.#progress;
  }

  get #progressNow(): number {
    return this.#gaps === undefined ? this.#frontier : this.#frontier - this.#gaps.size;
  }

  get end(): number {
    return this.log.end;
  }

  get due(): number {
    return this.log.end + this.log.staged + this.log.queue.size;
  }

  get unread(): number {
    const replay = this.#replay;
    return this.log.end - (replay === undefined ? this.#position : replay[0]! - replay.length);
  }

  get urgent(): boolean {
    return this.log.queue.size > 0;
  }

  get oldestAt(): number | undefined {
    const [offset = this.#frontier] = this.gaps;
    if (offset >= this.log.end) return undefined;
    return this.#gaps?.get(offset)?.timestamp ?? this.log.timestampAt(offset);
  }

  get failures(): Iterable<Entry | Stub> {
    return this.#failed?.values() ?? [];
  }

  // Reading.

  listen(listener: CursorListener): void {
    this.listener = listener;
  }

  pending(): boolean {
    return this.#position < this.log.end || this.awaitMore();
  }

  /** Has the listener woken at the next change. */
  protected awaitMore(): false {
    this.#waiting = true;
    this.log.wakeOnChange();
    return false;
  }

  wake(): void {
    if (!this.#waiting) return;
    this.#waiting = false;
    this.listener.wake();
  }

  next(): Entry | Stub | undefined {
    if (!this.pending()) return undefined;
    if (this.#position < this.#rewoundAt) return this.#nextAgain();
    const entry = this.read(this.#position, true);
    if (entry !== undefined) this.#position++;
    return entry;
  }

  #nextAgain(): Entry | Stub | undefined {
    const entry = this.#kept(this.#position) ?? this.read(this.#position, true);
    if (entry === undefined) return undefined;
    this.#position = this.#replay?.pop() ?? this.#position + 1;
    if (this.#replay?.length === 0) this.#replay = undefined;
    return entry;
  }

  reread(offset: number): Entry | Stub | undefined {
    return this.#kept(offset) ?? this.read(offset, false);
  }

  #kept(offset: number): Entry | Stub | undefined {
    return this.#failed?.get(offset) ?? this.#gaps?.get(offset);
  }

  rewind(): void {
    const offsets = [...this.gaps, this.#frontier].reverse();
    this.#position = offsets.pop()!;
    this.#rewoundAt = this.log.end;
    this.#replay = offsets.length > 0 ? offsets : undefined;
  }

  /** No other broker could take over, so what is read stays with the subscriber. */
  handBack(_delay: number): boolean {
    return false;
  }

  // Attempts.

  delivered(_entries: Entry | Entry[]): void {}

  failed(entry: Entry): Entry | Stub {
    if (entry.spent !== undefined) this.remember(entry);
    return entry;
  }

  protected remember(failed: Entry | Stub): void {
    this.#failed ??= new Map();
    this.#failed.set(failed.offset, failed);
    this.#failedBefore = Math.max(this.#failedBefore, failed.offset + 1);
  }

  protected hasFailed(offset: number): boolean {
    return offset < this.#failedBefore && this.#failed?.has(offset) === true;
  }

  settled({ offset }: Pick<Entry, "offset">): void {
    if (offset === this.#frontier && offset >= this.#failedBefore) this.#frontier++;
    else this.#settle(offset);
  }

  #settle(offset: number): void {
    this.#failed?.delete(offset);
    if (offset < this.#frontier) return this.#closeGap(offset);
    for (let gap = this.#frontier; gap < offset; gap++) {
      this.#gaps ??= new Map();
      this.#gaps.set(gap, this.gapOpened(gap));
    }
    this.#frontier = offset + 1;
  }

  #closeGap(offset: number): void {
    if (this.#gaps?.delete(offset)) this.gapClosed(offset);
  }

  // Making room.

  commit(): void {
    const { log } = this;
    if (this.#progressNow - this.#progress >= log.releaseStep) this.release();
    else if (this.#frontier === log.end) this.caughtUp();
  }

  /** The newest entry is settled, and there may be no further commit for a long time. */
  protected caughtUp(): void {
    this.release();
  }

  /** Lets the partition free all that is settled. */
  release(): void {
    const hold = this.#hold;
    const progress = this.#progress;
    if (this.#progressNow <= progress || hold === CLOSED) return;
    this.#hold = this.#frontier;
    this.#progress = this.#progressNow;
    this.log.moved(this, hold, progress);
  }

  /** Gives up its oldest entries until it has made `progress`. `missed` were gone before it began. */
  skipTo(progress: number, missed = 0): void {
    let offset = 0;
    while (this.#gaps?.size && this.#progressNow < progress) {
      const gap = this.#oldestGap(this.#gaps);
      this.#closeGap(gap);
      this.#skippedUpTo = offset = gap + 1;
    }
    if (this.#frontier < progress) offset = this.#frontier = progress;
    const count = Math.max(0, offset - this.#position);
    this.#position += count;
    this.listener.skip(count + missed, offset);
    this.release();
  }

  /** V8 finds a map's first key by walking past all that were deleted, so guessing is quicker. */
  #oldestGap(gaps: Map<number, unknown>): number {
    for (let offset = this.#skippedUpTo; offset < this.#skippedUpTo + GUESSES; offset++) {
      if (gaps.has(offset)) return offset;
    }
    return gaps.keys().next().value!;
  }

  close(): void {
    this.#waiting = false;
    this.log.detach(this);
    this.#gaps = this.#failed = undefined;
    this.#hold = CLOSED;
  }
}
