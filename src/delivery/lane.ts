// A lane is a run of entries that are handled one at a time: those of a partition, of a key, or the
// dead letters being redriven. Order comes from there being one delivery per lane, not from locks.
// Without order, each entry has a lane to itself.
//
// Invariants:
// - An entry that the lane has read and not settled is in flight, in `#queued`, or on its way to
//   the dead-letter store. A delivery that fails puts its entries back at the front.
// - One message is open exactly while the lane is in flight. Whatever ends it first stands.
// - Every delivery ends in a commit, once any dead letters are stored. Then `#schedule` chooses the
//   next state, unless `ackAndDeliver` goes straight to the next delivery.

import { nextTurn, pace } from "../base/pace.ts";
import type { Cancel } from "../base/queue.ts";
import { show } from "../base/show.ts";
import { Countdown, startTimer } from "../base/timer.ts";
import type { Cursor } from "../storage/engine.ts";
import { type Entry, payloadOf, type Stub, UNDECODABLE } from "../storage/entry.ts";
import type { Assignment } from "./assignment.ts";
import type { Member } from "./member.ts";
import { attemptOf, Message } from "./message.ts";
import { backoff } from "./policy.ts";
import type { Outcome } from "./telemetry.ts";

// The states of a lane.

/** It waits to be woken, which its source does when there is work. */
const IDLE = 0;
/** It is in its consumer's ready channel, or a member has just received it from there. */
const READY = 1;
/** It has less than a batch, and waits for more entries or for its timer. */
const LINGERING = 2;
/** A member has its message. */
const IN_FLIGHT = 3;
/** Its first entry has failed, and waits among its consumer's backoffs. */
const BACKING_OFF = 4;
/** It waits for its dead letters to be stored. */
const DEAD_LETTERING = 5;

/** An entry that has failed may be a stub, until its next attempt is due. */
export type Queued = Entry | Stub;

/** A lane with nothing queued has this very array as its queue. Nothing is added to it. */
const NO_ENTRIES: Queued[] = [];
/** The most places that are reserved for a batch before it is read. */
const MAX_RESERVED = 1024;

/** Where a lane gets its entries, and reports what becomes of them. */
export interface Source {
  /** Hears of each attempt at an entry, and of how it ends. `unread` is only a hint here. */
  readonly cursor: Pick<Cursor, "unread" | "delivered" | "failed" | "settled" | "commit">;
  /** Whether a batch should go out as it is, rather than linger. */
  readonly urgent: boolean;
  /** Whether `next` is worth calling. If not, the source wakes the lane once it is. */
  pending(): boolean;
  next(): Queued | undefined;
  /** All that the lane has read is settled, up to the `oldest` entry that it still has. */
  commit(oldest: Queued | undefined): void;
  /** No member is left to take `entries`. Returns whether the source takes them back. */
  handBack(entries: readonly Queued[], delay: number): boolean;
  /** The lane's `entry` may be tried again. Returns whether the source takes it, to choose when. */
  takeRetry(entry: Queued): boolean;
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
  /** How long a batch still gathers. It runs on while no timer waits for it. */
  #linger: Countdown | undefined;
  /** For the end of the linger or the backoff, or in flight, for the ack timeout. */
  #timer: Cancel | undefined;

  constructor(assignment: Assignment, source: Source) {
    this.#assignment = assignment;
    this.#source = source;
  }

  /** How many entries it has read and not settled. */
  get size(): number {
    return this.#queued.length + this.#inFlight + this.#letters;
  }

  get assignment(): Assignment {
    return this.#assignment;
  }

  get topic(): string {
    return this.#assignment.topic.name;
  }

  /** Those that wait for another attempt, or for a batch to fill. */
  get queued(): readonly Queued[] {
    return this.#queued;
  }

  /** The wait before its first entry's next attempt. */
  get backoff(): Countdown | undefined {
    return this.#queued[0]?.backoff;
  }

  // From idle to in flight.

  /** There may be new entries, or a reason to stop lingering. */
  wake(): void {
    if (this.#state === IDLE || this.#state === LINGERING) this.#enqueue();
  }

  #enqueue(): void {
    if (this.#queued !== NO_ENTRIES && this.#source.takeRetry(this.#queued[0]!)) {
      this.#queued = NO_ENTRIES;
      this.#state = IDLE;
    } else {
      this.#state = READY;
      this.#assignment.consumer.ready.send(this);
    }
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
    let next: Queued | undefined;
    if (assignment.admits(this, source)) next = queued === NO_ENTRIES ? source.next() : queued[0];
    if (next === undefined) {
      this.#state = IDLE;
      return undefined;
    }
    const entry = next.spent === undefined ? next as Entry : this.#prepareRetry(member, next);
    if (entry === undefined) return undefined;

    let message: Message;
    let batch: Entry[] | undefined;
    if (batching === undefined) {
      message = new Message(this, entry, entry, payloadOf(entry));
      source.cursor.delivered(entry);
      if (this.#queued !== NO_ENTRIES) this.#dequeue(1);
      this.#inFlight = 1;
    } else {
      batch = this.#gather(member, entry, batching);
      if (batch === undefined) return undefined;
      message = new Message(this, batch, entry, undefined);
      source.cursor.delivered(batch);
      this.#inFlight = batch.length;
    }
    assignment.countInFlight(this.#inFlight);
    this.#state = IN_FLIGHT;
    if (this.#member !== member) this.#member = member; // A store costs more than the test.
    const { ackTimeout, observer } = member.policy;
    if (this.#linger !== undefined) this.#clearLinger();
    if (ackTimeout !== undefined) this.#startAckTimer(member, message, ackTimeout);
    if (observer !== undefined) observer.delivered(message, batch);
    return message;
  }

  /** Returns `first`, which has failed, if it may go now. If not, the lane deals with it. */
  #prepareRetry(member: Member, first: Queued): Entry | undefined {
    const { maxAttempts } = member.policy.retry;
    if (this.#queued === NO_ENTRIES) this.#queued = [first];
    if (first.spent! < maxAttempts && this.#backOff()) return undefined;
    if ("load" in first) {
      // If storage has failed, so have the members. One that joins later tries again.
      const wait = first.prepare?.() ?? (this.#load() ? undefined : nextTurn());
      if (wait !== undefined) return this.#idleUntil(wait);
    }
    const entry = this.#queued[0] as Entry;
    if (entry.spent! < maxAttempts || member.consumer.peeks) return entry;
    // It is out of attempts already: by crashes, by another member's limit, or being undecodable.
    // No user code runs between such entries, so the lane itself lets the event loop turn.
    const turn = pace();
    if (turn !== undefined) return this.#idleUntil(turn);
    this.#toDeadLetters(this.#dequeue(1), member, entry.error, entry.spent!);
    this.#afterLetters();
  }

  /** Replaces the stubs in the queue with their entries. Returns `false` if storage fails. */
  #load(): boolean {
    return this.#queued.every((queued, index, all) => {
      const entry = "load" in queued ? queued.load() : queued;
      if (entry !== undefined) all[index] = entry;
      return entry !== undefined;
    });
  }

  #idleUntil(turn: Promise<unknown>): undefined {
    this.#state = IDLE;
    this.#assignment.wakeAfter(turn, this);
  }

  #putBack(entries: readonly Queued[]): void {
    if (entries.length > 0) this.#queued = entries.concat(this.#queued);
  }

  /** Takes out the first `count` entries, or all there are. They must not be stubs. */
  #dequeue(count: number): Entry[] {
    const entries = this.#queued as Entry[];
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
    if (allFresh && entries.length < size && this.#lingers(member, linger, first)) return undefined;
    const differs = (entry: Queued) => entry.spent !== first.spent || "load" in entry;
    const others = allFresh ? -1 : entries.findIndex(differs);
    return this.#dequeue(others < 0 ? size : Math.min(others, size));
  }

  /** Reads on until `size` entries are queued, or one that has failed before. Returns the queue. */
  #fill(first: Entry, size: number): Queued[] {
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
  #lingers(member: Member, linger: number, first: Entry): boolean {
    if (linger === 0 || this.#source.urgent || this.#assignment.consumer.draining) return false;
    if (this.#linger === undefined || this.#member !== member) {
      // Of several members that have come for the batch, the least patient decides.
      const age = Math.max(0, Date.now() - first.timestamp);
      const left = Math.min(linger - age, this.#linger?.left ?? Infinity);
      this.cancelTimer();
      this.#linger = new Countdown(left);
      this.#member = member;
    }
    const { consumer } = this.#assignment;
    if (this.#linger.left === 0 || consumer.context.closed) return false;
    this.#state = LINGERING;
    this.#timer ??= this.#linger.onEnd(() => this.endSleep());
    consumer.addLingering(this);
    return true;
  }

  // The ways in which a delivery ends. `message` must be open.

  ack(message: Message): void {
    this.#settle(message);
    this.#end(message, "acknowledged");
  }

  /** `ack` and then `deliver`, without the ready channel, when that would only hand the lane back. */
  ackAndDeliver(message: Message, member: Member): Message | undefined {
    const { observer } = member.policy;
    this.#settle(message);
    if (observer !== undefined) observer.ended(message, "acknowledged", undefined);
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
    this.#end(message, retries ? "retried" : "dead-lettered", error);
  }

  deadLetter(message: Message, error: unknown): void {
    const entries = this.#close(message);
    this.#toDeadLetters(entries, this.#member!, error, attemptIn(entries));
    this.#end(message, "dead-lettered", error);
  }

  /** Retries after `delay`, without spending the attempt. */
  putOff(message: Message, error: unknown, delay: number): void {
    const entries = this.#close(message);
    this.#retry(entries, error, attemptIn(entries) - 1, delay);
    this.#end(message, "put-off", error);
  }

  /** Its member has left. Unless it was told to stop, that is a failed attempt, without backoff. */
  giveBack(message: Message): void {
    const member = this.#member!;
    const error = new Error(`${show(member.name)} unsubscribed without settling the message`);
    if (member.toldToStop) {
      this.withdraw(message);
    } else {
      const entries = this.#close(message);
      const attempt = attemptIn(entries);
      const retries = attempt < member.policy.retry.maxAttempts || this.#assignment.closed;
      if (retries) this.#retry(entries, error, attempt, 0);
      else this.#toDeadLetters(entries, member, error, attempt);
      this.#end(message, retries ? "retried" : "dead-lettered", error);
    }
    Message.abort(message, new DOMException(error.message, "AbortError"));
  }

  /** Undoes a delivery, without spending the attempt. */
  withdraw(message: Message): void {
    const { store } = this.#assignment.consumer.context;
    const entries = this.#close(message);
    const kept = (entry: Entry) => this.#source.cursor.failed(store.renew(entry)) ?? [];
    // After a seek the engine must not hear of it, or it would store an attempt that is forgotten.
    const moved = this.#assignment.current !== this.#assignment;
    this.#putBack(moved ? entries : entries.flatMap(kept));
    this.#end(message, "returned");
  }

  /** An entry has been taken out of the batch, which stays in flight. */
  deadLetterOne(batch: Message, entry: Entry, error: unknown): void {
    this.#member!.policy.observer?.failedInPart(batch, error);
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
    if (assignment.closed) return this.#putBack(entries);
    const { store, monitor } = assignment.consumer.context;
    const { name } = this.#member!;
    const backoff = delay > 0 ? new Countdown(delay) : undefined;
    this.#putBack(entries.flatMap((entry) => {
      const retry = store.renew({ ...entry, spent, error, backoff, skipped: 0 });
      // The event gets a payload of its own, which the next attempt cannot change.
      if (monitor.listening) monitor.retried(name, store.renew(retry), attemptOf(entry), delay);
      return this.#source.cursor.failed(retry) ?? [];
    }));
    assignment.countRetried(entries.length);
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
        // The rest of its batch may take long, and a publisher may be waiting for its place. An
        // offset of 0 claims nothing about the other entries.
        if (this.size > 0) this.#source.cursor.commit(0);
        if (this.#state === DEAD_LETTERING) this.#afterLetters();
      });
    }
  }

  // From in flight to whatever comes next.

  #end(message: Message, outcome: Outcome, error?: unknown): void {
    const member = this.#member!; // Advancing may hand the lane to another.
    const { observer } = member.policy;
    if (observer !== undefined) observer.ended(message, outcome, error);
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
      this.#source.cursor.commit(0); // The rest of a batch may be settled, and its room wanted.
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
    } else if (this.#queued === NO_ENTRIES || !this.#backOff()) {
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
    if (!this.#source.handBack(this.#queued, this.backoff?.left ?? 0)) return;
    this.#queued = NO_ENTRIES;
    this.#clearLinger();
  }

  // Timers.

  /** Waits until the backoff is over. Returns `false` if there is nothing to wait for. */
  #backOff(): boolean {
    const { consumer } = this.#assignment;
    if (!this.backoff?.left || consumer.context.closed) return false;
    this.#state = BACKING_OFF;
    this.cancelTimer();
    this.#timer = consumer.backoffs.add(this);
    return true;
  }

  /** The lane becomes ready, and whoever receives it finds what is left of its wait. */
  endSleep(): void {
    this.cancelTimer();
    if (this.#state === BACKING_OFF || this.#state === LINGERING) this.#enqueue();
  }

  #clearLinger(): void {
    this.cancelTimer();
    this.#linger = undefined;
  }

  cancelTimer(): void {
    this.#timer?.cancel();
    this.#timer = undefined;
    this.#assignment.consumer.removeLingering(this);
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
