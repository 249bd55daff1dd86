import type { Cancel } from "../../base/queue.ts";
import type { Host } from "../../storage/engine.ts";
import { realNow, startRealTimer } from "../clock/clock.ts";
import type { NatsCursor } from "./cursor.ts";
import { type Denied, RETRY_FOR_MS } from "./errors.ts";
import type { Link } from "./link.ts";

export const TICK_MS = 100;

/** Runs the work that no caller waits for: the ticks of all cursors, and background requests. */
export class Scheduler {
  readonly #link: Link;
  readonly #host: Host;
  readonly #cursors = new Set<NatsCursor>();
  readonly #running = new Set<Promise<unknown>>();
  /** The latest work under each key. */
  readonly #latest = new Map<string, Promise<unknown>>();
  #timer: Cancel | undefined;
  #reportedAt = -Infinity;
  #closed = false;

  constructor(link: Link, host: Host) {
    this.#link = link;
    this.#host = host;
    link.onDenied((error) => this.#denied(error));
  }

  /** Nothing answers an ack or a pull, so this is how a cursor learns that it cannot go on. */
  #denied(error: Denied): void {
    if (error.operation === "subscribe") return this.#host.report(error);
    const tokens = error.subject.split(".");
    for (const cursor of this.#cursors) {
      if (tokens.includes(cursor.consumer)) cursor.disconnect(error);
    }
  }

  startTicking(cursor: NatsCursor): void {
    if (this.#closed) return;
    this.#cursors.add(cursor);
    this.#timer ??= startRealTimer(TICK_MS, () => this.#tick());
  }

  stopTicking(cursor: NatsCursor): void {
    this.#cursors.delete(cursor);
  }

  #tick(): void {
    const { closedError } = this.#link;
    const now = realNow();
    for (const cursor of this.#cursors) {
      if (closedError) cursor.disconnect(closedError);
      else cursor.tick(now);
    }
    if (closedError) this.#cursors.clear();
    this.#timer = this.#cursors.size > 0 ? startRealTimer(TICK_MS, () => this.#tick()) : undefined;
  }

  /** Raises an `error` event unless it just has, since an outage hits every partition. */
  report(error: unknown): void {
    if (this.#link.closedError || realNow() - this.#reportedAt < RETRY_FOR_MS) return;
    this.#reportedAt = realNow();
    this.#host.report(error);
  }

  /** Tracks `work`, so that closing waits for it, and reports its failure. Never rejects. */
  run(work: Promise<unknown>): Promise<unknown> {
    const done = work.catch((error) => this.report(error))
      .finally(() => this.#running.delete(done));
    this.#running.add(done);
    return done;
  }

  /** Calls `work` at once, with a promise for the end of all earlier work under `key`, if any. */
  inOrder<T>(key: string, work: (earlier: Promise<unknown> | undefined) => Promise<T>): Promise<T> {
    const earlier = this.#latest.get(key);
    const result = work(earlier);
    const done = this.run(Promise.allSettled([earlier, result])).then(() => {
      if (this.#latest.get(key) === done) this.#latest.delete(key);
    });
    this.#latest.set(key, done);
    return result;
  }

  /** Resolves once the work so far under `key` has ended, if there is any. */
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
