// SQLite's write lock, taken without ever waiting on the stack. It is not fair by itself: a waiter can
// only try again, and a busy broker frees it for mere microseconds. So one that has had it for a while
// stands back until the others have had a try. And if it then loses the lock, it rests, since tries and
// changes of hands cost time. A broker that writes now and then does not rest.

import type { Cancel } from "../../../base/queue.ts";
import { show } from "../../../base/show.ts";
import type { Host } from "../../../storage/engine.ts";
import { realNow, startRealTimer } from "../../clock/clock.ts";
import type { Database } from "../database.ts";

/** How soon a waiter tries again, and how soon once it has waited for long. */
const RETRY_MS = 1;
const SLOW_RETRY_MS = 20;
const LONG_MS = 1000;
/** For how long a broker commits without a pause, and the longest that it rests. */
const RUN_MS = 30;
/** A rest is this many times as long as the run of commits before it. */
const REST_RATIO = 4;
/** A broker that wants the lock again this soon is in a run, even if it has paused. */
const INTERRUPTED_MS = 3;
/** How long past the deadline of `close` a write may wait. */
const GRACE_MS = 1000;

export class WriteLock {
  readonly #db: Database;
  readonly #host: Host;
  #waitingSince: number | undefined;
  #stall: Cancel | undefined;
  #runStart = 0;
  #freedAt = 0;
  /** How long the run was that `free` last ended, and the rest that goes with the present wait. */
  #run = 0;
  #rest = 0;
  #giveUpAt = Infinity;

  constructor(db: Database, host: Host) {
    this.#db = db;
    this.#host = host;
  }

  /** Whether the last try failed. */
  get waiting(): boolean {
    return this.#waitingSince !== undefined;
  }

  get waitingLong(): boolean {
    return realNow() - (this.#waitingSince ?? Infinity) > LONG_MS;
  }

  /** Begins a transaction, or returns `false`. `topic` is what a stall names. */
  take(unsynced: boolean, topic: () => string | undefined): boolean {
    const db = this.#db;
    const now = realNow();
    if (db.tryLock(unsynced)) {
      if (now - this.#freedAt > RETRY_MS) this.#runStart = now;
      this.stopWaiting();
      return true;
    }
    const cause = `it keeps ${show(db.path)} locked: it may be a broker that is frozen, or a ` +
      "program with an open transaction";
    if (now > this.#giveUpAt) {
      this.stopWaiting();
      throw db.failure("write to", new Error(`closing cannot wait for another writer (${cause})`));
    }
    if (!this.waiting) {
      const interrupted = now - this.#freedAt < INTERRUPTED_MS;
      this.#rest = interrupted ? Math.min(this.#run * REST_RATIO, RUN_MS) : 0;
      this.#waitingSince = now;
    }
    this.#stall ??= this.#host.watch({
      who: "A write is",
      backlog: () => 0,
      blockers: () => [
        { name: "another writer", topic: { name: topic() ?? db.path }, diagnose: () => cause },
      ],
    });
    return false;
  }

  free(): void {
    this.#db.rollback();
    this.#freedAt = realNow();
    this.#run = this.#freedAt - this.#runStart;
  }

  stopWaiting(): void {
    this.#stall?.cancel();
    this.#stall = this.#waitingSince = undefined;
  }

  giveUpSoon(): void {
    this.#giveUpAt = Math.min(this.#giveUpAt, realNow() + GRACE_MS);
  }

  /** Resolves when it is time for the next try. */
  nextChance(alone: boolean): Promise<unknown> {
    const delay = this.#delay(alone);
    if (delay === 0) return this.#host.nextTurn();
    return new Promise<void>((resolve) => {
      startRealTimer(delay, () => {
        this.#runStart = realNow();
        resolve();
      });
    });
  }

  #delay(alone: boolean): number {
    const now = realNow();
    const busy = this.#db.inTransaction || now - this.#freedAt < RETRY_MS;
    const run = busy ? now - this.#runStart : 0;
    if (this.#waitingSince === undefined) return !alone && run > RUN_MS ? RETRY_MS : 0;
    if (this.waitingLong) return SLOW_RETRY_MS;
    const waited = now - this.#waitingSince;
    // The first retry is prompt, in case the other had just one commit to make.
    return waited < RETRY_MS ? RETRY_MS : Math.max(this.#rest - waited, RETRY_MS);
  }
}
