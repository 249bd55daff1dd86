// Waits that end when the run is interrupted, so that it gets to end its processes.

import { setTimeout } from "node:timers/promises";

export const interruption = new AbortController();

/** Returns the first truthy result of `condition`, or `undefined` once `ms` have passed. */
export async function poll(ms, condition, interval = 200) {
  const deadline = Date.now() + ms;
  while (Date.now() < deadline) {
    interruption.signal.throwIfAborted();
    const result = await condition();
    if (result) return result;
    await setTimeout(interval);
  }
}

/** Like `poll`, but throws if `what` does not happen. */
export async function waitFor(what, condition, interval?) {
  const result = await poll(30_000, condition, interval);
  if (!result) throw new Error(`Waited 30 s in vain for ${what}`);
  return result;
}

/** A time that ends after `ms`, and cuts its pauses short when it does. */
export function startPeriod(ms) {
  const signal = AbortSignal.any([interruption.signal, AbortSignal.timeout(ms)]);
  return {
    get over() {
      return signal.aborted;
    },
    pause: (ms) => setTimeout(ms, undefined, { signal }).catch(() => {}),
  };
}
