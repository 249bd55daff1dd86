// One ordered log, read by a feed per follower. Subclasses keep the entries; the rules
// of room, retention and skipping are here.
//
// Invariants:
// - start <= floor <= end, where the floor is the lowest hold of any feed.
// - History is the newest entries that retention keeps. Entries between the floor and
//   history are the backlog, and a publish is accepted only while that is below capacity.
// - Publishers wait only while there is no room, and no publish passes one that waits.
// - Nothing before both the floor and history is kept.

import { nextTurn } from "../base/pace.ts";
import { Queue } from "../base/queue.ts";
import type { Entry } from "../storage/entry.ts";
import type { Follower } from "../storage/follower.ts";
import type { Blocker } from "../storage/host.ts";
import { Ids } from "../storage/ids.ts";
import { type Admission, type Gate, Line, Ticket, type Venue } from "../storage/line.ts";
import type { TopicConfig } from "../storage/topic.ts";
import type { LocalFeed, Log } from "./feed.ts";

/** A topic, as its partitions see it. */
export interface LogOwner extends Venue {
  readonly config: TopicConfig;
  readonly epoch: string;
  published: number;
}

export abstract class LocalPartition implements Gate, Log {
  readonly topic: LogOwner;
  readonly index: number;
  readonly ids: Ids;
  readonly line: Line;
  /** Feeds that have read everything, and want waking. */
  readonly parked: Queue<LocalFeed> = new Queue();
  start = 0;
  end = 0;
  /** Entries that have been given room but are not stored yet. */
  staged = 0;
  /** Resolves when the turn that skipping feeds were given is over. */
  grace: Promise<void> | undefined;
  /** In no order. Each knows its `index`. */
  readonly #feeds: LocalFeed[] = [];
  #skippers = 0;
  #floor = Infinity;
  #atFloor = 0;
  #admitting = false;
  #latest = 0;
  /** The oldest entry that is young enough for history, and when it was accepted. */
  #young = { offset: 0, timestamp: -Infinity };

  constructor(topic: LogOwner, index: number) {
    this.topic = topic;
    this.index = index;
    this.ids = new Ids(topic.epoch, index);
    this.line = new Line(topic, this);
  }

  /** Stores an entry that there is room for. `ticket` is given if it has had to wait. */
  protected abstract write(entry: Entry, admission: Admission, ticket?: Ticket): Ticket | undefined;
  protected abstract timestampAt(offset: number): number;
  /** Lets go of the entries from `start` up to `offset`. */
  protected abstract discard(offset: number): void;
  protected abstract createFeed(follower: Follower, position: number): LocalFeed;

  append(entry: Entry, admission: Admission): Ticket | undefined {
    if (this.line.size === 0 && this.#floor >= this.#needed()) return this.write(entry, admission);
    return this.#squeeze(entry, admission);
  }

  #squeeze(entry: Entry, admission: Admission): Ticket | undefined {
    const { line } = this;
    if (line.size === 0) {
      this.tidy();
      if (this.#floor >= this.#needed()) return this.write(entry, admission);
    }
    const mayWait = line.mayJoin(admission);
    if (this.#skippers > 0 && this.#admit(!mayWait, true)) return this.write(entry, admission);
    if (!mayWait) throw line.refusal(admission);
    const ticket = line.join(new Ticket(entry, admission));
    if (line.size === 1) this.wake(); // Batches stop lingering.
    return ticket;
  }

  /** Gives `entry` its place. Timestamps never fall, so that `seek` can bisect. */
  stamp(entry: Entry, offset: number, now: number): void {
    entry.id = this.ids.at(offset);
    entry.partition = this.index;
    entry.offset = offset;
    entry.timestamp = now > this.#latest ? this.#latest = now : this.#latest;
  }

  /** Takes over a log that was stored earlier. */
  protected resume(start: number, end: number): void {
    this.start = start;
    this.end = end;
    if (end > start) this.#latest = this.timestampAt(end - 1);
  }

  /** `count` more entries are stored. */
  grow(count: number): void {
    this.end += count;
    this.topic.published += count;
    if (this.#skippers > 0) this.#shed();
    if (this.start < this.#floor) this.#trim();
    if (this.parked.size > 0) this.wake();
  }

  /** Publishes that could not wait were given room that was itself still staged. */
  #shed(): void {
    const least = this.#historyStart(this.end) - this.topic.config.capacity;
    if (this.#floor >= least) return;
    for (const feed of this.#feeds.filter((feed) => feed.follower.skips && feed.hold < least)) {
      feed.skipTo(least);
    }
  }

  wake(): void {
    // A feed may park again at once, so only those that are parked now are woken.
    for (let n = this.parked.size; n > 0; n--) this.parked.shift()?.reader.wake();
  }

  withdrawn(): void {
    this.wake(); // A drain may have been waiting for that publish.
  }

  attach(follower: Follower, position: number): LocalFeed {
    const feed = this.createFeed(follower, position);
    feed.index = this.#feeds.push(feed) - 1;
    if (follower.skips) this.#skippers++;
    if (position < this.#floor) [this.#floor, this.#atFloor] = [position, 0];
    if (position === this.#floor) this.#atFloor++;
    follower.attach(feed);
    return feed;
  }

  detach(feed: LocalFeed): void {
    const feeds = this.#feeds;
    if (feeds[feed.index] !== feed) return;
    const last = feeds.pop()!;
    if (last !== feed) feeds[last.index = feed.index] = last;
    if (feed.follower.skips) this.#skippers--;
    this.moved(feed.hold);
  }

  /** A feed that held `offset` no longer does. */
  moved(offset: number): void {
    // Every feed passes every offset, so a scan when the last one leaves the floor
    // costs a constant per delivery.
    if (offset === this.#floor && --this.#atFloor === 0) {
      let floor = Infinity;
      let count = 0;
      for (const { hold } of this.#feeds) {
        if (hold < floor) floor = hold, count = 0;
        if (hold === floor) count++;
      }
      this.#floor = floor;
      this.#atFloor = count;
      this.#trim();
    } else if (this.#skippers === 0) return;
    if (this.line.size > 0) this.#admit(false, false);
  }

  /** The limits or the number of staged entries have changed. */
  review(): void {
    this.#young = { offset: 0, timestamp: -Infinity };
    this.#trim();
    this.#admit(false, false);
  }

  /** Lets go of all that can go. */
  tidy(): void {
    for (const feed of this.#feeds) {
      if (feed.settled > feed.hold) feed.release(feed.settled, feed.settled);
    }
    this.#trim();
  }

  #trim(): void {
    const offset = Math.min(this.#floor, this.#historyStart(this.end));
    if (offset <= this.start) return;
    this.discard(offset);
    this.start = offset;
  }

  /** The first offset that was accepted at or after `time`. */
  seek(time: number): number {
    let [low, high] = [this.start, this.end];
    while (low < high) {
      const middle = Math.floor((low + high) / 2);
      if (this.timestampAt(middle) < time) low = middle + 1;
      else high = middle;
    }
    return low;
  }

  blockers(): Blocker[] {
    const needed = this.#needed();
    return this.#feeds
      .filter((feed) => feed.hold < needed && !feed.follower.skips)
      .map((feed) => feed.follower);
  }

  #historyStart(end: number): number {
    const { retainMessages, retainAge } = this.topic.config;
    const start = end - retainMessages;
    return retainAge === Infinity ? start : Math.max(start, this.#since(Date.now() - retainAge));
  }

  #since(oldest: number): number {
    if (this.#young.timestamp < oldest) {
      const offset = this.seek(oldest);
      this.#young = { offset, timestamp: offset < this.end ? this.timestampAt(offset) : oldest };
    }
    return this.#young.offset;
  }

  /** The hold that every feed must have reached for one more entry to fit. */
  #needed(): number {
    return this.#historyStart(this.end + this.staged) - this.topic.config.capacity + 1;
  }

  /** Lets the line in while there is room. Gives whether a `newcomer` fits after it. */
  #admit(force: boolean, newcomer: boolean): boolean {
    // Skipping and waking make feeds release, which comes back here.
    if (this.#admitting) return false;
    this.#admitting = true;
    try {
      while (this.line.size > 0 && this.#makeRoom(force)) {
        const ticket = this.line.shift();
        if (ticket) this.write(ticket.entry, ticket.admission, ticket);
      }
      return newcomer && this.line.size === 0 && this.#makeRoom(force);
    } finally {
      this.#admitting = false;
    }
  }

  #makeRoom(force: boolean): boolean {
    const needed = this.#needed();
    if (this.#floor >= needed) return true;
    // What is staged cannot be skipped before it is stored, which makes it look again.
    if (this.#skippers === 0 || needed > this.end && !force) return false;
    const behind: LocalFeed[] = [];
    for (const feed of this.#feeds) {
      if (feed.hold >= needed) continue;
      if (!feed.follower.skips) return false;
      behind.push(feed);
    }
    if (!force && !behind.every((feed) => feed.stuck)) {
      const { end } = this;
      this.grace ??= nextTurn().then((cut) => this.#endGrace(cut, end));
      return false;
    }
    for (const feed of behind) feed.skipTo(Math.min(needed, this.end));
    return force || this.#floor >= needed;
  }

  // By the time the event loop turns, a reader that does no I/O has caught up, unless the
  // slice was `cut` short. Then it is stuck only if it did not move during a whole slice.
  #endGrace(cut: boolean, offered: number): void {
    this.grace = undefined;
    if (this.line.size === 0) return;
    const needed = Math.min(this.#needed(), offered);
    for (const feed of this.#feeds) {
      if (feed.hold >= needed) continue;
      feed.stuck ||= !cut || feed.hold === feed.holdAtGrace;
      feed.holdAtGrace = feed.hold;
    }
    this.#admit(false, false);
  }
}
