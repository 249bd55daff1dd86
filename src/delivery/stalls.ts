import { nextTurn } from "../base/pace.ts";
import { type Cancel, Queue } from "../base/queue.ts";
import { BACKGROUND_TIMERS, REAL_TIMERS, startTimer } from "../base/timer.ts";
import type { Blocker, Wait } from "../storage/engine.ts";
import type { Monitor } from "./monitor.ts";

/** How long a subscription that a stall has named is left out of the next. */
const QUIET_MS = 60_000;
/** How often per `stallTimeout` a wait is looked at. */
const LOOKS = 4;

interface Watch {
  readonly wait: Wait;
  timer?: Cancel;
}

/** Watches a broker's waits, and raises a stall for one that makes no progress. */
export class Stalls {
  readonly #monitor: Monitor;
  readonly #timeout: number;
  /** Most waits end within the turn, and so never get a timer. */
  readonly #untimed = new Queue<Watch>();
  #timing: Promise<void> | undefined;
  /** When each subscription was last named, oldest first. */
  readonly #named = new Map<string, number>();

  constructor(monitor: Monitor, timeout: number) {
    this.#monitor = monitor;
    this.#timeout = timeout;
  }

  /** Raises one stall if `wait` makes no progress for `stallTimeout` on the real clock. */
  watch(wait: Wait): Cancel {
    const watch: Watch = { wait };
    const place = this.#untimed.push(watch);
    this.#timing ??= nextTurn().then(() => {
      this.#timing = undefined;
      while (this.#untimed.size > 0) this.#look(this.#untimed.shift()!, Infinity, 0);
    });
    return {
      cancel(): void {
        place.cancel();
        watch.timer?.cancel();
      },
    };
  }

  /** `lowest` is the least backlog so far, and `idleLooks` how many looks have not lowered it. */
  #look(watch: Watch, lowest: number, idleLooks: number): void {
    const backlog = watch.wait.backlog();
    if (backlog < lowest) {
      lowest = backlog;
      idleLooks = 0;
    }
    const stalled = idleLooks >= LOOKS;
    if (stalled && this.#raise(watch.wait)) return;
    // A stall that is only waiting for its turn to be told is no reason to keep the process alive.
    const timers = stalled ? BACKGROUND_TIMERS : REAL_TIMERS;
    const again = () => this.#look(watch, lowest, idleLooks + 1);
    watch.timer = startTimer(this.#timeout / LOOKS, again, timers);
  }

  /** Returns `false` if there is no one to name yet. */
  #raise(wait: Wait): boolean {
    const now = performance.now();
    for (const [name, at] of this.#named) {
      if (now - at < QUIET_MS) break;
      this.#named.delete(name);
    }
    const blockers: Blocker[] = [];
    for (const blocker of wait.blockers()) {
      if (this.#named.has(blocker.name)) continue;
      this.#named.set(blocker.name, now);
      blockers.push(blocker);
    }
    if (blockers.length === 0) return false;
    this.#monitor.stalled(`${wait.who} stuck for ${this.#timeout} ms`, blockers);
    return true;
  }
}
