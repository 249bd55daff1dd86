// One broker of the shared suite, in a process of its own. It takes a command from each line of its
// input and prints the answer, and ends with its input, so that it cannot outlive its trial.

import process from "node:process";
import { createInterface } from "node:readline";
import { Broker, type TopicOptions } from "@sluice/broker";
import { sqlite } from "@sluice/broker/sqlite";
import { now, sleep } from "./clock.ts";
import { exitOnError, times } from "./row.ts";

export interface Setting {
  path: string;
  sync?: "full" | "normal";
  defaults?: Pick<TopicOptions, "capacity" | "partitions" | "retention">;
}

export interface Stamped {
  /** The time just before the call that published it. */
  sentAt: number;
  padding?: string;
}

export type Commands = typeof commands;

exitOnError();
// JSON writes an unlimited capacity as null.
const setting: Setting = JSON.parse(Deno.args[0]!, (_, value) => value ?? Infinity);
const { path, sync = "full", defaults = {} } = setting;
const broker = new Broker<Record<string, Stamped>>({
  engine: sqlite(path, { shared: true, sync }),
  defaults,
});

let latencies: number[] = [];
let handled = 0;
let lastHandledAt = 0;
let cpuAtReset = process.cpuUsage();
let resetAt = now();

async function handle({ sentAt }: Stamped, work: number): Promise<void> {
  latencies.push(now() - sentAt);
  if (work > 0) await sleep(work);
  handled++;
  lastHandledAt = now();
}

const commands = {
  /** Subscribes to each topic by itself, perhaps in a group of the topic's name. */
  async subscribe(topics: string[], { grouped = false, work = 0 }): Promise<void> {
    await Promise.all(topics.map((topic) => {
      const options = { concurrency: 1, ...grouped && { group: topic } };
      return broker.subscribe(topic, ({ payload }) => handle(payload, work), options).ready;
    }));
  },

  /** Starts the figures of `report` afresh. */
  reset(): void {
    latencies = [];
    handled = 0;
    cpuAtReset = process.cpuUsage();
    resetAt = now();
  },

  handled(): number {
    return handled;
  },

  /** Times are in milliseconds. `cpu` is that of all threads, in the kernel too. */
  report(): { latencies: number[]; lastHandledAt: number; cpu: number; elapsed: number } {
    const { user, system } = process.cpuUsage(cpuAtReset);
    return { latencies, lastHandledAt, cpu: (user + system) / 1000, elapsed: now() - resetAt };
  },

  /** Makes one awaited publish at a time. Returns the longest that one took, in milliseconds. */
  async flood(from: number, until: number): Promise<{ count: number; longestWait: number }> {
    await sleep(from - now());
    let count = 0;
    let longestWait = 0;
    for (let sentAt = now(); sentAt < until; sentAt = now()) {
      await broker.publish("t", { sentAt });
      count++;
      longestWait = Math.max(longestWait, now() - sentAt);
    }
    return { count, longestWait };
  },

  /** Publishes ten messages of about 200 bytes every 10 ms, and returns the count. */
  async trickle(until: number): Promise<number> {
    const padding = "x".repeat(160);
    let count = 0;
    for (let sentAt = now(); sentAt < until; sentAt = now()) {
      count += await broker.publishAll("t", times(10, () => ({ sentAt, padding })));
      await sleep(sentAt + 10 - now());
    }
    return count;
  },
};

console.log(JSON.stringify({}));
for await (const line of createInterface({ input: process.stdin })) {
  const [name, args]: [keyof Commands, unknown[]] = JSON.parse(line);
  console.log(JSON.stringify({ result: await Reflect.apply(commands[name], commands, args) }));
}
Deno.exit(0);
