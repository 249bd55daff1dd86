import { checkOptions, type Rules } from "../base/check.ts";
import { limit, TEXT } from "../base/rules.ts";
import { type DeadLetter, deadLetterOf } from "../delivery/events.ts";
import type { LetterRef } from "../storage/entry.ts";
import { brokerClosed } from "../storage/errors.ts";
import type { Parts } from "./parts.ts";
import type { DeadLetters } from "./types.ts";

const FILTER: Rules = { id: TEXT, topic: TEXT, subscription: TEXT, limit: limit(0) };

/** Makes `broker.deadLetters`. */
export function createDeadLetters({ context, store, consumers }: Parts): DeadLetters {
  const queue = context.deadLetters;

  /** Checks a call, and after those before it has `take` go through the letters that match. */
  async function run(
    action: string,
    options: Parameters<DeadLetters["list"]>[0],
    take: (letters: LetterRef[]) => Promise<number>,
  ): Promise<number> {
    checkOptions(options, FILTER, action);
    if (context.closed && store.durable) throw brokerClosed(action);
    const { limit = Infinity, ...filter } = options ?? {};
    return await queue.exclusively(() => queue.forEachPage(filter, limit, take));
  }

  return {
    async list(filter): Promise<DeadLetter[]> {
      const letters: DeadLetter[] = [];
      await run("list dead letters", filter, async (page) => {
        const before = letters.length;
        for (const ref of page) {
          const letter = await store.letters.get(ref);
          if (letter !== undefined) letters.push(deadLetterOf(letter));
        }
        return letters.length - before;
      });
      return letters;
    },
    redrive: (filter) =>
      run("redrive dead letters", filter, async (letters) => {
        const shared = store.server ?? store.peers;
        const count = shared
          ? await shared.redrive(letters)
          : letters.filter((letter) => consumers.redrive(letter)).length;
        await queue.lastRead;
        return count;
      }),
    remove: (filter) => run("remove dead letters", filter, (letters) => queue.remove(letters)),
  };
}
