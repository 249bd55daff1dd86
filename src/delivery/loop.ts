import { HAND_OVER, pace } from "../base/pace.ts";
import { DONE, PENDING, type Waiter } from "../channel/case.ts";
import type { Batching } from "./lane.ts";
import type { PullMember } from "./pull_member.ts";

type Step<T> = IteratorResult<T, undefined>;

/**
 * The iterator of a subscription or of its batches. Written by hand because a generator is half as
 * fast, and would queue `return` behind a pending `next`.
 */
export class Loop<T> implements AsyncIterableIterator<T, undefined> {
  readonly batching: Batching | undefined;
  /** Until the loop is over. */
  #member: PullMember | undefined;

  constructor(member: PullMember, batching?: Batching) {
    this.#member = member;
    this.batching = batching;
  }

  next(): Promise<Step<T>> {
    const turn = pace(HAND_OVER);
    if (turn === undefined && this.batching === undefined) {
      const value = this.#member?.keepLane(this) as T | undefined;
      if (value !== undefined) return Promise.resolve({ value, done: false });
    }
    return this.#ask(turn);
  }

  /** With a `turn` to wait for, it acknowledges now and takes a message only after that. */
  #ask(turn: Promise<unknown> | undefined): Promise<Step<T>> {
    const member = this.#member;
    if (member === undefined) return this.return();
    try {
      member.check(this);
    } catch (error) {
      // A refused loop must not end the subscription under the one that is reading it.
      if (!member.isReadBy(this)) this.#member = undefined;
      return Promise.reject(error);
    }
    member.enter(this);
    try {
      const value = turn === undefined ? member.poll() : PENDING;
      // Comparing an unknown value with a symbol is slow, and asking for its type is not.
      if (typeof value !== "symbol") return Promise.resolve({ value: value as T, done: false });
      return value === DONE ? this.return() : this.#wait(member, turn);
    } catch (error) {
      this.return();
      return Promise.reject(error);
    }
  }

  #wait(member: PullMember, turn: Promise<unknown> | undefined): Promise<Step<T>> {
    return new Promise((resolve) => member.waitToRead(new PendingStep(this, resolve), turn));
  }

  return(): Promise<Step<T>> {
    const member = this.#member;
    this.#member = undefined;
    member?.leave(this);
    return Promise.resolve({ value: undefined, done: true });
  }

  [Symbol.asyncIterator](): this {
    return this;
  }
}

/** A `next` that has to wait. */
class PendingStep<T> implements Waiter<unknown> {
  readonly #loop: Loop<T>;
  readonly #resolve: (step: Step<T> | Promise<never>) => void;

  constructor(loop: Loop<T>, resolve: (step: Step<T> | Promise<never>) => void) {
    this.#loop = loop;
    this.#resolve = resolve;
  }

  resolve(value: unknown): void {
    this.#resolve({ value: value as T, done: false });
  }

  reject(error: unknown): void {
    this.#loop.return();
    this.#resolve(Promise.reject(error));
  }

  end(): void {
    this.#loop.return();
    this.#resolve({ value: undefined, done: true });
  }
}
