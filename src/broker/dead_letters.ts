import { checkOptions, type Rules } from "../base/check.ts";
import { limit, TEXT } from "../base/rules.ts";
import { deadLetterOf } from "../delivery/events.ts";
import { brokerClosed } from "../storage/errors.ts";
import type { Parts } from "./parts.ts";
import type { DeadLetters } from "./types.ts";

const FILTER: Rules = { id: TEXT, topic: TEXT, subscription: TEXT };
const LIST_FILTER: Rules = { ...FILTER, limit: limit(0) };

/** Makes `broker.deadLetters`. */
export function createDeadLetters({ context, store, consumers }: Parts): DeadLetters {
  const queue = context.deadLetters;

  /** Checks a call, and runs it after those before it, on a copy of its filter. */
  async function run<Filter, T>(
    action: string,
    filter: Filter,
    rules: Rules,
    call: (filter: Filter) => Promise<T>,
  ): Promise<T> {
    checkOptions(filter, rules, action);
    if (context.closed && store.durable) throw brokerClosed(action);
    const copy = { ...filter };
    return await queue.exclusively(() => call(copy));
  }

  return {
    list: (filter = {}) =>
      run("list dead letters", filter, LIST_FILTER, async (filter) => {
        const found = await queue.find(filter, filter.limit);
        const letters = [];
        for (const ref of found) {
          const letter = await store.letters.get(ref);
          if (letter !== undefined) letters.push(deadLetterOf(letter));
        }
        return letters;
      }),
    redrive: (filter = {}) =>
      run("redrive dead letters", filter, FILTER, async (filter) => {
        const letters = await queue.find(filter);
        const count = store.shared
          ? await store.shared.redrive(letters)
          : letters.filter((letter) => consumers.redrive(letter)).length;
        await queue.lastRead;
        return count;
      }),
    remove: (filter = {}) =>
      run("remove dead letters", filter, FILTER, async (filter) => {
        return queue.remove(await queue.find(filter));
      }),
  };
}
