// A lane is a run of entries that are handled one at a time: a partition, a key, or the
// letters being redriven. Order comes from there being one attempt per lane, not from locks.
//
// Invariants:
// - `entries` are taken from the source and not yet settled, oldest first. An attempt
//   covers the first few, and a failed one leaves them where they are.
// - A lane is in its group's ready channel at most once.
// - A lane with work is in that channel, held, or has a timer. One without has asked its
//   source to wake it.

import { pace } from "../base/pace.ts";
import type { Cancel } from "../base/queue.ts";
import { startTimer } from "../base/timer.ts";
import type { Chan } from "../channel/chan.ts";
import type { Entry } from "../storage/entry.ts";
import type { Ledger } from "../storage/follower.ts";
import type { Context } from "./context.ts";
import type { Addressee } from "./office.ts";
import type { Policy } from "./policy.ts";

export interface Batching {
  readonly size: number;
  readonly linger: number;
}

/** A member, as a lane sees it. */
export interface Claimant {
  readonly name: string;
  readonly policy: Policy;
}

/** A group, as its lanes see it. */
export interface Crew {
  readonly context: Context;
  readonly ready: Chan<Lane>;
  readonly members: { readonly size: number };
  sleepers: Set<Lane> | undefined;
  readonly flushing: boolean;
  readonly undisturbed: boolean;
  streak: { end(): void } | undefined;
  interrupt(): void;
  changed(): void;
}

/** A tap, as its lanes see it: where they are counted. */
export interface Tally extends Addressee {
  readonly group: Crew;
  readonly skips: boolean;
  open: number;
  inFlight: number;
  acknowledged: number;
  retried: number;
  deadLettered: number;
  skip(count: number): void;
}

const NO_ENTRIES: Entry[] = [];

export abstract class Lane {
  readonly tap: Tally;
  entries: Entry[] = NO_ENTRIES;
  readonly ledger: Ledger | undefined;
  /** Attempts and burials under way. */
  #holds = 0;
  #offered = false;
  /** When the backoff or linger of the first entry is over. 0 once it is. */
  #notBefore: number | undefined;
  #timer: Cancel | undefined;

  constructor(tap: Tally, ledger: Ledger | undefined) {
    this.tap = tap;
    this.ledger = ledger;
  }

  /** The next entry from the source, if it has one. */
  protected abstract pull(): Entry | undefined;
  /** All that was pulled is settled, except `entries`. Gives whether the source has more. */
  protected abstract advance(): boolean;

  /** Whether a batch should go out as it is. */
  protected get pressed(): boolean {
    return true;
  }

  protected get held(): boolean {
    return this.#holds > 0;
  }

  /** What is left of the backoff or linger. */
  protected get delay(): number {
    return Math.max(0, (this.#notBefore ?? 0) - Date.now());
  }

  /** Offers the lane to the group's members. */
  offer(): void {
    if (this.#offered || this.#holds > 0) return;
    this.#offered = true;
    this.tap.group.interrupt();
    this.tap.group.ready.offer(this);
  }

  /** Takes up an offer. Gives how many entries `member` now has in hand, which may be none. */
  claim(member: Claimant, batching: Batching | undefined): number {
    this.#offered = false;
    if (this.#holds > 0 || this.tap.closed) return 0;
    if (this.entries.length === 0 && !this.#extend()) return 0;
    const { spent } = this.entries[0]!;
    if (spent !== undefined && !this.#mayRetry(spent, member)) return 0;
    const size = batching === undefined ? 1 : this.#gather(batching, spent);
    if (size === 0) return 0;
    if (this.#notBefore !== undefined) this.endWait();
    this.#holds++;
    return size;
  }

  #extend(): boolean {
    const entry = this.pull();
    if (entry === undefined) return false;
    // An array that is pushed to reserves room for many, and most lanes only ever hold one.
    if (this.entries === NO_ENTRIES) this.entries = [entry];
    else this.entries.push(entry);
    return true;
  }

  #mayRetry(spent: number, member: Claimant): boolean {
    if (spent < member.policy.retry.maxAttempts) return !this.#sleep();
    // Out of attempts already: by crashes, by another member's limit, or because undecodable.
    if (!this.pause()) this.bury(0, 1, member.name, this.entries[0]!.error, spent);
    return false;
  }

  /** A batch has one attempt number, and is never topped up once it has failed. */
  #gather({ size, linger }: Batching, spent: number | undefined): number {
    const { entries } = this;
    while (
      entries.length < size && entries[entries.length - 1]!.spent === undefined && this.#extend()
    );
    let count = 1;
    while (count < size && count < entries.length && entries[count]!.spent === spent) count++;
    const final = count === size || count < entries.length || spent !== undefined;
    if (final || linger === 0 || this.pressed || this.tap.group.flushing) return count;
    this.#notBefore ??= Math.min(entries[0]!.timestamp, Date.now()) + linger;
    return this.#sleep() ? 0 : count;
  }

  /** Sees that the lane is offered again at `#notBefore`. Gives `false` if that has come. */
  #sleep(): boolean {
    const { group } = this.tap;
    const { delay } = this;
    if (delay === 0 || group.context.closed) return false;
    if (this.#timer === undefined) {
      (group.sleepers ??= new Set()).add(this);
      this.#timer = startTimer(delay, () => {
        this.#notBefore = 0;
        this.rouse();
      });
    }
    return true;
  }

  /** Drops the timer and offers the lane. Whoever claims it starts the timer again if need be. */
  rouse(): void {
    this.#stopTimer();
    this.offer();
  }

  #stopTimer(): void {
    this.#timer?.cancel();
    this.#timer = undefined;
    this.tap.group.sleepers?.delete(this);
  }

  protected endWait(): void {
    this.#stopTimer();
    this.#notBefore = undefined;
  }

  /** If the event loop is due a turn, holds the lane until it has had one. */
  protected pause(): boolean {
    const turn = pace();
    if (turn === undefined) return false;
    this.#holds++;
    turn.then(() => this.release());
    return true;
  }

  /** The first `count` entries are acknowledged. */
  acknowledge(count: number): void {
    const { entries, ledger, tap } = this;
    if (ledger !== undefined) { for (let i = 0; i < count; i++) ledger.finish(entries[i]!); }
    if (count === 1 && entries.length === 1) entries.pop();
    else entries.splice(0, count);
    tap.open -= count;
    tap.acknowledged += count;
  }

  /** The first `count` entries will come again after `delay`, having used `spent` attempts. */
  repeat(count: number, spent: number, error: unknown, delay: number): void {
    for (let i = 0; i < count; i++) {
      const entry = this.entries[i] = { ...this.entries[i]!, spent, error, skipped: 0 };
      this.ledger?.update(entry);
    }
    if (delay > 0) this.#notBefore = Date.now() + delay;
  }

  /** Makes dead letters of `count` entries. The lane is held until they are stored. */
  bury(index: number, count: number, subscription: string, error: unknown, spent: number): void {
    const { tap } = this;
    const attempts = spent === Infinity ? 0 : spent;
    this.endWait();
    this.#holds += count;
    for (const entry of this.entries.splice(index, count)) {
      const letter = { entry, subscription, error, attempts, failedAt: Date.now() };
      tap.group.context.office.bury(letter, tap, () => {
        this.ledger?.finish(entry);
        tap.open--;
        tap.deadLettered++;
        this.release();
      });
    }
  }

  /** Ends one hold. */
  release(): void {
    if (--this.#holds > 0) return;
    const { group } = this.tap;
    const more = this.advance();
    if (this.entries.length === 0) {
      if (more) this.offer();
    } else if (!this.tap.closed && (group.members.size === 0 || !this.#sleep())) this.offer();
    group.changed();
  }
}
