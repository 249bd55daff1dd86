// The cases that are not channels: timeouts, signals and promises. Once one of
// these is ready it stays ready, and winning takes nothing from it.

import { onAbort } from "../base/abort.ts";
import { check, DELAY } from "../base/check.ts";
import { Queue } from "../base/queue.ts";
import { Countdown } from "../base/timer.ts";
import { CASE, type Case, PENDING, type Selectable } from "./case.ts";

/**
 * A case for `select` that is ready from `ms` milliseconds after this call. It
 * holds a timer only while a select waits on it, and can be reused as a deadline.
 *
 * @example
 * ```ts
 * import { after, Channel, select } from "@sluice/broker/channel";
 *
 * const picked = await select({ reply: new Channel<string>(), late: after(10) });
 * console.log(picked.key); // "late"
 * ```
 */
export function after(ms: number): Selectable<undefined> {
  check(ms, DELAY, "the delay", "create a timeout");
  const countdown = new Countdown(ms);
  const ready = () => countdown.left === 0;
  return {
    [CASE]: {
      ready,
      poll: () => ready() ? undefined : PENDING,
      wait: (waiter) => countdown.onEnd(() => waiter.resolve(undefined)),
    },
  };
}

export function signalCase(signal: AbortSignal): Case<unknown> {
  return {
    ready: () => signal.aborted,
    poll: () => signal.aborted ? signal.reason : PENDING,
    wait: (waiter) => onAbort(signal, () => waiter.resolve(signal.reason)),
  };
}

export interface PromiseCase extends Case<unknown> {
  /** Whether no select has seen it before. A new case learns its state a microtask late. */
  fresh: boolean;
}

// A reaction cannot be removed from a promise, so each gets one, shared by all selects.
const promiseCases = new WeakMap<PromiseLike<unknown>, PromiseCase>();

export function promiseCase(promise: PromiseLike<unknown>): PromiseCase {
  let known = promiseCases.get(promise);
  if (known) return known;
  const waiters = new Queue<Parameters<PromiseCase["wait"]>[0]>();
  let state: "resolve" | "reject" | undefined;
  let result: unknown = PENDING;
  const settle = (how: "resolve" | "reject") => (value: unknown) => {
    state = how;
    result = value;
    while (waiters.size > 0) waiters.shift()![how](value);
  };
  Promise.resolve(promise).then(settle("resolve"), settle("reject"));
  known = {
    fresh: true,
    ready: () => state !== undefined,
    poll(): unknown {
      if (state === "reject") throw result;
      return result;
    },
    wait: (waiter) => waiters.push(waiter),
  };
  promiseCases.set(promise, known);
  return known;
}
