import { cannot } from "../base/check.ts";
import { RESOLVED } from "../base/pace.ts";
import type { Cancel } from "../base/queue.ts";
import { itemsOf } from "../base/small_set.ts";
import { type Case, DONE, PENDING, type Waiter } from "../channel/case.ts";
import type { Loop } from "./loop.ts";
import { Member } from "./member.ts";
import { batchOf, Message } from "./message.ts";

// V8 looks an imported class up on every use, and a constant of this module only once.
const { laneOf } = Message;

/**
 * A member that is asked for its messages: by a loop, by `receive`, or as a case of `select`. Each
 * calls `check`, `enter` and `poll`, and then waits if that had nothing. A loop that has a
 * message makes one call instead, `readOn`.
 */
export class PullMember extends Member implements Case<unknown>, Cancel {
  #loop: Loop<unknown> | undefined;
  /** What was handed out last, until the next is asked for. */
  #last: Message | undefined;
  #waiter: Waiter<unknown> | undefined;
  /** Whether the waiter is a `select`, which has to be served the moment that a lane comes. */
  #selecting = false;

  /** Throws if something other than `loop` is reading. */
  check(loop?: Loop<unknown>): void {
    if (this.#waiter === undefined && (this.#loop === undefined || this.#loop === loop)) return;
    throw new TypeError(
      `${cannot("read", this.name)}: it already has a loop or a pending read, and a ` +
        'subscription has one reader. To share its messages, subscribe again with a "group"',
    );
  }

  /** Asking for the next message acknowledges the one before. */
  enter(loop?: Loop<unknown>): void {
    this.#loop = loop;
    this.#moveOn();
  }

  #moveOn(): void {
    const last = this.#last;
    if (last === undefined) return;
    this.#last = undefined;
    const lane = laneOf(last);
    if (lane !== undefined && !this.policy.manual) return lane.ack(last);
    this.awaitVerdict(last);
    this.review();
  }

  /** Whether `loop` is the reader, and has been given a message. */
  mayReadOn(loop: Loop<unknown>): boolean {
    return this.#last !== undefined && this.#loop === loop;
  }

  /** Moves on to the next message, if there is one. It keeps its lane unless others are waiting. */
  readOn(): Message | undefined {
    const last = this.#last!;
    const lane = laneOf(last);
    if (lane !== undefined && this.consumer.uncontended && this.mayTake() && !this.policy.manual) {
      const message = this.#last = lane.ackAndDeliver(last, this);
      if (message !== undefined) return message;
    } else {
      this.#moveOn();
    }
    return this.#last = this.take(undefined);
  }

  ready(): boolean {
    return !this.active || (!this.consumer.ready.empty && this.mayTake());
  }

  /** Returns a message, a batch, `PENDING` or `DONE`. Throws if the member has failed. */
  poll(): unknown {
    const batching = this.#loop?.batching;
    const message = this.take(batching);
    if (message !== undefined) {
      this.#last = message;
      return batching === undefined ? message : batchOf(message);
    }
    if (this.active) return PENDING;
    if (this.failure) throw this.failure.error;
    return DONE;
  }

  /** Waits as a case of `select`. */
  wait(waiter: Waiter<unknown>): Cancel {
    this.#waiter ??= waiter; // One select may list a subscription twice.
    this.#selecting = true;
    this.waitForLane();
    return this;
  }

  /** Waits for a loop or `receive`. With `start`, it first polls again once that has resolved. */
  waitToRead(waiter: Waiter<unknown>, start: Promise<unknown> | undefined): Cancel {
    this.#waiter = waiter;
    this.#selecting = false;
    if (start === undefined) this.waitForLane();
    else start.then(() => this.#serve());
    return this;
  }

  cancel(): void {
    this.#waiter = undefined;
    this.stopWaiting();
  }

  wake(): void {
    if (this.#selecting) this.#serve();
    // A microtask later the publisher is a step ahead, so the next read need not wait at all.
    else if (this.#waiter !== undefined) RESOLVED.then(() => this.#serve());
  }

  #serve(): void {
    const waiter = this.#waiter;
    if (waiter === undefined) return;
    let value: unknown;
    try {
      value = this.poll();
    } catch (error) {
      this.cancel();
      return waiter.reject(error);
    }
    if (this.#waiter !== waiter) {
      // Taking made room, and a publish that this let in has won the same select.
      if (this.#last) laneOf(this.#last)?.withdraw(this.#last);
    } else if (typeof value !== "symbol") {
      // It is neither `DONE` nor `PENDING`, which would be slower to compare with.
      this.cancel();
      waiter.resolve(value);
    } else if (value === DONE) {
      this.cancel();
      waiter.end!();
    } else {
      this.waitForLane();
    }
  }

  override messageClosed(message: Message): void {
    // Only a loop is known to be at work until it asks again. Otherwise, let the payload go.
    if (this.#loop === undefined && this.#last === message) this.#last = undefined;
    super.messageClosed(message);
  }

  isReadBy(loop: Loop<unknown>): boolean {
    return this.#loop === loop;
  }

  /** `loop` is over, or will never start. That unsubscribes, unless another one is reading. */
  leave(loop: Loop<unknown>): void {
    if (this.#loop !== undefined && this.#loop !== loop) return;
    const last = this.#last;
    // A close without a drain has told it to stop, though it has yet to end it.
    if (this.consumer.context.halted && this.attended) this.stop();
    this.#loop = this.#last = undefined;
    if (last) this.awaitVerdict(last);
    this.end();
    this.review();
    this.#serve();
  }

  override abandon(): Message[] {
    const messages = super.abandon();
    this.#last = undefined;
    this.review();
    return messages;
  }

  get attended(): boolean {
    return this.#loop !== undefined;
  }

  get busy(): boolean {
    return this.#loop !== undefined && this.#last !== undefined;
  }

  protected get current(): Message[] {
    return itemsOf(this.#last);
  }

  protected get busyWith(): string {
    return "its loop has not come round";
  }
}
