// Invariant: hold <= committed <= position <= the partition's end.

import type { Cursor, CursorListener, Subscriber } from "../storage/engine.ts";
import type { Entry } from "../storage/entry.ts";
import type { LocalPartition } from "./partition.ts";

/** One subscriber's place in a partition that this process owns. */
export abstract class LocalCursor<Log extends LocalPartition = LocalPartition> implements Cursor {
  declare protected readonly log: Log;
  readonly subscriber: Subscriber;
  protected listener!: CursorListener;
  // These start as numbers, so that V8 stores them as small integers.
  #position = 0;
  #committed = 0;
  #hold = 0;
  /** Whether it has read everything, and wants waking. */
  #waiting = false;

  constructor(log: Log, subscriber: Subscriber, position: number) {
    this.log = log;
    this.subscriber = subscriber;
    this.#position = this.#committed = this.#hold = position;
  }

  /** The entry at `offset`, which is below `end`. `undefined` if storage fails. */
  protected abstract read(offset: number): Entry | undefined;

  get partition(): number {
    return this.log.index;
  }

  get position(): number {
    return this.#position;
  }

  /** The oldest offset that the partition keeps for this cursor. */
  get hold(): number {
    return this.#hold;
  }

  get end(): number {
    return this.log.end;
  }

  get due(): number {
    return this.log.end + this.log.staged + this.log.queue.size;
  }

  get unread(): number {
    return this.log.end - this.#position;
  }

  get urgent(): boolean {
    return this.log.queue.size > 0;
  }

  listen(listener: CursorListener): void {
    this.listener = listener;
  }

  pending(): boolean {
    if (this.#position < this.log.end) return true;
    this.#waiting = true;
    this.log.wakeOnChange();
    return false;
  }

  wake(): void {
    if (!this.#waiting) return;
    this.#waiting = false;
    this.listener.wake();
  }

  next(): Entry | undefined {
    if (!this.pending()) return undefined;
    const entry = this.read(this.#position);
    if (entry !== undefined) this.#position++;
    return entry;
  }

  reread(offset: number): Entry | undefined {
    return this.read(offset);
  }

  // Attempts matter only to an engine that stores them.
  delivered(_entry: Entry): void {}
  failed(_entry: Entry): void {}
  settled(_entry: Entry): void {}

  commit(offset: number): void {
    const { log } = this;
    this.#committed = offset;
    if (offset - this.#hold >= log.releaseStep) this.release();
    else if (offset === log.end) this.caughtUp();
  }

  /** All is committed, and there may be no further commit for a long time. */
  protected caughtUp(): void {
    this.release();
  }

  /** Lets the partition free all that is committed. */
  release(): void {
    const before = this.#hold;
    if (this.#committed <= before) return;
    this.#hold = this.#committed;
    this.log.released(before);
  }

  /** No other broker could take over, so what is read stays with the subscriber. */
  handBack(_delay: number): boolean {
    return false;
  }

  /** Gives up all that is not delivered before `offset`. `missed` were gone before it began. */
  skipTo(offset: number, missed = 0): void {
    const count = Math.max(0, offset - this.#position);
    this.#position += count;
    this.listener.skip(count + missed, offset);
    this.release();
  }

  close(): void {
    this.#waiting = false;
    this.#committed = this.#hold; // It has nothing more to release.
    this.log.detach(this);
  }
}
