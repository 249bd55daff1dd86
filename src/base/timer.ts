import { isFake, restartSlice } from "./pace.ts";
import type { Cancel } from "./queue.ts";

/** `setTimeout` fires at once when given more than this. */
const MAX_DELAY = 2 ** 31 - 1;

export interface Timers {
  setTimeout(callback: () => void, delay: number): unknown;
  clearTimeout(id: never): void;
}

/** The timers as they were at load, for waits that a fake clock must not control. */
export const REAL_TIMERS: Timers = { setTimeout, clearTimeout };

/** Returns timers that do not keep the process alive. A browser's never do, and have no `unref`. */
export function inBackground({ setTimeout, clearTimeout }: Timers): Timers {
  return {
    clearTimeout,
    setTimeout(callback, delay): unknown {
      const id = setTimeout(callback, delay) as { unref?(): void };
      id.unref?.();
      return id;
    },
  };
}

export const BACKGROUND_TIMERS: Timers = inBackground(REAL_TIMERS);

/** Calls `callback` after `delay` ms, which may be any length. `Infinity` holds no timer. */
export function startTimer(
  delay: number,
  callback: () => void,
  { setTimeout: set, clearTimeout: clear }: Timers = globalThis,
): Cancel {
  let id: unknown;
  const arm = (left: number) => {
    id = set(() => {
      id = undefined;
      if (left > MAX_DELAY) return arm(left - MAX_DELAY);
      restartSlice();
      callback();
    }, Math.min(left, MAX_DELAY));
  };
  if (delay !== Infinity) arm(Math.ceil(delay));
  return {
    cancel(): void {
      try {
        if (id !== undefined) clear(id as never);
      } catch {
        // A fake clock that has been restored throws, and has no timers left.
      }
      id = undefined;
    },
  };
}

/**
 * The time that `setTimeout` goes by. Setting the system's clock does not move it. Fake timers
 * move `Date`, and often leave `performance` alone.
 */
function timerClock(): number {
  return isFake(setTimeout, "setTimeout") ? Date.now() : performance.timeOrigin + performance.now();
}

/** A duration that runs from its creation, whether or not a timer is waiting for its end. */
export class Countdown {
  readonly #start = timerClock();
  #duration: number;

  constructor(duration: number) {
    this.#duration = duration;
  }

  /** When it ends, for comparing it with others. */
  get end(): number {
    return this.#start + this.#duration;
  }

  /** Milliseconds, from the whole duration down to 0. */
  get left(): number {
    const elapsed = Math.max(0, timerClock() - this.#start);
    return Math.max(0, this.#duration - elapsed);
  }

  onEnd(callback: () => void): Cancel {
    return startTimer(this.left, () => {
      this.#duration = 0; // A timer can run a little ahead of the clock.
      callback();
    });
  }
}
