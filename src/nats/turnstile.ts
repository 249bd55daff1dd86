import { Queue } from "../base/queue.ts";

/**
 * Keeps the calls on a topic in the order they were made, though some need round trips. While
 * one of those is under way, everything after it queues.
 */
export class Turnstile {
  readonly #steps = new Queue<() => Promise<unknown> | void>();
  busy = false;

  /** `step` must not throw or reject. */
  add(step: () => Promise<unknown> | void): { cancel(): void } {
    const place = this.#steps.push(step);
    if (!this.busy) this.#run();
    return place;
  }

  async #run(): Promise<void> {
    this.busy = true;
    for (let step; (step = this.#steps.shift());) {
      const pending = step();
      if (pending) await pending;
    }
    this.busy = false;
  }
}
