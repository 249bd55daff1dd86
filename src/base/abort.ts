import { type Cancel, Queue } from "./queue.ts";

// An EventTarget scans its listeners on every add and remove, so all the waits on
// one signal share a single listener, which is there only while they are.
const watchers = new WeakMap<AbortSignal, Queue<() => void>>();

function notify(this: AbortSignal): void {
  const queue = watchers.get(this)!;
  while (queue.size > 0) queue.shift()!();
}

/** `signal.throwIfAborted()`, which the jsdom of Jest 29 lacks. */
export function throwIfAborted(signal: AbortSignal | undefined): void {
  if (signal?.aborted) throw signal.reason;
}

/** Calls `callback` when `signal` aborts. It must not have aborted yet. */
export function onAbort(signal: AbortSignal, callback: () => void): Cancel {
  const queue = watchers.get(signal) ?? new Queue();
  if (queue.size === 0) {
    watchers.set(signal, queue);
    signal.addEventListener("abort", notify, { once: true });
  }
  const place = queue.push(callback);
  return {
    cancel(): void {
      place.cancel();
      if (queue.size === 0) signal.removeEventListener("abort", notify);
    },
  };
}
