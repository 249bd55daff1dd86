import { onAbort, throwIfAborted } from "../base/abort.ts";
import { sharedSymbol } from "../base/copies.ts";
import type { Cancel } from "../base/queue.ts";

/** What `poll` returns when the case would have to wait. */
export const PENDING: unique symbol = sharedSymbol("pending") as never;
/** What `poll` returns when the source is closed and drained. */
export const DONE: unique symbol = sharedSymbol("done") as never;
/** The key under which a channel, subscription or timeout keeps its {@linkcode Case}. */
export const CASE: unique symbol = sharedSymbol("case") as never;

/** Someone waiting on a case. One method is called, once, and none runs user code. */
export interface Waiter<T> {
  resolve(value: T): void;
  reject(error: unknown): void;
  /** The source is closed and drained. A waiter without `end` is rejected instead. */
  end?(): void;
}

/** An operation that can be tried now or waited for: all that `select` knows of anything. */
export interface Case<T> {
  /** Throws if the case cannot take part. Changes nothing. */
  check?(): void;
  /** Runs as a select begins, whether or not this case will win. */
  enter?(): void;
  /** `false` only if `poll` would return `PENDING`. Changes nothing. */
  ready(): boolean;
  /** Takes effect if it can do so now. Throws if the effect is a failure. */
  poll(): T | typeof PENDING | typeof DONE;
  /** Follows a fruitless `poll`. Never calls `waiter` before it returns. */
  wait(waiter: Waiter<T>): Cancel;
}

/** Anything of ours that `select` accepts as a case, and that yields a `T` when it wins. */
export interface Selectable<T> {
  /** @internal */
  readonly [CASE]: Case<T>;
}

/** Waits on a single source. An abort withdraws the wait and leaves nothing registered. */
export function waitOn<T>(
  source: Pick<Case<T>, "wait">,
  signal: AbortSignal | undefined,
): Promise<T> {
  if (signal === undefined) {
    return new Promise((resolve, reject) => source.wait({ resolve, reject }));
  }
  return new Promise((resolve, reject) => {
    throwIfAborted(signal);
    const wait = source.wait({
      resolve(value): void {
        watch.cancel();
        resolve(value);
      },
      reject(error): void {
        watch.cancel();
        reject(error);
      },
    });
    const watch = onAbort(signal, () => {
      wait.cancel();
      reject(signal.reason);
    });
  });
}
