import type { AsyncItems } from "../base/iteration.ts";
import { paceHandOver } from "../base/pace.ts";
import { DONE, PENDING, type Waiter } from "../channel/case.ts";
import type { Batching } from "./lane.ts";
import type { PullMember } from "./pull_member.ts";

type Step<T> = IteratorResult<T, undefined>;

/**
 * The iterator of a subscription or of its batches. Written by hand because a generator is half as
 * fast, and would queue `return` behind a pending `next`.
 */
export class Loop<T> implements AsyncItems<T>, Waiter<T> {
  readonly batching: Batching | undefined;
  /** Until the loop is over. */
  #member: PullMember | undefined;
  /** Set while a `next` waits. */
  #resolveNext: ((step: Step<unknown> | Promise<never>) => void) | undefined;

  constructor(member: PullMember, batching?: Batching) {
    this.#member = member;
    this.batching = batching;
  }

  next(): Promise<Step<T>> {
    const turn = paceHandOver();
    const member = this.#member;
    if (turn === undefined && this.batching === undefined && member?.mayReadOn(this)) {
      const value = member.readOn() as T | undefined;
      if (value !== undefined) return Promise.resolve({ value, done: false });
      if (member.active) return this.#wait(member, undefined);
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
    member.waitToRead(this, turn); // It never answers before it returns.
    return new Promise<Step<unknown>>((resolve) => this.#resolveNext = resolve) as Promise<Step<T>>;
  }

  // How the member ends that wait. The loop is its own waiter, to spare an idle one an object.

  resolve(value: T): void {
    this.#answer({ value, done: false });
  }

  reject(error: unknown): void {
    this.return();
    this.#answer(Promise.reject(error));
  }

  end(): void {
    this.return();
    this.#answer({ value: undefined, done: true });
  }

  #answer(step: Step<unknown> | Promise<never>): void {
    this.#resolveNext!(step);
    this.#resolveNext = undefined; // Or the promise would keep its message alive.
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
