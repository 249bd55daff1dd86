import { unlessAborted } from "../base/abort.ts";
import type { Rule } from "../base/check.ts";
import { pace } from "../base/pace.ts";
import type { Admission, Ticket } from "../storage/line.ts";

/** Publishes that have room are not awaited one by one, but at most twice this many are open. */
const WINDOW = 1000;

type Source = Iterable<unknown> | AsyncIterable<unknown>;

export const ITERABLE: Rule = {
  allowed: "an iterable or async iterable other than a string",
  is: (value) =>
    typeof value === "object" && value !== null &&
    (Symbol.iterator in value || Symbol.asyncIterator in value),
};

/**
 * Appends all of `source`, and gives the count. The first failure aborts `stop`, which
 * withdraws whatever waits behind it, so that what gets published is always a prefix.
 */
export async function pump(
  source: Source,
  stop: AbortController,
  append: (payload: unknown, admission: Admission) => Ticket | undefined,
): Promise<number> {
  const { signal } = stop;
  const admission: Admission = { signal, failed: (error) => stop.abort(error) };
  const isAsync = Symbol.asyncIterator in source;
  const iterator = isAsync ? source[Symbol.asyncIterator]() : source[Symbol.iterator]();
  let last: Promise<unknown> | undefined;

  const run = async () => {
    let count = 0;
    let checkpoint: Promise<unknown> | undefined;
    while (!signal.aborted) {
      const next = (isAsync ? await iterator.next() : iterator.next()) as IteratorResult<unknown>;
      if (next.done || signal.aborted) break;
      const ticket = append(next.value, admission);
      count++;
      if (ticket !== undefined) {
        last = ticket.promise;
        if (ticket.waiting) await last;
        else if (count % WINDOW === 0) {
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

  try {
    // Raced, because the source may never answer.
    return await unlessAborted(run(), signal);
  } catch (error) {
    (async () => await iterator.return?.())().catch(() => {});
    await last?.catch(() => {});
    throw error;
  }
}
