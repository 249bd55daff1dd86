// A lane is a run of entries that are handled one at a time: those of a partition, of a key, or the
// dead letters being redriven. Order comes from there being one delivery per lane, not from locks.
//
// Invariants:
// - An entry that the lane has read and not settled is in flight, in `#queued`, or on its way to
//   the dead-letter store. A delivery that fails puts its entries back at the front.
// - One message is open exactly while the lane is in flight. Whatever ends it first stands.
// - Every delivery ends in a commit, once any dead letters are stored. Then `#schedule` chooses the
//   next state, unless `ackAndDeliver` goes straight to the next delivery.

import { pace } from "../base/pace.ts";
import type { Cancel } from "../base/queue.ts";
import { show } from "../base/show.ts";
import { Countdown, startTimer } from "../base/timer.ts";
import type { Cursor } from "../storage/engine.ts";
import { type Entry, payloadOf, UNDECODABLE } from "../storage/entry.ts";
import type { Assignment } from "./assignment.ts";
import type { Member } from "./member.ts";
import { attemptOf, Message } from "./message.ts";
import { backoff } from "./policy.ts";

// The states of a lane.

/** It waits to be woken, which its source does when there is work. */
const IDLE = 0;
/** It is in its consumer's ready channel, or a member has just received it from there. */
const READY = 1;
/** It has less than a batch, and waits for more entries or for its timer. */
const LINGERING = 2;
/** A member has its message. */
const IN_FLIGHT = 3;
/** Its first entry has failed, and waits for its timer. */
const BACKING_OFF = 4;
/** It waits for its dead letters to be stored. */
const DEAD_LETTERING = 5;

/** A lane with nothing queued has this very array as its queue. Nothing is added to it. */
const NO_ENTRIES: Entry[] = [];
/** The most places that are reserved for a batch before it is read. */
const MAX_RESERVED = 1024;

/** Where a lane gets its entries, and reports what becomes of them. */
export interface Source {
  /** Hears of each attempt at an entry, and of how it ends. `unread` is only a hint here. */
  readonly cursor: Pick<Cursor, "unread" | "delivered" | "failed" | "settled">;
  /** Whether a batch should go out as it is, rather than linger. */
  readonly urgent: boolean;
  /** Whether `next` is worth calling. If not, the source wakes the lane once it is. */
  pending(): boolean;
  next(): Entry | undefined;
  /** All that the lane has read is settled, up to the `oldest` entry that it still has. */
  commit(oldest: Entry | undefined): void;
  /** No member is left to take `entries`. Returns whether the source takes them back. */
  handBack(entries: readonly Entry[], delay: number): boolean;
}

export interface Batching {
  readonly size: number;
  readonly linger: number;
}

/** The number of the attempt that delivers `entries`. An emptied batch has no attempt left. */
function attemptIn(entries: readonly Entry[]): number {
  return entries[0] ? attemptOf(entries[0]) : Infinity;
}

export class Lane {
  /** The lane behind it in the ready channel, which is what writes this. */
  nextReady: Lane | undefined;
  readonly #assignment: Assignment;
  readonly #source: Source;
  #state = IDLE;
  /** Entries that are to be retried, or are gathering into a batch. Oldest first. */
  #queued = NO_ENTRIES;
  /** Whom it last delivered to, or lingered for. */
  #member: Member | undefined;
  /** How many entries are in flight. */
  #inFlight = 0;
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

  /** How many entries it has read and not settled. */
  get size(): number {
    return this.#queued.length + this.#inFlight + this.#letters;
  }

  // From idle to in flight.

  /** There may be new entries, or a reason to stop lingering. */
  wake(): void {
    if (this.#state === IDLE || this.#state === LINGERING) this.#enqueue();
  }

  #enqueue(): void {
    this.#state = READY;
    this.#assignment.consumer.ready.send(this);
  }

  /**
   * Hands a message, or a batch, to the member that has received the lane, if one is due.
   *
   * It is too long for V8 to inline, on purpose. That gives it an inlining budget of its own, which
   * making the message needs. In smaller parts it slows `for await` by a fifth.
   */
  deliver(member: Member, batching: Batching | undefined): Message | undefined {
    const assignment = this.#assignment;
    const source = this.#source;
    const queued = this.#queued;
    let entry: Entry | undefined;
    if (!assignment.closed) entry = queued === NO_ENTRIES ? source.next() : queued[0];
    if (entry === undefined) {
      this.#state = IDLE;
      return undefined;
    }
    if (entry.spent !== undefined && !this.#mayRetry(member, entry)) return undefined;

    let message: Message;
    if (batching === undefined) {
      message = new Message(this, entry, entry, payloadOf(entry));
      source.cursor.delivered(entry);
      if (this.#queued !== NO_ENTRIES) this.#dequeue(1);
      this.#inFlight = 1;
    } else {
      const batch = this.#gather(member, entry, batching);
      if (batch === undefined) return undefined;
      message = new Message(this, batch, entry, undefined);
      for (const entry of batch) source.cursor.delivered(entry);
      this.#inFlight = batch.length;
    }
    assignment.countInFlight(this.#inFlight);
    this.#state = IN_FLIGHT;
    if (this.#member !== member) this.#member = member; // A store costs more than the test.
    const { ackTimeout } = member.policy;
    if (this.#delay !== undefined) this.#clearDelay();
    if (ackTimeout !== undefined) this.#startAckTimer(member, message, ackTimeout);
    return message;
  }

  /** Whether the first entry, which has failed before, may go now. If not, the lane deals with it. */
  #mayRetry(member: Member, entry: Entry): boolean {
    const spent = entry.spent!;
    if (this.#queued === NO_ENTRIES) this.#queued = [entry];
    if (spent < member.policy.retry.maxAttempts) return !this.#sleep(BACKING_OFF);
    // It is out of attempts already: by crashes, by another member's limit, or being undecodable.
    // No user code runs between such entries, so the lane itself lets the event loop turn.
    const turn = pace();
    if (turn === undefined) {
      this.#clearDelay();
      this.#toDeadLetters(this.#dequeue(1), member, entry.error, spent);
      this.#afterLetters();
    } else {
      this.#state = IDLE;
      turn.then(() => this.wake());
    }
    return false;
  }

  #putBack(entries: readonly Entry[]): void {
    if (entries.length > 0) this.#queued = entries.concat(this.#queued);
  }

  /** Takes out the first `count` entries, or all there are. */
  #dequeue(count: number): Entry[] {
    const entries = this.#queued;
    // Unlike `splice`, `shift` can take an entry out without moving the rest.
    if (count < entries.length) return count === 1 ? [entries.shift()!] : entries.splice(0, count);
    this.#queued = NO_ENTRIES;
    return entries;
  }

  /**
   * Returns the batch that begins with `first`, unless the lane lingers. All of a batch are at the
   * same attempt, and one that has failed is never topped up.
   */
  #gather(member: Member, first: Entry, { size, linger }: Batching): Entry[] | undefined {
    const entries = this.#fill(first, size);
    const last = entries.at(-1)!;
    // Retries are put at the front, and reading stops at an entry that has failed before.
    const allFresh = first.spent === undefined && last.spent === undefined;
    if (allFresh && entries.length < size && this.#linger(member, linger, first)) return undefined;
    const others = allFresh ? -1 : entries.findIndex(({ spent }) => spent !== first.spent);
    return this.#dequeue(others < 0 ? size : Math.min(others, size));
  }

  /** Reads on until `size` entries are queued, or one that has failed before. Returns the queue. */
  #fill(first: Entry, size: number): Entry[] {
    const source = this.#source;
    let entries = this.#queued;
    let count = entries.length;
    if (count === 0) {
      // Growing the array entry by entry would slow a batch by a tenth.
      entries = new Array(Math.min(size, source.cursor.unread + 1, MAX_RESERVED));
      entries[count++] = first;
    }
    while (count < size && entries[count - 1]!.spent === undefined) {
      const entry = source.next();
      if (entry === undefined) break;
      entries[count++] = entry;
    }
    entries.length = count;
    return this.#queued = entries;
  }

  /** Returns whether the lane waits for a fuller batch. */
  #linger(member: Member, linger: number, first: Entry): boolean {
    if (linger === 0 || this.#source.urgent || this.#assignment.consumer.draining) return false;
    if (this.#delay === undefined || this.#member !== member) {
      // Of several members that have come for the batch, the least patient decides.
      const age = Math.max(0, Date.now() - first.timestamp);
      const left = Math.min(linger - age, this.#delay?.left ?? Infinity);
      this.cancelTimer();
      this.#delay = new Countdown(left);
      this.#member = member;
    }
    return this.#sleep(LINGERING);
  }

  // The ways in which a delivery ends. `message` must be open.

  ack(message: Message): void {
    this.#settle(message);
    this.#end(message);
  }

  /** `ack` and then `deliver`, without the ready channel, when that would only hand the lane back. */
  ackAndDeliver(message: Message, member: Member): Message | undefined {
    this.#settle(message);
    this.#commit();
    return this.deliver(member, undefined);
  }

  #settle(message: Message): void {
    const delivered = Message.close(message);
    const { cursor } = this.#source;
    if (!Array.isArray(delivered)) cursor.settled(delivered);
    else for (let i = 0; i < delivered.length; i++) cursor.settled(delivered[i]!);
    this.#assignment.countAcknowledged(this.#inFlight);
    this.#inFlight = 0;
    if (this.#timer !== undefined) this.cancelTimer();
  }

  /** Retries after `delay` or the backoff, or makes dead letters if no attempt is left. */
  nack(message: Message, error: unknown, delay?: number): void {
    const member = this.#member!;
    const { retry } = member.policy;
    const attempt = attemptIn(Message.entriesOf(message));
    // `isRetriable` is user code. It must find the message closed, and its entries still counted.
    Message.close(message);
    const retries = attempt < retry.maxAttempts && member.isRetriable(error);
    const entries = this.#close(message);
    if (retries) {
      this.#retry(entries, error, attempt, delay ?? backoff(retry, attempt));
    } else {
      this.#toDeadLetters(entries, member, error, attempt);
    }
    this.#end(message);
  }

  deadLetter(message: Message, error: unknown): void {
    const entries = this.#close(message);
    this.#toDeadLetters(entries, this.#member!, error, attemptIn(entries));
    this.#end(message);
  }

  /** Its member has left. To a group that is a failed attempt, without backoff. */
  giveBack(message: Message): void {
    const member = this.#member!;
    const error = new Error(`${show(member.name)} unsubscribed without settling the message`);
    const entries = this.#close(message);
    const attempt = attemptIn(entries);
    if (attempt < member.policy.retry.maxAttempts || this.#assignment.closed) {
      this.#retry(entries, error, attempt, 0);
    } else {
      this.#toDeadLetters(entries, member, error, attempt);
    }
    this.#end(message);
    Message.abort(message, new DOMException(error.message, "AbortError"));
  }

  /** Undoes a delivery, without spending the attempt. */
  withdraw(message: Message): void {
    const entries = this.#close(message);
    for (const entry of entries) this.#source.cursor.failed(entry);
    this.#putBack(entries);
    this.#end(message);
  }

  /** An entry has been taken out of the batch, which stays in flight. */
  deadLetterOne(entry: Entry, error: unknown): void {
    this.#inFlight--;
    this.#assignment.countInFlight(-1);
    this.#toDeadLetters([entry], this.#member!, error, attemptOf(entry));
  }

  /** Closes a message that is not acknowledged, and returns its entries. */
  #close(message: Message): readonly Entry[] {
    Message.close(message);
    this.cancelTimer();
    this.#assignment.countInFlight(-this.#inFlight);
    this.#inFlight = 0;
    return Message.entriesOf(message);
  }

  #retry(entries: readonly Entry[], error: unknown, spent: number, delay: number): void {
    const assignment = this.#assignment;
    const retries = entries.map((entry) => ({ ...entry, spent, error, skipped: 0 }));
    this.#putBack(retries);
    if (assignment.closed) return;
    for (const entry of retries) {
      this.#source.cursor.failed(entry);
      assignment.consumer.context.monitor.retried(this.#member!.name, entry, delay);
    }
    assignment.countRetried(retries.length);
    if (delay > 0) this.#delay = new Countdown(delay);
  }

  /** An entry counts as settled only once its letter is stored. */
  #toDeadLetters(entries: readonly Entry[], { name }: Member, error: unknown, spent: number): void {
    const assignment = this.#assignment;
    const attempts = spent === UNDECODABLE ? 0 : spent;
    this.#letters += entries.length;
    for (const entry of entries) {
      const letter = { entry, subscription: name, error, attempts, failedAt: Date.now() };
      assignment.consumer.context.deadLetters.add(letter, assignment, () => {
        this.#source.cursor.settled(entry);
        assignment.countDeadLettered();
        this.#letters--;
        if (this.#state === DEAD_LETTERING) this.#afterLetters();
      });
    }
  }

  // From in flight to whatever comes next.

  #end(message: Message): void {
    const member = this.#member!; // Advancing may hand the lane to another.
    this.#advance();
    member.messageClosed(message);
  }

  /** Goes on after dead letters that no member is waiting for. */
  #afterLetters(): void {
    this.#advance();
    this.#assignment.consumer.changed();
  }

  /** Commits what is settled, and chooses the next state. */
  #advance(): void {
    if (this.#letters > 0) {
      this.#state = DEAD_LETTERING;
      return;
    }
    if (!this.#assignment.served) this.#handBack();
    this.#commit();
    this.#schedule();
  }

  #commit(): void {
    this.#source.commit(this.#queued === NO_ENTRIES ? undefined : this.#queued[0]);
  }

  #schedule(): void {
    if (this.#assignment.closed || (this.#queued === NO_ENTRIES && !this.#source.pending())) {
      this.#state = IDLE;
    } else if (this.#delay === undefined || !this.#sleep(BACKING_OFF)) {
      this.#enqueue();
    }
  }

  /** The last member has left, or the assignment has closed. */
  rest(): void {
    if (this.#state === IN_FLIGHT || this.#state === DEAD_LETTERING) return;
    this.#handBack();
    this.cancelTimer();
    if (this.#state !== READY) this.#schedule();
  }

  #handBack(): void {
    if (!this.#source.handBack(this.#queued, this.#delay?.left ?? 0)) return;
    this.#queued = NO_ENTRIES;
    this.#clearDelay();
  }

  // Timers.

  /** Enters `state` until `#delay` is over. Returns `false` if there is nothing to wait for. */
  #sleep(state: typeof BACKING_OFF | typeof LINGERING): boolean {
    const { consumer } = this.#assignment;
    // Without members no timer runs, so that the process can exit. The lane is ready instead, and
    // sleeps for the rest of its delay when a new member receives it.
    if (!this.#delay?.left || !consumer.hasMembers || consumer.context.closed) return false;
    this.#state = state;
    if (this.#timer === undefined) {
      this.#timer = this.#delay.onEnd(() => this.endSleep());
      consumer.addSleeper(this);
    }
    return true;
  }

  /** The lane becomes ready, and whoever receives it finds what is left of its delay. */
  endSleep(): void {
    this.cancelTimer();
    if (this.#state === BACKING_OFF || this.#state === LINGERING) this.#enqueue();
  }

  #clearDelay(): void {
    this.cancelTimer();
    this.#delay = undefined;
  }

  cancelTimer(): void {
    this.#timer?.cancel();
    this.#timer = undefined;
    this.#assignment.consumer.removeSleeper(this);
  }

  #startAckTimer(member: Member, message: Message, ackTimeout: number): void {
    if (this.#assignment.consumer.context.closed) return;
    this.#timer = startTimer(ackTimeout, () => {
      const error = new DOMException(`Not acknowledged within ${ackTimeout} ms`, "TimeoutError");
      this.nack(message, error);
      member.stopAwaiting(message);
      Message.abort(message, error);
    });
  }
}
