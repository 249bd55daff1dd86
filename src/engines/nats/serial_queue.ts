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
  readonly #steps = new Queue<Step>();
  readonly #publishes = new Set<PendingPublish>();
  #busy = false;

  /** Whether a step is under way. */
  get busy(): boolean {
    return this.#busy;
  }

  add(step: Step): Cancel {
    const place = this.#steps.push(step);
    if (!this.#busy) this.#run();
    return place;
  }

  /** Queues a publish behind a call. It is `queued` until `step` dequeues it or it is rejected. */
  addPublish(publish: PendingPublish, step: Step): void {
    const { signal } = publish.options;
    const abortWatch = signal && onAbort(signal, () => publish.reject(signal.reason));
    const place = this.add(step);
    this.#publishes.add(publish);
    publish.enqueued(() => {
      this.#publishes.delete(publish);
      place.cancel();
      abortWatch?.cancel();
    });
  }

  rejectPending(error: () => Error): void {
    for (const publish of this.#publishes) publish.reject(error());
  }

  async #run(): Promise<void> {
    this.#busy = true;
    while (this.#steps.size > 0) {
      const step = this.#steps.shift()!;
      const pending = step();
      if (pending) await pending;
    }
    this.#busy = false;
  }
}
