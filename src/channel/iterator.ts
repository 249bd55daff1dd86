import type { AsyncItems } from "../base/iteration.ts";
import { paced, paceHandOver } from "../base/pace.ts";
import { Queue } from "../base/queue.ts";
import { DONE, PENDING } from "./case.ts";
import type { Chan } from "./chan.ts";

/**
 * Written by hand because a generator is half as fast, and would queue `return`
 * behind a pending `next`.
 */
export class ChanIterator<T> implements AsyncItems<T> {
  readonly #chan: Chan<T>;
  /** How to end each pending `next`. */
  readonly #pending = new Queue<() => void>();
  #done = false;

  constructor(chan: Chan<T>) {
    this.#chan = chan;
  }

  next(): Promise<IteratorResult<T, undefined>> {
    try {
      const value = this.#done ? DONE : this.#chan.poll();
      if (value === DONE) return this.return();
      const step = value === PENDING ? this.#wait() : Promise.resolve({ value, done: false });
      return paced(step as Promise<IteratorResult<T, undefined>>, paceHandOver());
    } catch (reason) {
      this.#done = true;
      return Promise.reject(reason);
    }
  }

  #wait(): Promise<IteratorResult<T, undefined>> {
    return new Promise((resolve, reject) => {
      const end = () => {
        place.cancel();
        wait.cancel();
        resolve({ value: undefined, done: true });
      };
      const place = this.#pending.push(end);
      const wait = this.#chan.wait({
        resolve(value): void {
          place.cancel();
          resolve({ value, done: false });
        },
        reject: (reason) => {
          place.cancel();
          this.#done = true;
          reject(reason);
        },
        end,
      });
    });
  }

  return(): Promise<IteratorResult<T, undefined>> {
    this.#done = true;
    while (this.#pending.size > 0) this.#pending.shift()!();
    return Promise.resolve({ value: undefined, done: true });
  }

  [Symbol.asyncIterator](): this {
    return this;
  }
}
