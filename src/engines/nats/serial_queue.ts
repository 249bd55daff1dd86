import { onAbort } from "../../base/abort.ts";
import { type Cancel, Queue } from "../../base/queue.ts";
import type { PendingPublish } from "../../storage/publish_queue.ts";

/** Must not throw or reject. */
type Step = () => Promise<unknown> | void;

/**
 * Keeps the calls on a topic in the order they were made, though some need round trips. While
 * one of those is under way, everything after it queues.
 */
export class SerialQueue {
  busy = false;
  readonly #steps = new Queue<Step>();
  readonly #publishes = new Set<PendingPublish>();

  add(step: Step): Cancel {
    const place = this.#steps.push(step);
    if (!this.busy) this.#run();
    return place;
  }

  /** Queues a publish behind a call. It is `waiting` until `step` or an abort cancels that. */
  hold(publish: PendingPublish, step: Step): void {
    const { signal } = publish.options;
    const watch = signal && onAbort(signal, () => publish.reject(signal.reason));
    const place = this.add(step);
    this.#publishes.add(publish);
    publish.enqueued(() => {
      this.#publishes.delete(publish);
      place.cancel();
      watch?.cancel();
    });
  }

  rejectPending(error: () => Error): void {
    for (const publish of this.#publishes) publish.reject(error());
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
