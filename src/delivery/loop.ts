import { pace } from "../base/pace.ts";
import { DONE, PENDING, type Waiter } from "../channel/case.ts";
import type { Batching } from "./lane.ts";
import type { Owner, Reader } from "./reader.ts";
import type { Streak } from "./streak.ts";

type Step<T> = IteratorResult<T, undefined>;

/**
 * The iterator of a subscription or of its batches. Written by hand because a generator is
 * half as fast, and would queue `return` behind a pending `next`.
 */
export class Loop<T> implements AsyncIterableIterator<T, undefined>, Owner {
  readonly batching: Batching | undefined;
  readonly #reader: Reader;
  #streak: Streak | undefined;
  #done = false;

  constructor(reader: Reader, batching?: Batching) {
    this.#reader = reader;
    this.batching = batching;
  }

  next(): Promise<Step<T>> {
    const turn = pace();
    const value = turn === undefined ? this.#streak?.next() as T : undefined;
    return value === undefined ? this.#ask(turn) : Promise.resolve({ value, done: false });
  }

  #ask(turn: Promise<unknown> | undefined): Promise<Step<T>> {
    if (this.#done) return this.return();
    const reader = this.#reader;
    this.#streak = turn === undefined ? reader.streak(this) : undefined;
    if (this.#streak) return Promise.resolve({ value: this.#streak.next() as T, done: false });
    try {
      reader.check(this);
    } catch (error) {
      // A refused loop must not end the subscription under the one that is reading it.
      this.#done = !reader.isReadBy(this);
      return Promise.reject(error);
    }
    reader.enter(this);
    try {
      const value = turn === undefined ? reader.poll() : PENDING;
      if (value === DONE) return this.return();
      if (value !== PENDING) return Promise.resolve({ value: value as T, done: false });
    } catch (error) {
      this.return();
      return Promise.reject(error);
    }
    return new Promise((resolve, reject) => reader.defer(new Read(this, resolve, reject), turn));
  }

  return(): Promise<Step<T>> {
    if (!this.#done) {
      this.#done = true;
      this.#reader.leave(this);
    }
    return Promise.resolve({ value: undefined, done: true });
  }

  [Symbol.asyncIterator](): this {
    return this;
  }
}

/** A `next` that has to wait. */
class Read<T> implements Waiter<unknown> {
  readonly #loop: Loop<T>;
  readonly #resolve: (step: Step<T>) => void;
  readonly #reject: (error: unknown) => void;

  constructor(loop: Loop<T>, resolve: (step: Step<T>) => void, reject: (error: unknown) => void) {
    this.#loop = loop;
    this.#resolve = resolve;
    this.#reject = reject;
  }

  resolve(value: unknown): void {
    this.#resolve({ value: value as T, done: false });
  }

  reject(error: unknown): void {
    this.#loop.return();
    this.#reject(error);
  }

  end(): void {
    this.#loop.return();
    this.#resolve({ value: undefined, done: true });
  }
}
