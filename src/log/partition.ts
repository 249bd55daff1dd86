// One ordered log, read by a cursor for each subscriber. Subclasses keep the entries; the rules
// of room and retention are here.
//
// Invariants:
// - The log is the unbroken run from `start` to `end`. An older entry that a cursor has not settled
//   is one of its gaps, and is kept apart for that cursor.
// - History is the newest entries that retention keeps. Nothing before both history and the lowest
//   hold of any cursor stays in the run.
// - A publish is accepted only while every cursor's progress is less than `capacity` short of
//   history: that is, while none has as many unsettled as `capacity` and history together.
// - Publishers wait only while there is no room, and no publish passes one that waits.
// - Holds and progress may lag a little behind what is settled, but not while publishers wait.
//   Whatever else depends on them calls `compact` first.
// - `#knownRoom` is 0 while publishers wait, and whatever could take room away resets it.

import type { Blocker, Subscriber } from "../storage/engine.ts";
import type { Entry } from "../storage/entry.ts";
import { Ids } from "../storage/ids.ts";
import {
  type AppendOptions,
  PendingPublish,
  PublishQueue,
  type QueuedPartition,
} from "../storage/publish_queue.ts";
import type { LocalCursor } from "./cursor.ts";
import { Minimum } from "./minimum.ts";
import { Skippers } from "./skippers.ts";
import { type Stamped, Timeline } from "./timeline.ts";
import type { LocalTopic } from "./topic.ts";

/** While no one can tell the difference, a cursor lets this many entries gather before freeing them. */
const RELEASE_STEP = 32;
/** The most room that is counted ahead. */
const ROOM_STEP = 1024;

export abstract class LocalPartition implements QueuedPartition, Stamped {
  declare readonly topic: LocalTopic;
  declare readonly index: number;
  /** They change only while the partition is empty, in `renewIds`. */
  declare ids: Ids;
  declare readonly queue: PublishQueue;
  declare readonly timeline: Timeline;
  #start = 0;
  #end = 0;
  /** How many more entries are sure to fit, so that most publishes need not work that out. */
  #knownRoom = 0;
  #attached: Set<LocalCursor> | undefined;
  /** The same as a list, which is quicker to walk. It is dropped whenever the set changes. */
  #listed: LocalCursor[] | undefined;
  /** Whether any cursor may be waiting for a change. */
  #awaited = false;
  /** Over all cursors, and `Infinity` without any. */
  readonly #lowestHold = new Minimum();
  readonly #leastProgress = new Minimum();
  /** The cursors that skip, while there are any. */
  #skippers: Skippers | undefined;
  #grace: Promise<void> | undefined;
  #roomWait: PromiseWithResolvers<void> | undefined;
  #admitting = false;

  constructor(topic: LocalTopic, index: number) {
    this.topic = topic;
    this.index = index;
    this.timeline = new Timeline(this);
    this.ids = new Ids(topic.epoch, index);
    this.queue = new PublishQueue(topic, this);
  }

  /** How many entries have been given room but are not stored yet. */
  abstract readonly staged: number;
  /** Stores an entry that there is room for. `pending` is given if it has had to wait. */
  protected abstract write(
    entry: Entry,
    options: AppendOptions,
    pending?: PendingPublish,
  ): PendingPublish | undefined;
  abstract timestampAt(offset: number): number;
  /** Lets go of the entries from `start` up to `offset`, other than gaps. */
  protected abstract discard(offset: number): void;
  /** If the subscriber has `moved`, `position` replaces the place that is stored for it. */
  protected abstract createCursor(
    subscriber: Subscriber,
    position: number,
    moved: boolean,
  ): LocalCursor;
  fallsChanged(): void {}

  get start(): number {
    return this.#start;
  }

  get end(): number {
    return this.#end;
  }

  /** Takes over a log that was stored earlier. */
  protected restore(start: number, end: number): void {
    this.#start = start;
    this.#end = end;
  }

  /** The topic has taken the epoch that another broker gave it. */
  renewIds(): void {
    this.ids = new Ids(this.topic.epoch, this.index);
  }

  /** How many entries it keeps, gaps included. */
  get held(): number {
    const gaps = new Set(this.cursors().flatMap((cursor) => [...cursor.gaps]));
    return this.#end - this.#start + [...gaps].filter((offset) => offset < this.#start).length;
  }

  // Publishing.

  append(entry: Entry, options: AppendOptions): PendingPublish | undefined {
    if (this.#knownRoom === 0 && !this.#findRoom()) return this.#appendWhenFull(entry, options);
    this.#knownRoom--;
    return this.write(entry, options);
  }

  /** Returns whether a new publish fits, and notes how many will. */
  #findRoom(): boolean {
    if (this.queue.size > 0) return false;
    let room = this.#room();
    if (room <= 0) {
      this.compact();
      room = this.#room();
    }
    // Where history ends by age, time alone uses room up, so none is counted ahead.
    const most = this.topic.config.retainAge === Infinity ? ROOM_STEP : 1;
    if (room > 0) this.#knownRoom = Math.min(room, most);
    return room > 0;
  }

  #appendWhenFull(entry: Entry, options: AppendOptions): PendingPublish | undefined {
    const { queue } = this;
    const mayWait = queue.mayWait(options);
    if (this.#skippers !== undefined) {
      this.#admitWaiting(!mayWait);
      if (queue.size === 0 && this.#makeRoom(!mayWait)) return this.write(entry, options);
    }
    if (!mayWait) throw queue.refusal(options);
    const pending = new PendingPublish(entry, options);
    queue.add(pending);
    if (queue.size === 1) this.wake(); // Batches stop lingering.
    return pending;
  }

  /** Sets an entry's place. */
  protected stamp(entry: Entry, offset: number, now: number): void {
    entry.id = this.ids.at(offset);
    entry.partition = this.index;
    entry.offset = offset;
    entry.timestamp = this.timeline.stamp(now);
  }

  /** `count` more entries are stored. */
  protected grow(count: number): void {
    this.#end += count;
    this.topic.countPublished(count);
    this.grown();
  }

  /** `end` has risen. */
  protected grown(): void {
    if (this.#skippers !== undefined) this.#skipOverflow(this.#skippers);
    if (this.#start < this.#lowestHold.value) this.#trim();
    if (this.#roomWait !== undefined) this.#endRoomWait();
    if (this.#awaited) this.wake();
  }

  /**
   * How many settled entries make a cursor release them. It is at most a quarter of the capacity,
   * so that `awaitRoom` sees the log half empty before the readers run out.
   */
  get releaseStep(): number {
    if (this.queue.size > 0) return 1;
    const { capacity } = this.topic.config;
    return capacity < RELEASE_STEP * 4 ? capacity >>> 2 : RELEASE_STEP;
  }

  /**
   * If it is over half full, resolves once it no longer is, or on the event loop's next turn. It
   * does so at once when another publisher turns up, who would otherwise get all the room.
   */
  awaitRoom(): Promise<void> | undefined {
    if (this.queue.size > 0 || this.#halfEmpty()) return undefined;
    if (this.#roomWait === undefined) {
      this.#roomWait = Promise.withResolvers();
      this.topic.host.nextTurn().then(() => this.#endRoomWait());
    }
    return this.#roomWait.promise;
  }

  #endRoomWait(): void {
    this.#roomWait?.resolve();
    this.#roomWait = undefined;
  }

  // Cursors.

  attach(subscriber: Subscriber, position: number, moved = false): LocalCursor {
    const cursor = this.createCursor(subscriber, position, moved);
    this.add(cursor);
    subscriber.attach(cursor);
    return cursor;
  }

  /** From now on the log keeps what `cursor` holds. */
  add(cursor: LocalCursor): void {
    this.#attached ??= new Set();
    this.#attached.add(cursor);
    this.#listed = undefined;
    this.#knownRoom = 0;
    if (cursor.subscriber.skips) {
      this.#skippers ??= new Skippers();
      this.#skippers.add(cursor);
    }
    this.#count(cursor);
  }

  detach(cursor: LocalCursor): void {
    if (!this.#attached!.delete(cursor)) return;
    this.#listed = undefined;
    this.#skippers?.delete(cursor);
    if (this.#skippers?.size === 0) this.#skippers = undefined;
    this.#left(cursor.hold, cursor.progress);
  }

  cursors(): readonly LocalCursor[] {
    return this.#listed ??= [...this.#attached ?? []];
  }

  wakeOnChange(): void {
    this.#awaited = true;
  }

  /** Wakes the cursors that wait. Every cursor reads every entry, so visiting all costs little. */
  wake(): void {
    this.#awaited = false;
    const cursors = this.cursors();
    for (let i = 0; i < cursors.length; i++) cursors[i]!.wake();
  }

  /** `cursor` has moved on from `hold` and `progress`. */
  moved(cursor: LocalCursor, hold: number, progress: number): void {
    this.#count(cursor);
    this.#left(hold, progress);
  }

  #left(hold: number, progress: number): void {
    // A minimum rises at most once for each entry, and every cursor reads every entry. So a scan
    // whenever one does costs a constant for each delivery.
    const holdRose = this.#lowestHold.remove(hold);
    if (this.#leastProgress.remove(progress) || holdRose) {
      this.#lowestHold.clear();
      this.#leastProgress.clear();
      const cursors = this.cursors();
      for (let i = 0; i < cursors.length; i++) this.#count(cursors[i]!);
      this.#trim();
      if (this.#roomWait !== undefined && this.#halfEmpty()) this.#endRoomWait();
    } else if (this.#skippers === undefined) {
      return;
    }
    if (this.queue.size > 0) this.#admitWaiting();
  }

  #count(cursor: LocalCursor): void {
    this.#lowestHold.add(cursor.hold);
    this.#leastProgress.add(cursor.progress);
  }

  blockers(): Blocker[] {
    return this.#cursorsBefore(this.#neededProgress())
      .map((cursor) => cursor.subscriber)
      .filter((subscriber) => !subscriber.skips);
  }

  #cursorsBefore(progress: number): LocalCursor[] {
    return this.cursors().filter((cursor) => cursor.progress < progress);
  }

  // Retention.

  /** The limits or the number of staged entries have changed. */
  review(): void {
    this.#knownRoom = 0;
    this.#trim();
    this.#admitWaiting();
  }

  /** Lets go of all that can go. */
  compact(): void {
    for (const cursor of this.cursors()) cursor.release();
    this.#trim();
  }

  #trim(): void {
    const offset = Math.min(this.#lowestHold.value, this.#historyStart(this.#end));
    if (offset <= this.#start) return;
    this.discard(offset);
    this.#start = offset;
  }

  /** Where history starts if the log runs to `end`. */
  #historyStart(end: number): number {
    const { retainMessages, retainAge } = this.topic.config;
    const start = end - retainMessages;
    if (retainAge === Infinity) return start;
    return Math.max(start, this.timeline.since(Date.now() - retainAge));
  }

  // Room.

  /** The progress that every cursor must have made for one more entry to fit. */
  #neededProgress(): number {
    return this.#historyStart(this.#end + this.staged) - this.topic.config.capacity + 1;
  }

  /** Whether `count` entries fit after `end`, once those that skip have been skipped. */
  protected fits(count: number): boolean {
    const needed = this.#historyStart(this.#end + count - 1) - this.topic.config.capacity + 1;
    return this.#leastProgress.value >= needed ||
      this.#cursorsBefore(needed).every((cursor) => cursor.subscriber.skips);
  }

  /** How many more entries fit. */
  #room(): number {
    return this.#leastProgress.value - this.#neededProgress() + 1;
  }

  #halfEmpty(): boolean {
    return this.#room() >= this.topic.config.capacity >>> 1;
  }

  /**
   * Lets waiting publishes in while there is room. If a new publish that cannot wait is behind them,
   * it is `impatient`, and cursors that skip get no grace.
   */
  #admitWaiting(impatient = false): void {
    // Skipping and waking make cursors commit, which comes back here.
    if (this.#admitting) return;
    this.#admitting = true;
    try {
      while (this.queue.size > 0 && this.#makeRoom(impatient)) {
        const pending = this.queue.shift();
        if (pending) this.write(pending.entry, pending.options, pending);
      }
    } finally {
      this.#admitting = false;
    }
  }

  /** Returns whether one more entry fits, after skipping cursors if only those are in the way. */
  #makeRoom(impatient: boolean): boolean {
    const needed = this.#neededProgress();
    const skippers = this.#skippers;
    if (this.#leastProgress.value >= needed) return true;
    if (skippers === undefined) return false;
    // A staged entry can be neither skipped nor read. Storing it leads here again.
    if (needed > this.#end && !impatient) return false;
    const behind = this.#cursorsBefore(needed);
    if (!behind.every((cursor) => cursor.subscriber.skips)) return false;
    // One that has read all that is stored makes its progress once the staged entries are too.
    if (!impatient && this.staged > 0 && behind.some(({ unread }) => unread === 0)) return false;
    if (!impatient && !behind.every((cursor) => skippers.isStuck(cursor))) {
      this.#grace ??= this.#giveGrace(skippers);
      return false;
    }
    skippers.skipTo(Math.min(needed, this.#end));
    return impatient || this.#leastProgress.value >= needed;
  }

  /** If cursors that skip are being given a turn to catch up, resolves when that is over. */
  get grace(): Promise<void> | undefined {
    return this.#grace;
  }

  async #giveGrace(skippers: Skippers): Promise<void> {
    const end = this.#end;
    const paused = await this.topic.host.nextTurn();
    this.#grace = undefined;
    if (this.queue.size === 0) return;
    // No reader can be blamed for entries that were not stored when its grace began.
    const enough = this.#end + this.staged > end ? end : Infinity;
    skippers.endGrace(this.#neededProgress(), enough, paused);
    this.#admitWaiting();
  }

  /** An impatient publish may have been promised the room of entries that were staged. */
  #skipOverflow(skippers: Skippers): void {
    const least = this.#historyStart(this.#end) - this.topic.config.capacity;
    if (this.#leastProgress.value < least) skippers.skipTo(least);
  }
}
