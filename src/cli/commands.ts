// The commands that take a broker, and the work of those that change something.

import { show } from "../base/show.ts";
import type { Broker } from "../broker/broker.ts";
import type { SubscriptionStats } from "../delivery/types.ts";
import type { Call, Command } from "./arguments.ts";
import type { Output } from "./output.ts";
import { letters, noLetters, pending, stats } from "./reports.ts";
import { tail } from "./tail.ts";
import { counted, when } from "./words.ts";

type Run = (broker: Broker, call: Call) => Output;

export const COMMANDS: Record<Exclude<Command, "backup">, Run> = {
  stats,
  pending,
  letters,
  tail,

  async *redrive(broker, call): Output {
    const { deadLetters } = broker;
    const start = Date.now();
    const paused = await pausedWithLetters(broker, call);
    const count = await deadLetters.redrive({ ...call.filter, limit: call.limit });
    const [left] = count === call.limit ? [] : await deadLetters.list({ ...call.filter, limit: 1 });
    const lines = [`Redrove ${counted(count, "dead letter")}.`];
    // One that has failed since the start may be a redriven one, and so is no sign of a missing member.
    if (paused.length > 0) {
      lines.push(
        ...paused.map((name) => `${show(name)} is paused, and handles none until it is resumed.`),
      );
    } else if (left && (count === 0 || left.failedAt < start)) {
      const name = show(left.subscription);
      lines.push(`Those of ${name} stay until a running member of that name has settled them.`);
    } else if (count === 0) {
      lines.push(`${noLetters(call)}.`);
    }
    yield lines;
  },

  async *remove({ deadLetters }, call): Output {
    const count = await deadLetters.remove({ ...call.filter, limit: call.limit });
    yield [
      `Removed ${counted(count, "dead letter")}.`,
      ...count ? [] : [`${noLetters(call)}.`],
    ];
  },

  async *pause(broker, { operands: [group] }): Output {
    await broker.pause(group!);
    yield [`Paused ${show(group)}. What its members have in hand may finish.`];
  },

  async *resume(broker, { operands: [group] }): Output {
    await broker.resume(group!);
    yield [`Resumed ${show(group)}.`];
  },

  async *seek(broker, { operands: [group], from, filter: { topic } }): Output {
    const own = (await readersOf(broker, topic)).filter(({ name }) => name === group);
    const oldest = Math.min(...own.map(({ oldestAt }) => oldestAt ?? Infinity));
    await broker.seek(group!, from, { topic });
    const place = from instanceof Date ? from.toISOString() : from;
    const on = topic === undefined ? "" : ` on ${show(topic)}`;
    yield [`Moved ${show(group)} to ${place}${on}. If it is paused, resume it.`];
    if (!(from instanceof Date && oldest < from.getTime())) return;
    yield [
      `That dropped messages that it had not settled, the oldest from ${when(oldest)}.`,
      `If the topic retains them, a seek to ${new Date(oldest).toISOString()} brings them back.`,
    ];
  },
};

async function readersOf(broker: Broker, topic: string | undefined): Promise<SubscriptionStats[]> {
  const { topics } = await broker.stats();
  return topics.flatMap(({ name, subscriptions }) => (topic ?? name) === name ? subscriptions : []);
}

/** The paused groups that the filter names, or whose letters it matches. */
async function pausedWithLetters(broker: Broker, { filter }: Call): Promise<string[]> {
  const readers = await readersOf(broker, filter.topic);
  const found = [];
  for (const subscription of new Set(readers.flatMap(({ name, paused }) => paused ? name : []))) {
    if ((filter.subscription ?? subscription) !== subscription) continue;
    const [letter] = await broker.deadLetters.list({ ...filter, subscription, limit: 1 });
    if (letter || filter.subscription) found.push(subscription);
  }
  return found;
}
