// The commands that take a broker, and the work of those that change something.

import { show } from "../base/show.ts";
import type { Broker } from "../broker/broker.ts";
import type { Call, Command } from "./arguments.ts";
import type { Output } from "./output.ts";
import { letters, noLetters, pending, stats } from "./reports.ts";
import { counted } from "./table.ts";
import { tail } from "./tail.ts";

type Run = (broker: Broker, call: Call) => Output;

export const COMMANDS: Record<Exclude<Command, "backup">, Run> = {
  stats,
  pending,
  letters,
  tail,

  async *redrive({ deadLetters }, call): Output {
    const start = Date.now();
    const count = await deadLetters.redrive({ ...call.filter, limit: call.limit });
    const [left] = count === call.limit ? [] : await deadLetters.list({ ...call.filter, limit: 1 });
    const lines = [`Redrove ${counted(count, "dead letter")}.`];
    // A newer one has failed since, and may be one of those that were redriven.
    if (left && (count === 0 || left.failedAt < start)) {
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
    await broker.seek(group!, from, { topic });
    const place = from instanceof Date ? from.toISOString() : from;
    const on = topic === undefined ? "" : ` on ${show(topic)}`;
    yield [`Moved ${show(group)} to ${place}${on}. If it is paused, resume it.`];
  },
};
