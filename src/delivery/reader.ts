import { cannot } from "../base/check.ts";
import { SETTLED } from "../base/pace.ts";
import type { Cancel } from "../base/queue.ts";
import { type Case, DONE, PENDING, type Waiter } from "../channel/case.ts";
import type { Attempt } from "./attempt.ts";
import type { Batching } from "./lane.ts";
import { Member } from "./member.ts";
import { batchOf, Message } from "./message.ts";
import { Streak } from "./streak.ts";

/** Whatever reads a subscription from start to end. */
export interface Owner {
  readonly batching: Batching | undefined;
}

/** A member that is asked for its messages: by a loop, by `receive`, or as a case of `select`. */
export class Reader extends Member implements Case<unknown>, Cancel {
  #loop: Owner | undefined;
  /** The attempt that was handed out last, until the next is asked for. */
  #last: Attempt | undefined;
  #waiter: Waiter<unknown> | undefined;
  /** Whether the waiter is served the moment a lane comes, as a channel would serve it. */
  #eager = false;

  get attended(): boolean {
    return this.#loop !== undefined;
  }

  get busy(): boolean {
    return this.#loop !== undefined && this.#last !== undefined;
  }

  diagnose(): string | undefined {
    if (this.busy) {
      return "its loop has not come round: it may be awaiting a publish to this topic, or close";
    }
  }

  isReadBy(loop: Owner): boolean {
    return this.#loop === loop;
  }

  /** Throws if something other than `loop` is reading. */
  check(loop?: Owner): void {
    if (this.#waiter === undefined && (this.#loop === undefined || this.#loop === loop)) return;
    throw new TypeError(
      `${cannot("read", this.name)}: it already has a loop or a pending read, and a ` +
        'subscription has one reader. To share its messages, subscribe again with a "group"',
    );
  }

  /** Asking for the next message acknowledges the one before. */
  enter(loop?: Owner): void {
    const last = this.#last;
    this.#loop = loop;
    if (last === undefined) return;
    this.#last = undefined;
    if (!this.policy.manual && last.ack()) return;
    if (!this.active) this.giveBack();
    this.group.changed();
  }

  /** A short way to do `enter` and `poll` from here on, if there is one. */
  streak(loop: Owner): Streak | undefined {
    const last = this.#last;
    if (last === undefined || this.#loop !== loop || loop.batching) return undefined;
    return this.active && !this.policy.manual ? Streak.from(last) : undefined;
  }

  /** `loop` is over, or will never start. That unsubscribes, unless another one is reading. */
  leave(loop: Owner): void {
    if (this.#loop !== undefined && this.#loop !== loop) return;
    this.#loop = this.#last = undefined;
    this.end();
    this.giveBack();
    this.review();
    this.#serve();
  }

  ready(): boolean {
    return !this.active || this.group.ready.ready();
  }

  poll(): unknown {
    const batching = this.#loop?.batching;
    const attempt = this.take(batching);
    if (attempt !== undefined) {
      this.#last = attempt;
      return batching === undefined ? new Message(attempt) : batchOf(attempt);
    }
    if (this.failure !== undefined) throw this.failure.error;
    return this.active ? PENDING : DONE;
  }

  wait(waiter: Waiter<unknown>): Cancel {
    this.#waiter ??= waiter; // One select may list a subscription twice.
    this.#eager = true;
    this.park();
    return this;
  }

  /** Serves `waiter` once `start` has resolved or, without it, once a lane has come. */
  defer(waiter: Waiter<unknown>, start: Promise<unknown> | undefined): Cancel {
    this.#waiter = waiter;
    this.#eager = false;
    if (start === undefined) this.park();
    else start.then(() => this.#serve());
    return this;
  }

  cancel(): void {
    this.#waiter = undefined;
    this.unpark();
  }

  protected wake(): void {
    if (this.#eager) this.#serve();
    // A microtask later the publisher is a step ahead, so the next read need not wait at all.
    else if (this.#waiter !== undefined) SETTLED.then(() => this.#serve());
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
      this.#last?.withdraw();
      this.#last = undefined;
    } else if (value === PENDING) this.park();
    else {
      this.cancel();
      if (value === DONE) waiter.end!();
      else waiter.resolve(value);
    }
  }

  protected keeps(attempt: Attempt): boolean {
    return this.#loop !== undefined && attempt === this.#last;
  }

  override abandon(): Attempt[] {
    const last = this.busy ? [this.#last!] : [];
    this.#last = undefined;
    return [...new Set([...last, ...super.abandon()])];
  }
}
