import type { Cancel, Queue } from "../base/queue.ts";
import { show } from "../base/show.ts";
import { startTimer } from "../base/timer.ts";
import { dataOf, type Entry } from "../storage/entry.ts";
import type { Claimant, Lane } from "./lane.ts";
import { backoff } from "./policy.ts";

/** A member, as its attempts see it. */
export interface Holder extends Claimant {
  readonly active: boolean;
  readonly hand: Queue<Attempt>;
  review(): void;
  writeOff(attempt: Attempt): void;
}

/**
 * One hand-over of a message or batch: the first `size` entries of a lane, in a member's hand.
 * It holds the lane until it concludes, which it does once, by whichever comes first.
 */
export class Attempt {
  readonly lane: Lane;
  number: number;
  size: number;
  /** That of its first message. Any earlier one that it was given for is acknowledged. */
  offset: number;
  /** Set while a handler that was given this attempt counts as running. */
  running: Cancel | undefined;
  acknowledged = false;
  readonly #member: Holder;
  /** Its place in the member's hand, until it concludes. */
  #place: Cancel | undefined;
  #timer: Cancel | undefined;
  #controller: AbortController | undefined;

  constructor(member: Holder, lane: Lane, size: number) {
    this.lane = lane;
    this.size = size;
    this.number = (lane.entries[0]!.spent ?? 0) + 1;
    this.offset = lane.entries[0]!.offset;
    this.#member = member;
    this.#place = member.hand.push(this);
    lane.tap.inFlight += size;
    const { ledger } = lane;
    if (ledger?.begin) { for (let i = 0; i < size; i++) ledger.begin(lane.entries[i]!); }
    if (member.policy.ackTimeout !== Infinity) this.#startTimer(member.policy.ackTimeout);
  }

  get signal(): AbortSignal {
    return (this.#controller ??= new AbortController()).signal;
  }

  abort(reason: unknown): void {
    (this.#controller ??= new AbortController()).abort(reason);
  }

  #startTimer(timeout: number): void {
    if (this.lane.tap.group.context.closed) return;
    this.#timer = startTimer(timeout, () => {
      const error = new DOMException(`Not acknowledged within ${timeout} ms`, "TimeoutError");
      this.nack(error);
      this.#member.writeOff(this);
      this.abort(error);
    });
  }

  stopTimer(): void {
    this.#timer?.cancel();
  }

  /** Gives `false` if it had already concluded. */
  #conclude(): boolean {
    if (this.#place === undefined) return false;
    this.lane.tap.group.interrupt();
    this.#place.cancel();
    this.#place = undefined;
    this.#timer?.cancel();
    this.lane.tap.inFlight -= this.size;
    return true;
  }

  #release(): true {
    this.lane.release();
    if (!this.#member.active) this.#member.review();
    return true;
  }

  ack(): boolean {
    if (!this.#conclude()) return false;
    this.acknowledged = true;
    this.lane.acknowledge(this.size);
    return this.#release();
  }

  /** Whether it is open, and has no timer or signal that belongs to this very message. */
  get plain(): boolean {
    return this.#place !== undefined && !this.#timer && !this.#controller;
  }

  /** A streak has made it the first attempt at a later message. */
  renew(): void {
    this.number = 1;
    this.offset = this.lane.entries[0]!.offset;
  }

  nack(error: unknown, delay?: number): boolean {
    if (!this.#conclude()) return false;
    const { retry } = this.#member.policy;
    if (this.number >= retry.maxAttempts || !this.#isRetriable(error)) this.#bury(error);
    else this.#retry(error, delay ?? backoff(retry, this.number));
    return this.#release();
  }

  deadLetter(error: unknown): boolean {
    if (!this.#conclude()) return false;
    this.#bury(error);
    return this.#release();
  }

  /** Takes one entry out of a batch. */
  deadLetterOne(entry: Entry, error: unknown): boolean {
    if (this.#place === undefined) return false;
    const index = this.lane.entries.indexOf(entry);
    if (index < 0) return false;
    this.size--;
    this.lane.tap.inFlight--;
    this.lane.bury(index, 1, this.#member.name, error, this.number);
    return true;
  }

  /** The member has left. To a group that is a failed attempt, without backoff. */
  giveBack(): void {
    if (!this.#conclude()) return;
    const error = new Error(`${show(this.#member.name)} unsubscribed without settling the message`);
    const spent = this.number >= this.#member.policy.retry.maxAttempts;
    if (spent && !this.lane.tap.closed) this.#bury(error);
    else this.#retry(error, 0);
    this.#release();
    this.abort(new DOMException(error.message, "AbortError"));
  }

  /** Undoes the hand-over, without spending the attempt. */
  withdraw(): void {
    if (!this.#conclude()) return;
    for (let i = 0; i < this.size; i++) this.lane.ledger?.update(this.lane.entries[i]!);
    this.#release();
  }

  #isRetriable(error: unknown): boolean {
    try {
      return this.#member.policy.retry.isRetriable(error);
    } catch (cause) {
      const failure = new Error(`isRetriable threw ${show(cause)}`, { cause });
      this.lane.tap.group.context.monitor.report(failure, this.#member.name);
      return true;
    }
  }

  #bury(error: unknown): void {
    this.lane.bury(0, this.size, this.#member.name, error, this.number);
  }

  #retry(error: unknown, delay: number): void {
    const { lane, number, size } = this;
    if (lane.tap.closed || size === 0) return;
    lane.repeat(size, number, error, delay);
    lane.tap.retried += size;
    const subscription = this.#member.name;
    const { monitor } = lane.tap.group.context;
    if (!monitor.verbose) return;
    for (const entry of lane.entries.slice(0, size)) {
      const description = `${show(subscription)} retries offset ${entry.offset} of ` +
        `${show(entry.topic)} in ${Math.round(delay)} ms, after attempt ${number}: ${show(error)}`;
      const message = dataOf(entry);
      monitor.emit({ type: "retry", subscription, message, error, delay, description });
    }
  }
}
