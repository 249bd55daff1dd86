// Nothing tells a process of another's commit, so it has to look. It looks the less often the longer
// nothing has happened, which keeps an idle broker cheap and a busy one quick.

import type { Cancel } from "../../../base/queue.ts";
import { realNow, startBackgroundTimer, startRealTimer } from "../../clock/clock.ts";

const MIN_MS = 1;
const MAX_MS = 40;
/** A look adds about one part in this many to the time that it has been quiet. */
const PATIENCE = 50;
/** How often it checks that the others are alive. A broker that waits for nothing looks only then. */
const CHECK_MS = 300;

export class Poller {
  readonly #look: () => void;
  readonly #check: () => void;
  readonly #reminders = new Set<Cancel>();
  #timer: Cancel | undefined;
  /** When that timer ends. */
  #nextLook = Infinity;
  #nextCheck = realNow() + CHECK_MS;
  #activeAt = realNow();
  #attentive = false;
  #stopped = false;

  /** Neither may throw. */
  constructor(look: () => void, check: () => void) {
    this.#look = look;
    this.#check = check;
    this.#setTimer();
  }

  /** Whether the broker waits for what others do. Only then does this keep the process alive. */
  setAttentive(attentive: boolean): void {
    if (attentive === this.#attentive) return;
    this.#attentive = attentive;
    this.#activeAt = realNow();
    this.#setTimer();
  }

  /** There was a commit that concerns this broker, so more may follow. */
  active(): void {
    const now = this.#activeAt = realNow();
    if (this.#attentive && this.#nextLook > now + 2 * MIN_MS) this.#setTimer();
  }

  #setTimer(): void {
    this.#timer?.cancel();
    if (this.#stopped) return;
    const now = realNow();
    const delay = this.#attentive
      ? Math.min(Math.max((now - this.#activeAt) / PATIENCE, MIN_MS), MAX_MS)
      : Math.max(this.#nextCheck - now, MIN_MS);
    this.#nextLook = now + delay;
    this.#timer = (this.#attentive ? startRealTimer : startBackgroundTimer)(
      delay,
      () => this.#run(),
    );
  }

  #run(): void {
    this.#look();
    if (realNow() >= this.#nextCheck) {
      this.#nextCheck = realNow() + CHECK_MS;
      this.#check();
    }
    this.#setTimer();
  }

  /** Calls `callback` after `ms`, unless it has stopped by then. */
  after(ms: number, callback: () => void): void {
    if (this.#stopped) return;
    const timer = startBackgroundTimer(ms, () => {
      this.#reminders.delete(timer);
      callback();
    });
    this.#reminders.add(timer);
  }

  stop(): void {
    for (const timer of this.#reminders) timer.cancel();
    this.#stopped = true;
    this.#timer?.cancel();
  }
}
