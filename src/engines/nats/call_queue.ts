import { onAbort } from "../../base/abort.ts";
import { type Cancel, Queue } from "../../base/queue.ts";
import type { PendingPublish } from "../../storage/publish_queue.ts";
import { Unanswered } from "./errors.ts";

/** Must not throw or reject. */
type Step = () => Promise<unknown> | void;

/** Calls that run side by side. */
interface Together {
  readonly turn: Promise<void>;
  readonly running: Promise<unknown>[];
}

/**
 * Keeps the calls and publishes on a topic in the order they were made, though calls need round
 * trips. While one is under way, everything after it queues.
 */
export class CallQueue {
  readonly #steps = new Queue<Step>();
  readonly #publishes = new Set<PendingPublish>();
  /** Set while they are the last step, and have yet to begin. */
  #together: Together | undefined;
  /** The last outage that was given up on. */
  #outage: Unanswered | undefined;
  #busy = false;

  /** Whether a step is under way. */
  get busy(): boolean {
    return this.#busy;
  }

  /** Runs `work` in its turn, once what `ready` then returns has resolved. */
  call<T>(ready: () => Promise<void>, work: () => Promise<T>): Promise<T> {
    const outage = this.#outage;
    const run = async () => {
      await ready();
      if (this.#outage !== outage) throw this.#outage;
      return await this.#watch(work());
    };
    return new Promise((resolve, reject) => this.#add(() => run().then(resolve, reject)));
  }

  /** Like `call`, but calls that follow one another share one turn, and so their round trips. */
  callTogether<T>(ready: () => Promise<void>, work: () => Promise<T>): Promise<T> {
    if (this.#together === undefined) {
      const { promise: turn, resolve, reject } = Promise.withResolvers<void>();
      const together: Together = { turn, running: [] };
      const seal = () => {
        if (this.#together === together) this.#together = undefined;
      };
      this.call(() => ready().then(seal), () => {
        resolve();
        return Promise.allSettled(together.running);
      }).catch(reject);
      this.#together = together;
    }
    const done = this.#together.turn.then(() => this.#watch(work()));
    this.#together.running.push(done);
    return done;
  }

  /** Queues a publish behind a call. It is `queued` until `step` dequeues it or it is rejected. */
  addPublish(publish: PendingPublish, step: Step): void {
    const { signal } = publish.options;
    const abortWatch = signal && onAbort(signal, () => publish.reject(signal.reason));
    const place = this.#add(step);
    this.#publishes.add(publish);
    publish.enqueued(() => {
      this.#publishes.delete(publish);
      place.cancel();
      abortWatch?.cancel();
    });
  }

  /** Rejects the queued publishes, except for the oldest `spared`. */
  rejectPending(error: () => Error, spared = 0): void {
    for (const publish of [...this.#publishes].slice(spared)) publish.reject(error());
  }

  /** If `error` is an outage, all that is queued fails with it, rather than each wait anew. */
  giveUp(error: unknown): void {
    if (!(error instanceof Unanswered)) return;
    this.#outage = error;
    this.#together = undefined;
    this.rejectPending(() => error);
  }

  #watch<T>(work: Promise<T>): Promise<T> {
    work.catch((error) => this.giveUp(error));
    return work;
  }

  #add(step: Step): Cancel {
    const place = this.#steps.push(step);
    this.#together = undefined;
    if (!this.#busy) this.#run();
    return place;
  }

  async #run(): Promise<void> {
    this.#busy = true;
    while (this.#steps.size > 0) {
      const pending = this.#steps.shift()!();
      if (pending) await pending;
    }
    this.#busy = false;
  }
}
