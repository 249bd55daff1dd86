// One ordered log, read by a cursor for each subscriber. Subclasses keep the entries; the rules
// of room and retention are here.
//
// Invariants:
// - The floor is the lowest hold of any cursor, from `start` to `end`, or `Infinity` without any.
// - History is the newest entries that retention keeps. Entries between the floor and
//   history are the backlog, and a publish is accepted only while that is below capacity.
// - Publishers wait only while there is no room, and no publish passes one that waits.
// - Nothing before both the floor and history is kept.
// - A hold may lag a little behind what its cursor has committed, but not while publishers wait.
//   Whatever else depends on the holds calls `compact` first.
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
import { Skippers } from "./skippers.ts";
import type { LocalTopic } from "./topic.ts";

/** While no one can tell the difference, a cursor lets this many entries gather before freeing them. */
const RELEASE_STEP = 32;
/** The most room that is counted ahead. */
const ROOM_STEP = 1024;

export abstract class LocalPartition implements QueuedPartition {
  declare readonly topic: LocalTopic;
  declare readonly index: number;
  declare readonly ids: Ids;
  declare readonly queue: PublishQueue;
  #start = 0;
  #end = 0;
  /** How many more entries are sure to fit, so that most publishes need not work that out. */
  #knownRoom = 0;
  #attached: Set<LocalCursor> | undefined;
  /** The same as a list, which is quicker to walk. It is dropped whenever the set changes. */
  #listed: LocalCursor[] | undefined;
  /** Whether any cursor may be waiting for a change. */
  #awaited = false;
  #floor = Infinity;
  /** How many cursors hold the floor. */
  #atFloor = 0;
  /** The cursors that skip, while there are any. */
  #skippers: Skippers | undefined;
  #grace: Promise<void> | undefined;
  #roomWait: PromiseWithResolvers<void> | undefined;
  #admitting = false;
  /** It starts as `undefined`, so that V8 keeps one heap number, which the entries then share. */
  #lastTimestamp: number;
  /** The oldest entry that is young enough for history, and when it was accepted. */
  #young: { offset: number; timestamp: number } | undefined;

  constructor(topic: LocalTopic, index: number) {
    this.topic = topic;
    this.index = index;
    this.#lastTimestamp = 0;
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
  protected abstract timestampAt(offset: number): number;
  /** Lets go of the entries from `start` up to `offset`. */
  protected abstract discard(offset: number): void;
  protected abstract createCursor(subscriber: Subscriber, position: number): LocalCursor;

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
    if (end > start) this.#lastTimestamp = this.timestampAt(end - 1);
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

  /** Sets an entry's place. Timestamps never fall, so that `seek` can bisect. */
  protected stamp(entry: Entry, offset: number, now: number): void {
    if (now > this.#lastTimestamp) this.#lastTimestamp = now;
    entry.id = this.ids.at(offset);
    entry.partition = this.index;
    entry.offset = offset;
    entry.timestamp = this.#lastTimestamp;
  }

  /** `count` more entries are stored. */
  protected grow(count: number): void {
    this.#end += count;
    this.topic.countPublished(count);
    if (this.#skippers !== undefined) this.#skipOverflow(this.#skippers);
    if (this.#start < this.#floor) this.#trim();
    if (this.#roomWait !== undefined) this.#endRoomWait();
    if (this.#awaited) this.wake();
  }

  /**
   * How many committed entries make a cursor move its hold. It is at most a quarter of the capacity,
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

  attach(subscriber: Subscriber, position: number): LocalCursor {
    const cursor = this.createCursor(subscriber, position);
    this.#attached ??= new Set();
    this.#attached.add(cursor);
    this.#listed = undefined;
    this.#knownRoom = 0;
    if (subscriber.skips) {
      this.#skippers ??= new Skippers();
      this.#skippers.add(cursor);
    }
    this.#countHold(position);
    subscriber.attach(cursor);
    return cursor;
  }

  detach(cursor: LocalCursor): void {
    if (!this.#attached!.delete(cursor)) return;
    this.#listed = undefined;
    this.#skippers?.delete(cursor);
    if (this.#skippers?.size === 0) this.#skippers = undefined;
    this.released(cursor.hold);
  }

  #cursors(): readonly LocalCursor[] {
    return this.#listed ??= [...this.#attached ?? []];
  }

  wakeOnChange(): void {
    this.#awaited = true;
  }

  /** Wakes the cursors that wait. Every cursor reads every entry, so visiting all costs little. */
  wake(): void {
    this.#awaited = false;
    const cursors = this.#cursors();
    for (let i = 0; i < cursors.length; i++) cursors[i]!.wake();
  }

  /** A cursor that held `offset` no longer does. */
  released(offset: number): void {
    // Every cursor passes every offset, so a scan when the last one leaves the floor costs a
    // constant for each delivery.
    if (offset === this.#floor && --this.#atFloor === 0) {
      this.#floor = Infinity;
      const cursors = this.#cursors();
      for (let i = 0; i < cursors.length; i++) this.#countHold(cursors[i]!.hold);
      this.#trim();
      if (this.#roomWait !== undefined && this.#halfEmpty()) this.#endRoomWait();
    } else if (this.#skippers === undefined) {
      return;
    }
    if (this.queue.size > 0) this.#admitWaiting();
  }

  #countHold(hold: number): void {
    if (hold < this.#floor) {
      this.#floor = hold;
      this.#atFloor = 0;
    }
    if (hold === this.#floor) this.#atFloor++;
  }

  blockers(): Blocker[] {
    return this.#cursorsBefore(this.#neededFloor())
      .map((cursor) => cursor.subscriber)
      .filter((subscriber) => !subscriber.skips);
  }

  #cursorsBefore(offset: number): LocalCursor[] {
    return this.#cursors().filter((cursor) => cursor.hold < offset);
  }

  // Retention.

  /** The limits or the number of staged entries have changed. */
  review(): void {
    this.#young = undefined;
    this.#knownRoom = 0;
    this.#trim();
    this.#admitWaiting();
  }

  /** Lets go of all that can go. */
  compact(): void {
    for (const cursor of this.#cursors()) cursor.release();
    this.#trim();
  }

  #trim(): void {
    const offset = Math.min(this.#floor, this.#historyStart(this.#end));
    if (offset <= this.#start) return;
    this.discard(offset);
    this.#start = offset;
  }

  /** The first offset that was accepted at or after `time`. */
  seek(time: number): number {
    let low = this.#start;
    let high = this.#end;
    while (low < high) {
      const middle = Math.floor((low + high) / 2);
      if (this.timestampAt(middle) < time) low = middle + 1;
      else high = middle;
    }
    return low;
  }

  /** Where history starts if the log runs to `end`. */
  #historyStart(end: number): number {
    const { retainMessages, retainAge } = this.topic.config;
    const start = end - retainMessages;
    return retainAge === Infinity ? start : Math.max(start, this.#since(Date.now() - retainAge));
  }

  /** `seek`, repeated only once its last answer has grown too old. */
  #since(time: number): number {
    if (this.#young === undefined || this.#young.timestamp < time) {
      const offset = this.seek(time);
      this.#young = { offset, timestamp: offset < this.#end ? this.timestampAt(offset) : time };
    }
    return this.#young.offset;
  }

  // Room.

  /** The hold that every cursor must have reached for one more entry to fit. */
  #neededFloor(): number {
    return this.#historyStart(this.#end + this.staged) - this.topic.config.capacity + 1;
  }

  /** How many more entries fit. */
  #room(): number {
    return this.#floor - this.#neededFloor() + 1;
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
    const needed = this.#neededFloor();
    const skippers = this.#skippers;
    if (this.#floor >= needed) return true;
    if (skippers === undefined) return false;
    // A staged entry cannot be skipped. Storing it leads here again.
    if (needed > this.#end && !impatient) return false;
    const behind = this.#cursorsBefore(needed);
    if (!behind.every((cursor) => cursor.subscriber.skips)) return false;
    if (!impatient && !behind.every((cursor) => skippers.isStuck(cursor))) {
      this.#grace ??= this.#giveGrace(skippers);
      return false;
    }
    skippers.skipTo(Math.min(needed, this.#end));
    return impatient || this.#floor >= needed;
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
    skippers.endGrace(Math.min(this.#neededFloor(), end), paused);
    this.#admitWaiting();
  }

  /** An impatient publish may have been promised the room of entries that were staged. */
  #skipOverflow(skippers: Skippers): void {
    const least = this.#historyStart(this.#end) - this.topic.config.capacity;
    if (this.#floor < least) skippers.skipTo(least);
  }
}
