// A server and other processes run on real time, so an engine's timeouts and polls have to as well.
// The global timers and `performance` may be fake even at load, as with Jest's `enableGlobally`, so
// these come from the runtime's own modules. Sinon fakes those too, and so has to be installed after
// load.

import { performance } from "node:perf_hooks";
import { clearTimeout, setTimeout } from "node:timers";
import type { Cancel } from "../../base/queue.ts";
import { startTimer, type Timers } from "../../base/timer.ts";
import { CASE, PENDING, type Selectable } from "../../channel/case.ts";

const TIMERS: Timers = { setTimeout, clearTimeout };

/** Milliseconds on a clock that never goes back. Bound at load, since Sinon replaces the method. */
export const realNow: () => number = performance.now.bind(performance);

export function startRealTimer(delay: number, callback: () => void): Cancel {
  return startTimer(delay, callback, TIMERS);
}

/** Starts a timer that does not keep the process alive. */
export function startBackgroundTimer(delay: number, callback: () => void): Cancel {
  const timer = setTimeout(callback, delay).unref();
  return { cancel: () => clearTimeout(timer) };
}

/** A case for `select` that wins once the select has waited for `ms` of real time. */
export function realTimeout(ms: number): Selectable<undefined> {
  return {
    [CASE]: {
      ready: () => false,
      poll: () => PENDING,
      wait: (waiter) => startRealTimer(ms, () => waiter.resolve(undefined)),
    },
  };
}
