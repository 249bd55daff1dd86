// A lane is a run of entries that are handled one at a time: those of a partition, of a key, or the
// dead letters being redriven. Order comes from there being one delivery per lane, not from locks.
//
//   idle             It has no work. Its source will wake it.
//   ready            It is in its consumer's ready channel, or a member has just received it.
//   lingering        It has less than a batch, and waits for more entries or for its timer.
//   in flight        A member has its current delivery.
//   backing off      Its first entry has failed, and waits for its timer.
//   dead-lettering   It waits for its dead letters to be stored.
//
// Invariants:
// - `#entries` are read from the source and not settled, oldest first. A delivery covers the first
//   `#size` of them, and one that fails leaves them where they are.
// - A delivery is open exactly while it is `#current`. Whatever ends it first stands.
// - Every delivery, however it ends, is followed by `#advance`, which chooses the next state.

import { pace } from "../base/pace.ts";
import type { Cancel } from "../base/queue.ts";
import { show } from "../base/show.ts";
import { Countdown, startTimer } from "../base/timer.ts";
import type { Entry } from "../storage/entry.ts";
import type { Assignment } from "./assignment.ts";
import type { Member } from "./member.ts";
import { attemptOf, BatchDelivery, Delivery, Message } from "./message.ts";
import { backoff } from "./policy.ts";

type State = "idle" | "ready" | "lingering" | "in flight" | "backing off" | "dead-lettering";

/** Where a lane gets its entries, and reports what becomes of them. */
export interface Source {
  /** Whether a batch should go out as it is, rather than linger. */
  readonly urgent: boolean;
  /** Whether `next` is worth calling. If not, the source wakes the lane once it is. */
  pending(): boolean;
  next(): Entry | undefined;
  delivered(entry: Entry): void;
  failed(entry: Entry): void;
  settled(entry: Entry): void;
  /** All that the lane has read is settled, up to the `oldest` entry that it still has. */
  commit(oldest: Entry | undefined): void;
  /** No member is left to take `entries`. Returns whether the source takes them back. */
  handBack(entries: readonly Entry[], delay: number): boolean;
}

export interface Batching {
  readonly size: number;
  readonly linger: number;
}

export class Lane {
  /** The lane behind it in the ready channel, which is what writes this. */
  nextReady: Lane | undefined;
  readonly #assignment: Assignment;
  readonly #source: Source;
  #state: State = "idle";
  #entries: Entry[] = [];
  #current: Delivery | undefined;
  #size = 0;
  /** Who has the current delivery, or whose batch it lingers for. */
  #member: Member | undefined;
  /** How many of its dead letters are not stored yet. */
  #letters = 0;
  /** The backoff or the linger. It runs on while no timer waits for it. */
  #delay: Countdown | undefined;
  /** For the end of `#delay`, or in flight, for the ack timeout. */
  #timer: Cancel | undefined;

  constructor(assignment: Assignment, source: Source) {
    this.#assignment = assignment;
    this.#source = source;
  }

  get current(): Delivery | undefined {
    return this.#current;
  }

  /** How many messages are in flight. */
  get size(): number {
    return this.#size;
  }

  // From idle to in flight.

  /** There may be new entries, or a reason to stop lingering. */
  wake(): void {
    if (this.#state === "idle" || this.#state === "lingering") this.#enqueue();
  }

  #enqueue(): void {
    this.#state = "ready";
    this.#assignment.consumer.ready.send(this);
  }

  /** Hands a message or a batch to the member that has received the lane, if one is due. */
  deliver(member: Member, batching: Batching | undefined): Delivery | undefined {
    if (this.#assignment.closed || this.#entries.length === 0 && !this.#read()) {
      this.#state = "idle";
      return undefined;
    }
    const entries = this.#entries;
    const first = entries[0]!;
    if (first.spent !== undefined && !this.#mayRetry(member, first.spent)) return undefined;
    const size = batching === undefined ? 1 : this.#gather(member, batching);
    if (size === 0) return undefined;

    if (this.#delay !== undefined) this.#clearDelay();
    this.#state = "in flight";
    this.#member = member;
    this.#size = size;
    this.#assignment.countInFlight(size);
    for (let i = 0; i < size; i++) this.#source.delivered(entries[i]!);
    if (member.policy.ackTimeout !== Infinity) this.#startAckTimer(member);
    return this.#current = batching === undefined
      ? new Message(this, first)
      : new BatchDelivery(this, entries, size);
  }

  #read(): boolean {
    const entry = this.#source.next();
    if (entry === undefined) return false;
    this.#entries.push(entry);
    return true;
  }

  /** Whether the first entry, which has failed before, may go now. If not, it changes state. */
  #mayRetry(member: Member, spent: number): boolean {
    if (spent < member.policy.retry.maxAttempts) return !this.#sleep("backing off");
    // It is out of attempts already: by crashes, by another member's limit, or being undecodable.
    // No user code runs between such entries, so the lane itself lets the event loop turn.
    const turn = pace();
    if (turn === undefined) {
      this.#clearDelay();
      const entry = this.#entries.shift()!;
      this.#toDeadLetters([entry], member, entry.error, spent);
      this.#advance();
    } else {
      this.#state = "idle";
      turn.then(() => this.wake());
    }
    return false;
  }

  /**
   * Returns the size of the batch, or 0 if it lingers. All of a batch are at the same attempt, and
   * one that has failed is never topped up.
   */
  #gather(member: Member, { size, linger }: Batching): number {
    const entries = this.#entries;
    const { spent, timestamp } = entries[0]!;
    let count = 1;
    while (count < size) {
      if (count === entries.length && (spent !== undefined || !this.#read())) break;
      if (entries[count]!.spent !== spent) return count;
      count++;
    }
    if (count === size || spent !== undefined || linger === 0) return count;
    if (this.#source.urgent || this.#assignment.consumer.draining) return count;
    if (this.#member !== member) {
      // Of several members that have come for it, the least patient decides.
      const age = Math.max(0, Date.now() - timestamp);
      const left = Math.min(linger - age, this.#delay?.left ?? Infinity);
      this.#stopTimer();
      this.#delay = new Countdown(left);
      this.#member = member;
    }
    return this.#sleep("lingering") ? 0 : count;
  }

  // The ways in which a delivery ends. Each returns `false` if it had ended already.

  ack(delivery: Delivery): boolean {
    if (delivery !== this.#current) return false;
    const entries = this.#entries;
    const size = this.#size;
    const member = this.#endDelivery();
    for (let i = 0; i < size; i++) this.#source.settled(entries[i]!);
    if (size === 1 && entries.length === 1) entries.pop();
    else entries.splice(0, size);
    this.#assignment.countAcknowledged(size);
    return this.#afterDelivery(member);
  }

  /** Retries after `delay` or the backoff, or makes dead letters if no attempt is left. */
  nack(delivery: Delivery, error: unknown, delay?: number): boolean {
    return this.#fail(delivery, error, (member, attempt) => {
      const { retry } = member.policy;
      if (attempt >= retry.maxAttempts || !member.isRetriable(error)) return undefined;
      return delay ?? backoff(retry, attempt);
    });
  }

  deadLetter(delivery: Delivery, error: unknown): boolean {
    return this.#fail(delivery, error, () => undefined);
  }

  /** Its member has left. To a group that is a failed attempt, without backoff. */
  giveBack(delivery: Delivery): void {
    if (delivery !== this.#current) return;
    const reason = `${show(this.#member!.name)} unsubscribed without settling the message`;
    this.#fail(delivery, new Error(reason), ({ policy }, attempt) => {
      return attempt < policy.retry.maxAttempts || this.#assignment.closed ? 0 : undefined;
    });
    Delivery.abort(delivery, new DOMException(reason, "AbortError"));
  }

  /** Undoes a delivery, without spending the attempt. */
  withdraw(delivery: Delivery): void {
    if (delivery !== this.#current) return;
    const entries = this.#entries.slice(0, this.#size);
    const member = this.#endDelivery();
    for (const entry of entries) this.#source.failed(entry);
    this.#afterDelivery(member);
  }

  /** Takes one entry out of a batch, which stays in flight. */
  deadLetterOne(delivery: Delivery, entry: Entry, error: unknown): boolean {
    const index = delivery === this.#current ? this.#entries.indexOf(entry) : -1;
    if (index < 0) return false;
    this.#size--;
    this.#assignment.countInFlight(-1);
    this.#toDeadLetters(this.#entries.splice(index, 1), this.#member!, error, attemptOf(entry));
    return true;
  }

  /** `delayOf` returns the wait before the next attempt, or `undefined` if there is to be none. */
  #fail(
    delivery: Delivery,
    error: unknown,
    delayOf: (member: Member, attempt: number) => number | undefined,
  ): boolean {
    if (delivery !== this.#current) return false;
    const size = this.#size;
    const member = this.#endDelivery();
    // A batch is empty if every entry has been taken out.
    if (size > 0) {
      const attempt = attemptOf(this.#entries[0]!);
      const delay = delayOf(member, attempt);
      if (delay === undefined) {
        this.#toDeadLetters(this.#entries.splice(0, size), member, error, attempt);
      } else this.#retry(size, member, error, attempt, delay);
    }
    return this.#afterDelivery(member);
  }

  #retry(size: number, member: Member, error: unknown, spent: number, delay: number): void {
    const assignment = this.#assignment;
    if (assignment.closed) return;
    for (let i = 0; i < size; i++) {
      const entry = this.#entries[i] = { ...this.#entries[i]!, spent, error, skipped: 0 };
      this.#source.failed(entry);
      assignment.consumer.context.monitor.retried(member.name, entry, delay);
    }
    assignment.countRetried(size);
    if (delay > 0) this.#delay = new Countdown(delay);
  }

  /** An entry counts as settled only once its letter is stored. */
  #toDeadLetters(entries: Entry[], { name }: Member, error: unknown, spent: number): void {
    const assignment = this.#assignment;
    const attempts = spent === Infinity ? 0 : spent;
    this.#letters += entries.length;
    for (const entry of entries) {
      const letter = { entry, subscription: name, error, attempts, failedAt: Date.now() };
      assignment.consumer.context.deadLetters.add(letter, assignment, () => {
        this.#source.settled(entry);
        assignment.countDeadLettered();
        this.#letters--;
        if (this.#state === "dead-lettering") this.#advance();
      });
    }
  }

  /** Returns the member that had it. */
  #endDelivery(): Member {
    const member = this.#member!;
    member.release(this);
    this.#assignment.countInFlight(-this.#size);
    this.#current = this.#member = undefined;
    this.#size = 0;
    if (this.#timer !== undefined) this.#stopTimer();
    return member;
  }

  #afterDelivery(member: Member): true {
    this.#advance();
    member.review();
    return true;
  }

  /** Commits what is settled, and chooses the next state. */
  #advance(): void {
    const { consumer, closed } = this.#assignment;
    if (this.#letters > 0) {
      this.#state = "dead-lettering";
    } else {
      if (closed || !consumer.hasMembers) this.#handBack();
      const entries = this.#entries;
      this.#source.commit(entries.length === 0 ? undefined : entries[0]);
      this.#schedule();
    }
    consumer.changed();
  }

  #schedule(): void {
    if (this.#assignment.closed || this.#entries.length === 0 && !this.#source.pending()) {
      this.#state = "idle";
    } else if (this.#delay === undefined || !this.#sleep("backing off")) {
      this.#enqueue();
    }
  }

  /** The last member has left, or the assignment has closed. */
  rest(): void {
    if (this.#state === "in flight" || this.#state === "dead-lettering") return;
    this.#handBack();
    this.#stopTimer();
    if (this.#state !== "ready") this.#schedule();
  }

  #handBack(): void {
    if (!this.#source.handBack(this.#entries, this.#delay?.left ?? 0)) return;
    this.#assignment.countRead(-this.#entries.length);
    this.#entries = [];
    this.#clearDelay();
  }

  // Timers.

  /** Enters `state` until `#delay` is over. Returns `false` if there is nothing to wait for. */
  #sleep(state: "backing off" | "lingering"): boolean {
    const { consumer } = this.#assignment;
    // Without members no timer runs, so that the process can exit. The lane is ready instead, and
    // sleeps for the rest of its delay when a new member receives it.
    if (!this.#delay?.left || !consumer.hasMembers || consumer.context.closed) return false;
    this.#state = state;
    if (this.#timer === undefined) {
      this.#timer = this.#delay.onEnd(() => this.stopSleeping());
      consumer.addSleeper(this);
    }
    return true;
  }

  /** Stops the timer of a backoff or linger. Whoever receives the lane finds what is left of it. */
  stopSleeping(): void {
    this.#stopTimer();
    if (this.#state === "backing off" || this.#state === "lingering") this.#enqueue();
  }

  #clearDelay(): void {
    this.#stopTimer();
    this.#delay = this.#member = undefined;
  }

  #stopTimer(): void {
    this.#timer?.cancel();
    this.#timer = undefined;
    this.#assignment.consumer.removeSleeper(this);
  }

  #startAckTimer(member: Member): void {
    if (this.#assignment.consumer.context.closed) return;
    const { ackTimeout } = member.policy;
    this.#timer = startTimer(ackTimeout, () => {
      const delivery = this.#current!;
      const error = new DOMException(`Not acknowledged within ${ackTimeout} ms`, "TimeoutError");
      this.nack(delivery, error);
      member.stopAwaiting(delivery);
      Delivery.abort(delivery, error);
    });
  }

  /** The broker has closed, and the current delivery may take as long as it likes. */
  stopAckTimer(): void {
    this.#stopTimer();
  }
}
