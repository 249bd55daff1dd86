// Several processes on one SQLite file. The trial's own process holds one of the brokers.

import { Broker } from "@sluice/broker";
import { sqlite } from "@sluice/broker/sqlite";
import { now, sleep } from "../clock.ts";
import { flags, scaled } from "../flags.ts";
import type { Figure, Goal, Payload, Row } from "../row.ts";
import { atLeast, atMost, atMostTimes, expect, percentile, stopwatch } from "../row.ts";
import { temporaryFolder, times, timesTheBest } from "../row.ts";
import type { Setting, Stamped } from "../shared_process.ts";
import { type Remote, startRemote, startRemotes, untilHandled } from "../shared_remote.ts";

type Sync = "full" | "normal";
type Local = Broker<Record<string, Stamped | Payload>>;

const SYNCS: Sync[] = ["full", "normal"];
const ROUNDS = flags.quick ? 1 : 3;
const QUIET_MS = scaled(60_000);

const newPath = (): string => `${temporaryFolder()}/bench.db`;
const sum = (values: number[]): number => values.reduce((a, b) => a + b);
const stamped = (): Stamped => ({ sentAt: now() });
const reader = (grouped: boolean): string => grouped ? "a group" : "a lone subscription";

function open({ path, sync = "full", defaults = {} }: Setting, shared = true): Local {
  return new Broker({ engine: sqlite(path, { shared, sync }), defaults });
}

async function expectUnread(broker: Local, count: number): Promise<void> {
  const topic = (await broker.stats()).topics.find(({ name }) => name === "t")!;
  expect(topic.subscriptions[0]!.lag, count);
}

/** Returns the subscriber's report on these messages. Uneven gaps cannot fall in step with a poll. */
async function sendSteadily(broker: Local, subscriber: Remote, count: number, meanGap: number) {
  await subscriber("reset");
  for (let n = 0; n < count; n++) {
    await sleep(meanGap * (0.5 + Math.random()));
    await broker.publish("t", stamped());
  }
  await untilHandled([subscriber], count);
  return await subscriber("report");
}

/** Milliseconds from the call of `publish` to the handler, so with the commit's sync. */
async function steadyLatency(grouped: boolean): Promise<Figure[]> {
  const setting = { path: newPath() };
  const broker = open(setting);
  const subscriber = await startRemote(setting);
  await subscriber("subscribe", ["t"], { grouped });
  await sendSteadily(broker, subscriber, 20, 10);
  const { latencies } = await sendSteadily(broker, subscriber, scaled(100), 10);
  return [["median", percentile(latencies, 0.5)], ["(p95)", percentile(latencies, 0.95)]];
}

/** Each sample has a file and a subscribing process of its own, so that they share the wait. */
async function quietLatency(): Promise<Figure[]> {
  const pairs = await Promise.all(times(9, async (n) => {
    const setting = { path: newPath() };
    const broker = open(setting);
    const subscriber = await startRemote(setting);
    await subscriber("subscribe", ["t"], { grouped: n % 2 === 0 });
    await sendSteadily(broker, subscriber, 5, 10);
    return { broker, subscriber };
  }));
  await sleep(QUIET_MS);
  const samples: number[] = [];
  for (const { broker, subscriber } of pairs) {
    samples.push(...(await sendSteadily(broker, subscriber, 1, 100)).latencies);
  }
  return [["slowest of 9", Math.max(...samples)], ["(median)", percentile(samples, 0.5)]];
}

/** Percent of a core, from a second after the last message. Two share a group, and one is alone. */
async function idleCpu(duration: number): Promise<Figure[]> {
  const setting = { path: newPath(), defaults: { partitions: 2 } };
  const subscribers = await startRemotes(3, setting);
  await Promise.all(subscribers.map((remote, n) => remote("subscribe", ["t"], { grouped: n > 0 })));
  const broker = open(setting);
  await broker.publishAll("t", times(10, stamped));
  await untilHandled(subscribers, 20);
  await broker.close();
  await sleep(1000);
  await Promise.all(subscribers.map((remote) => remote("reset")));
  await sleep(duration);
  const reports = await Promise.all(subscribers.map((remote) => remote("report")));
  const loads = reports.map(({ cpu, elapsed }) => cpu / elapsed * 100);
  return [["busiest of 3", Math.max(...loads)], ["(least busy)", Math.min(...loads)]];
}

/** Publishes for a time rather than a count, since the speed of a sync differs so much by disk. */
type Publish = (broker: Local, duration: number) => Promise<number>;

function* payloadsFor(duration: number): Generator<Payload> {
  const until = now() + duration;
  while (now() < until) {
    // The clock is read seldom, so that its cost does not bring the contenders closer.
    for (let n = 0; n < 100; n++) yield { n };
  }
}

const inBulk: Publish = (broker, duration) => broker.publishAll("t", payloadsFor(duration));

const singly: Publish = async (broker, duration) => {
  const until = now() + duration;
  let count = 0;
  while (now() < until) await broker.publish("t", { n: count++ });
  return count;
};

/** Messages a second through one broker. Its group reads them, or else keeps them all stored. */
async function throughput(
  mode: "sole" | "shared" | "watched",
  sync: Sync,
  publish: Publish,
  consumes: boolean,
  warmUpMs: number,
): Promise<number> {
  const setting = { path: newPath(), sync, defaults: consumes ? {} : { capacity: Infinity } };
  const broker = open(setting, mode !== "sole");
  await broker.createGroup("t", "t");
  if (mode === "watched") {
    // With a subscription it has to look at every commit, though none is for it.
    const other = await startRemote(setting);
    await other("subscribe", ["idle"], {});
  }
  let handled = 0;
  const member = consumes ? broker.subscribe("t", () => void handled++, { group: "t" }) : undefined;
  await member?.ready;

  const warmUp = await publish(broker, scaled(warmUpMs));
  await member?.drain();
  const elapsed = stopwatch();
  const count = await publish(broker, scaled(600));
  await member?.drain();
  const figure = count / elapsed() * 1000;

  if (consumes) expect(handled, warmUp + count);
  else await expectUnread(broker, warmUp + count);
  return figure;
}

function againstSoleOwner(sync: Sync): Row[] {
  const goal: Goal = {
    ...timesTheBest(0.7),
    text: "≥ 0.7×, the slower of the two",
    score: (alone, [watched, sole]) => Math.min(alone, watched!) / sole!,
  };
  // After a second the WAL has its full length, and the other broker has gone idle.
  const row = (work: string, publish: Publish, consumes: boolean, warmUpMs = 1000): Row => ({
    work: `One broker: ${work}, \`"${sync}"\``,
    unit: "/s",
    ours: {
      "shared": () => throughput("shared", sync, publish, consumes, warmUpMs),
      "beside an idle broker": () => throughput("watched", sync, publish, consumes, warmUpMs),
      "sole owner": () => throughput("sole", sync, publish, consumes, warmUpMs),
    },
    goal,
    rounds: ROUNDS,
  });
  return [
    row("awaited publishes", singly, false),
    row("awaited publishes just after opening", singly, false, 200),
    row("`publishAll`", inBulk, false),
    row("awaited publishes that its group consumes", singly, true),
    row("`publishAll` that its group consumes", inBulk, true),
  ];
}

/**
 * Has processes publish to one partition over the same span of time, each as fast as it can. Each has
 * its own code to compile, so by default the warm-up grows with their number.
 */
async function flood(processes: number, sync: Sync, duration: number, warmUpMs = 500 * processes) {
  const setting = { path: newPath(), sync, defaults: { capacity: Infinity } };
  // It is closed meanwhile, so that one publisher really has the file to itself.
  const creator = open(setting);
  await creator.createGroup("t", "t");
  await creator.close();
  const publishers = await startRemotes(processes, setting);

  async function run(duration: number) {
    const from = now() + 20;
    const until = from + duration;
    const results = await Promise.all(publishers.map((remote) => remote("flood", from, until)));
    return { results, total: sum(results.map(({ count }) => count)), elapsed: now() - from };
  }

  const warmUp = await run(scaled(warmUpMs));
  const { results, total, elapsed } = await run(duration);
  await expectUnread(open(setting), warmUp.total + total);
  return { results, total, rate: total / elapsed * 1000 };
}

/** Each publisher's share and longest wait, from the smallest share to the largest. */
async function shares(sync: Sync): Promise<Figure[]> {
  const { results, total } = await flood(4, sync, scaled(3000));
  const names = ["smallest", "(second)", "(third)", "(largest)"];
  return results.toSorted((a, b) => a.count - b.count).flatMap((result, n): Figure[] => [
    [names[n]!, result.count / total * 100],
    ["(its longest wait, ms)", result.longestWait],
  ]);
}

function publishers(sync: Sync): Row[] {
  const trial = (processes: number, warmUpMs?: number) => async () =>
    (await flood(processes, sync, scaled(1000), warmUpMs)).rate;
  const together = (work: string, warmUpMs?: number): Row => ({
    work: `Publishing processes: ${work}, \`"${sync}"\``,
    unit: "/s",
    ours: { "4:": trial(4, warmUpMs), "1:": trial(1, warmUpMs) },
    goal: timesTheBest(0.7),
    rounds: ROUNDS,
  });
  return [together("together"), together("just after opening", 300), {
    work: `Publishing processes: shares of four, \`"${sync}"\``,
    unit: "%",
    ours: { Sluice: () => shares(sync) },
    // One that gets less than half of an even share counts as starved.
    goal: atLeast(12.5),
    // A median of rounds would hide the longest wait.
    rounds: 1,
  }];
}

/** Messages a second through processes that each run one handler of 10 ms, over 16 partitions. */
async function workers(processes: number): Promise<number> {
  const setting = { path: newPath(), defaults: { partitions: 16 } };
  const broker = open(setting);
  await broker.createGroup("t", "t");
  const remotes = await startRemotes(processes, setting);
  const options = { grouped: true, work: 10 };
  await Promise.all(remotes.map((remote) => remote("subscribe", ["t"], options)));

  async function run(count: number): Promise<{ counts: number[]; elapsed: number }> {
    await Promise.all(remotes.map((remote) => remote("reset")));
    const start = now();
    await broker.publishAll("t", times(count, stamped));
    const counts = await untilHandled(remotes, count);
    const reports = await Promise.all(remotes.map((remote) => remote("report")));
    return { counts, elapsed: Math.max(...reports.map((one) => one.lastHandledAt)) - start };
  }

  // Joining is not timed. A worker that still has no partition after this lowers the figure.
  for (let tries = 0; tries < 10; tries++) {
    if (!(await run(16)).counts.includes(0)) break;
  }
  const count = (flags.quick ? 48 : 160) * processes;
  return count / (await run(count)).elapsed * 1000;
}

/**
 * Microseconds of the subscriber's CPU for each message, when they come far enough apart to wake it
 * one by one. Without a sync, whose cost would hide a difference.
 */
async function wakeUp(idleTopics: number, grouped: boolean): Promise<number> {
  const setting: Setting = { path: newPath(), sync: "normal" };
  const broker = open(setting);
  const subscriber = await startRemote(setting);
  const idle = times(idleTopics, (n) => `idle${n}`);
  await subscriber("subscribe", ["t", ...idle], { grouped });
  // Each idle topic has been used. Both contenders get as many messages, to be equally warm.
  await Promise.all(times(1000, (n) => broker.publish(idle[n] ?? "t", stamped())));
  await untilHandled([subscriber], 1000);
  await sendSteadily(broker, subscriber, 100, 3);
  const count = scaled(250);
  const { cpu } = await sendSteadily(broker, subscriber, count, 3);
  return cpu / count * 1000;
}

/**
 * The largest sizes in the second and the last quarter of a run, in kB. Two processes publish, two
 * share a group and one subscribes alone. History is full within the first quarter, and gives the
 * file a size beside which a moment's backlog is small.
 */
async function growth(): Promise<Figure[]> {
  const path = newPath();
  const setting = { path, defaults: { partitions: 4, retention: { messages: scaled(1000) } } };
  const remotes = await startRemotes(5, setting);
  const subscribers = remotes.slice(2);
  await Promise.all(subscribers.map((remote, n) => remote("subscribe", ["t"], { grouped: n > 0 })));

  const quarter = scaled(4000);
  const start = now();
  const sent = Promise.all(remotes.slice(0, 2).map((one) => one("trickle", start + 4 * quarter)));
  const peaks = times(4, () => ({ file: 0, wal: 0 }));
  for (const [n, peak] of peaks.entries()) {
    while (now() < start + (n + 1) * quarter) {
      peak.file = Math.max(peak.file, Deno.statSync(path).size / 1000);
      peak.wal = Math.max(peak.wal, Deno.statSync(`${path}-wal`).size / 1000);
      await sleep(50);
    }
  }
  const count = sum(await sent);
  await untilHandled(subscribers, 2 * count);

  const [early, late] = [peaks[1]!, peaks[3]!];
  return [
    ["file late", late.file],
    ["file early", early.file],
    ["WAL late", late.wal],
    ["WAL early", early.wal],
    ["(messages)", count],
  ];
}

export const rows: Row[] = [
  ...[true, false].map((grouped): Row => ({
    work: `Latency under steady traffic, to ${reader(grouped)}`,
    unit: "ms",
    ours: { Sluice: () => steadyLatency(grouped) },
    goal: atMost(5),
    rounds: ROUNDS,
  })),
  {
    work: `Latency after ${QUIET_MS / 1000} quiet seconds`,
    unit: "ms",
    ours: { Sluice: quietLatency },
    goal: atMost(50),
    rounds: 1,
  },
  ...[scaled(10_000), QUIET_MS].map((duration): Row => ({
    work: `CPU of an idle subscriber, over ${duration / 1000} seconds`,
    unit: "% of a core",
    ours: { Sluice: () => idleCpu(duration) },
    goal: atMost(1),
    rounds: 1,
  })),
  ...SYNCS.flatMap(againstSoleOwner),
  ...SYNCS.flatMap(publishers),
  {
    work: "A 10 ms handler in worker processes",
    unit: "/s",
    ours: { "4:": () => workers(4), "1:": () => workers(1) },
    goal: timesTheBest(3.5),
    rounds: ROUNDS,
  },
  ...[true, false].map((grouped): Row => ({
    work: `CPU for a wake-up, each topic with ${reader(grouped)}`,
    unit: "µs",
    ours: { "1,000 idle topics": () => wakeUp(1000, grouped), "none": () => wakeUp(0, grouped) },
    // No dearer, but for noise.
    goal: atMostTimes(1.2),
    rounds: ROUNDS,
  })),
  {
    work: "Size on disk under steady traffic",
    unit: "kB",
    ours: { Sluice: growth },
    goal: {
      ...atMostTimes(1.1),
      text: "≤ 1.1×, the worse of the two",
      score: (file, [earlyFile, wal, earlyWal]) => Math.max(file / earlyFile!, wal! / earlyWal!),
    },
    rounds: 1,
  },
];
