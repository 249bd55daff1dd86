import { checkOptions, type Rules } from "../base/check.ts";
import { limit, TEXT } from "../base/rules.ts";
import { deadLetterOf } from "../delivery/office.ts";
import { brokerClosed } from "../storage/errors.ts";
import type { Parts } from "./parts.ts";
import type { DeadLetters } from "./types.ts";

const FILTER: Rules = { id: TEXT, topic: TEXT, subscription: TEXT };
const LIST_FILTER: Rules = { ...FILTER, limit: limit(0) };

/** Makes `broker.deadLetters`. */
export function createDeadLetters({ context, store, host }: Parts): DeadLetters {
  const { office } = context;

  async function inTurn<Filter, T>(
    action: string,
    filter: Filter,
    rules: Rules,
    call: (filter: Filter) => Promise<T>,
  ): Promise<T> {
    checkOptions(filter, rules, action);
    if (context.closed && store.durable) throw brokerClosed(action);
    const copy = { ...filter };
    return await office.inTurn(() => call(copy));
  }

  return {
    list: (filter = {}) =>
      inTurn("list dead letters", filter, LIST_FILTER, async (filter) => {
        return (await office.list(filter, filter.limit)).map(deadLetterOf);
      }),
    redrive: (filter = {}) =>
      inTurn("redrive dead letters", filter, FILTER, async (filter) => {
        let count = 0;
        for (const letter of await office.list(filter)) {
          if (host.redrive(letter)) count++;
          else if (store.letters.forward && await store.letters.forward(letter)) count++;
        }
        return count;
      }),
    remove: (filter = {}) =>
      inTurn("remove dead letters", filter, FILTER, async (filter) => {
        return office.remove(await office.list(filter));
      }),
  };
}
