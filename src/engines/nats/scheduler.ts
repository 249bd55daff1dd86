import type { Cancel } from "../../base/queue.ts";
import type { Host } from "../../storage/engine.ts";
import { type Api, RETRY_FOR_MS } from "./api.ts";
import { realNow, startRealTimer } from "./clock.ts";

const TICK_MS = 100;

export interface Ticking {
  tick(now: number): void;
  /** The connection is closed for good. There are no more ticks. */
  disconnect(error: Error): void;
}

/** The work that no caller waits for: one timer for all that is periodic, and loose requests. */
export class Scheduler {
  readonly #api: Api;
  readonly #host: Host;
  readonly #ticking = new Set<Ticking>();
  readonly #running = new Set<Promise<unknown>>();
  /** The latest work under each key. */
  readonly #latest = new Map<string, Promise<unknown>>();
  #timer: Cancel | undefined;
  #reportedAt = -Infinity;
  #closed = false;

  constructor(api: Api, host: Host) {
    this.#api = api;
    this.#host = host;
  }

  start(ticking: Ticking): void {
    if (this.#closed) return;
    this.#ticking.add(ticking);
    this.#timer ??= startRealTimer(TICK_MS, () => this.#tick());
  }

  stop(ticking: Ticking): void {
    this.#ticking.delete(ticking);
  }

  #tick(): void {
    const { closedError } = this.#api;
    const now = realNow();
    for (const ticking of this.#ticking) {
      closedError ? ticking.disconnect(closedError) : ticking.tick(now);
    }
    if (closedError) this.#ticking.clear();
    this.#timer = this.#ticking.size === 0
      ? undefined
      : startRealTimer(TICK_MS, () => this.#tick());
  }

  /** Closing waits for `work`. A failure is reported, but not once for every partition. */
  run(work: Promise<unknown>): Promise<unknown> {
    const done = work.catch((error) => {
      if (this.#api.closedError || realNow() - this.#reportedAt < RETRY_FOR_MS) return;
      this.#reportedAt = realNow();
      this.#host.report(error);
    }).finally(() => this.#running.delete(done));
    this.#running.add(done);
    return done;
  }

  /** Gives `work` what it has to wait for to follow all earlier work under `key`. */
  inOrder<T>(key: string, work: (earlier: Promise<unknown> | undefined) => Promise<T>): Promise<T> {
    const earlier = this.#latest.get(key);
    const result = work(earlier);
    const done = this.run(Promise.allSettled([earlier, result])).then(() => {
      if (this.#latest.get(key) === done) this.#latest.delete(key);
    });
    this.#latest.set(key, done);
    return result;
  }

  latest(key: string): Promise<unknown> | undefined {
    return this.#latest.get(key);
  }

  async idle(): Promise<void> {
    while (this.#running.size > 0) await Promise.all(this.#running);
  }

  close(): void {
    this.#closed = true;
    this.#timer?.cancel();
  }
}
