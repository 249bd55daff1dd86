import type { Rule } from "../base/check.ts";
import { pace } from "../base/pace.ts";
import { select } from "../channel/select.ts";
import type { Entry } from "../storage/entry.ts";
import type { AppendOptions, PendingPublish } from "../storage/publish_queue.ts";

/**
 * Publishes that have room are not awaited one by one, but at most two windows of them are open. A
 * window ends at whichever of these it reaches first.
 */
const WINDOW = 1000;
const WINDOW_BYTES = 4 * 2 ** 20;

export type Payloads = Iterable<unknown> | AsyncIterable<unknown>;

export const PAYLOADS: Rule = {
  allowed: "an iterable or async iterable other than a string",
  is: (value) =>
    typeof value === "object" && value !== null &&
    (Symbol.iterator in value || Symbol.asyncIterator in value),
};

/** About how many bytes a durable engine holds for an entry. All of a call share their headers. */
function storedBytesOf({ encoded, key }: Entry): number {
  return (encoded?.length ?? 0) + (key?.length ?? 0);
}

/** Resolves when both have ended. A rejection is heard of through `onRejected`. */
function both(one: Promise<unknown> | undefined, other: Promise<unknown>): Promise<unknown> {
  return Promise.allSettled([one, other]).then(() => {});
}

/**
 * Appends all of `payloads`, and returns the count. It stops at the first failure. A publish that
 * is rejected later aborts `stop`, which withdraws those behind it, so only a prefix is published.
 *
 * After a publish has had to wait for room, `awaitRoom` may put off the next. Otherwise a full
 * topic would stay full, and every message would wait.
 */
export async function appendAll(
  payloads: Payloads,
  stop: AbortController,
  append: (payload: unknown, options: AppendOptions) => PendingPublish | undefined,
  awaitRoom: (partition: number) => Promise<unknown> | undefined,
): Promise<number> {
  const { signal } = stop;
  const options: AppendOptions = {
    signal,
    inSeries: true,
    onRejected: (error) => stop.abort(error),
  };
  const isAsync = Symbol.asyncIterator in payloads;
  const iterator = isAsync ? payloads[Symbol.asyncIterator]() : payloads[Symbol.iterator]();
  let last: Promise<unknown> | undefined;
  // Reading `signal.aborted` for each payload would cost a third as much as publishing it.
  let stopped = signal.aborted;
  signal.addEventListener("abort", () => stopped = true);

  const run = async () => {
    let count = 0;
    let bytes = 0;
    /** A publish with an idempotency key may end before earlier ones, or after later ones. */
    let keyed = false;
    let checkpoint: Promise<unknown> | undefined;
    while (!stopped) {
      const next = (isAsync ? await iterator.next() : iterator.next()) as IteratorResult<unknown>;
      if (next.done || stopped) break;
      const pending = append(next.value, options);
      count++;
      if (pending !== undefined) {
        keyed ||= pending.entry.idempotencyKey !== undefined;
        last = keyed ? both(last, pending.promise) : pending.promise;
        bytes += storedBytesOf(pending.entry);
        if (pending.queued) {
          // The user's `key` function may have aborted, too early for the queue to hear of it.
          if (stopped) pending.reject(signal.reason);
          const { partition } = await pending.promise;
          await awaitRoom(partition);
        } else if (count % WINDOW === 0 || bytes >= WINDOW_BYTES) {
          bytes = 0;
          await checkpoint;
          checkpoint = last;
        }
      }
      const turn = pace();
      if (turn !== undefined) await turn;
    }
    await last;
    return count;
  };

  const closeSource = async () => await iterator.return?.();
  try {
    // An abort does not wait for the source, which may never answer.
    return (await select({ count: run() }, { priority: true, signal })).value;
  } catch (error) {
    closeSource().catch(() => {});
    await last?.catch(() => {});
    throw error;
  }
}
