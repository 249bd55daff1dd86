import { type Cancel, Queue } from "../base/queue.ts";
import { waitOn } from "../channel/case.ts";
import { Chan } from "../channel/chan.ts";
import type { GroupSpec, StartPosition } from "../storage/follower.ts";
import type { Eventually } from "../storage/host.ts";
import type { Topic } from "../storage/topic.ts";
import type { Context } from "./context.ts";
import type { Lane } from "./lane.ts";
import type { Mark } from "./mark.ts";
import { type Failure, Tap, type Team, type Teammate } from "./tap.ts";

/** A member, as its group sees it. */
export interface Participant extends Teammate {
  readonly name: string;
  readonly until: boolean;
  readonly mark: Mark | undefined;
  review(): void;
}

/** The broker's list of who is subscribed. */
export interface Roster {
  /** Members that are subscribed, or still have work in hand. */
  readonly members: Set<Participant>;
  left(name: string, group: Group): void;
  ended(group: Group): void;
}

/**
 * A position in some topics, and the members that compete for what lies there. A
 * subscription outside a group is a group of one that ends with its member.
 */
export class Group implements Team {
  readonly context: Context;
  readonly roster: Roster;
  readonly spec: GroupSpec;
  /** Whether it is a group in the public sense, and so outlives its members. */
  readonly shared: boolean;
  readonly skips: boolean;
  /** Lanes that have work. Each is in it at most once, which bounds it. */
  readonly ready: Chan<Lane> = new Chan(Infinity);
  readonly members: Queue<Participant> = new Queue();
  taps: Tap<Group>[] = [];
  /** What stats and stalls call it: the name that its members share, or else its own. */
  label: string;
  /** Resolves once the engine has registered it, if that takes time. */
  registering: Promise<unknown> | undefined;
  /** Lanes that wait for a timer. */
  sleepers: Set<Lane> | undefined;
  /** The number of partitions in all its topics. */
  partitions = 0;
  /** Whether every member stops at a mark, so that nothing past those should be read. */
  bounded = false;
  ended = false;
  streak: { end(): void } | undefined;
  #draining = 0;
  #watchers: Queue<() => void> | undefined;

  constructor(context: Context, roster: Roster, spec: GroupSpec, shared: boolean, skips: boolean) {
    this.context = context;
    this.roster = roster;
    this.spec = spec;
    this.shared = shared;
    this.skips = skips;
    this.label = spec.name;
  }

  get lag(): number {
    return this.taps.reduce((sum, tap) => sum + tap.lag, 0);
  }

  get watched(): boolean {
    return this.#watchers?.first !== undefined;
  }

  /** Whether no other lane or member is waiting its turn, and no one for progress. */
  get undisturbed(): boolean {
    const { buffer, receivers } = this.ready;
    return buffer.size === 0 && receivers.size === 0 && !this.watched && !this.context.halted;
  }

  /** Whether batches should go out without lingering. */
  get flushing(): boolean {
    return this.#draining > 0 || this.context.draining > 0;
  }

  follow(topic: Topic, from: StartPosition): Eventually<void> {
    const tap = new Tap<Group>(this, topic);
    if (this.taps.length === 0) this.taps = [tap];
    else this.taps.push(tap);
    const { partitions } = topic.config;
    this.#grow(partitions);
    return topic.follow(tap, from, Array.isArray(this.spec.topics))
      ?.then(() => this.#grow(topic.config.partitions - partitions));
  }

  #grow(partitions: number): void {
    this.partitions += partitions;
    for (const member of this.members.values()) member.review();
  }

  unfollow(tap: Tap<Group>): void {
    tap.close();
    this.taps.splice(this.taps.indexOf(tap), 1);
    this.partitions -= tap.topic.config.partitions;
    this.rouse();
    this.changed();
  }

  join(member: Participant): Cancel {
    const agreed = this.members.size === 0 || this.label === member.name;
    this.label = agreed ? member.name : this.spec.name;
    return this.members.push(member);
  }

  /** A member has left. */
  shrink(): void {
    if (this.members.size > 0) return this.bound();
    if (!this.shared) return this.end();
    this.#rest();
  }

  #rest(): void {
    this.rouse(); // No timer runs for a group that no one would read.
    for (const tap of this.taps) {
      tap.redrives?.giveUp();
      for (const cursor of tap.cursors) cursor.rest();
    }
  }

  /** Has the cursors read no further than some member wants to. */
  bound(): void {
    const open = this.members.first?.value.until === false;
    if (open && !this.bounded) return;
    const members = this.members.values();
    this.bounded = members.every((member) => member.until);
    for (const { cursors } of this.taps) {
      for (const cursor of cursors) {
        const before = cursor.limit;
        cursor.limit = this.bounded
          ? members.reduce((limit, { mark }) => Math.max(limit, mark?.goalOf(cursor) ?? 0), 0)
          : Infinity;
        if (cursor.limit > before) cursor.offer();
      }
    }
  }

  /** Has every lane that waits for a timer looked at again. */
  rouse(): void {
    for (const lane of [...this.sleepers ?? []]) lane.rouse();
  }

  /** Ends the members and discards the position. */
  end(failure?: Failure): void {
    if (this.ended) return;
    this.ended = true;
    for (const tap of this.taps) tap.close();
    for (const member of this.members.values()) member.end(failure);
    this.rouse();
    this.roster.ended(this);
    this.changed();
  }

  /** Ends the streak, if there is one. */
  interrupt(): void {
    const { streak } = this;
    if (streak === undefined) return;
    this.streak = undefined;
    streak.end();
  }

  /** Something has happened that a watcher may be waiting for. */
  changed(): void {
    this.interrupt();
    if (this.#watchers?.first) { for (const watcher of this.#watchers.values()) watcher(); }
  }

  watch(watcher: () => void): Cancel {
    this.interrupt();
    const place = (this.#watchers ??= new Queue()).push(watcher);
    if (this.#watchers.size === 1) {
      for (const tap of this.taps) for (const cursor of tap.cursors) cursor.feed.watch?.();
    }
    return place;
  }

  /** Resolves at the first change after which `done` holds. Batches do not linger meanwhile. */
  async drain(done: () => boolean, signal: AbortSignal | undefined): Promise<void> {
    this.#draining++;
    try {
      this.rouse();
      if (done()) return;
      await waitOn<void>({
        wait: (waiter) => {
          const watch = this.watch(() => done() && (watch.cancel(), waiter.resolve()));
          return watch;
        },
      }, signal);
    } finally {
      this.#draining--;
    }
  }
}
