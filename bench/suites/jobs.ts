// What messages in a long backoff, and a crash, cost the rest on SQLite.

import { DatabaseSync } from "node:sqlite";
import { Broker, type Message } from "@sluice/broker";
import { sqlite } from "@sluice/broker/sqlite";
import { scaled } from "../flags.ts";
import type { Row } from "../row.ts";
import { atMost, atMostTimes, expect, heap, rate, stopwatch } from "../row.ts";
import { temporaryFolder, timesTheBest } from "../row.ts";

type Order = "partition" | "key" | "none";
type Job = { n: number; body: string };
type Jobs = Broker<{ t: Job }>;

const JOBS = scaled(1_000_000);
const WAITING = scaled(100_000);
const BODY = "x".repeat(200);
const RETRY = { minTimeout: 3_600_000 };
const ORDERS = ["none", "key"] as const;

const newPath = (): string => `${temporaryFolder()}/bench.db`;

function* jobs(count: number, step = 1): Generator<Job> {
  for (let n = 0; n < count; n += step) yield { n, body: BODY };
}

/** With room for `waiting` messages in backoff, and the default capacity besides. */
function open(path: string, waiting: number, partitions = 1): Jobs {
  return new Broker({ engine: sqlite(path), defaults: { capacity: waiting + 10_000, partitions } });
}

/** Resolves once `count` jobs have had an attempt. Those for which `fails` holds back off. */
function work(
  broker: Jobs,
  order: Order,
  count: number,
  fails: (job: Job) => boolean,
): Promise<void> {
  return new Promise((resolve) => {
    broker.subscribe("t", ({ payload, attempt }: Message<Job>) => {
      expect(attempt, 1);
      if (--count === 0) resolve();
      if (fails(payload)) throw new Error("The customer's server is down");
    }, { group: "g", order, retry: RETRY });
  });
}

async function lagOf(broker: Jobs): Promise<number> {
  return (await broker.stats()).topics[0]!.subscriptions[0]!.lag;
}

/** Publishes and handles every `step`th of `count` jobs. Every `every`th of all backs off. */
async function flow(
  path: string,
  order: Order,
  { count = JOBS, every = Infinity, step = 1 },
): Promise<void> {
  const broker = open(path, JOBS / 100);
  const fails = ({ n }: Job) => every < Infinity && n % every === 0;
  const done = work(broker, order, Math.ceil(count / step), fails);
  await broker.publishAll("t", jobs(count, step), { key: ({ n }) => `${n}` });
  await done;
  expect(await lagOf(broker), Math.ceil(count / every));
  await broker.close({ drain: false });
}

function speed(order: Order, every: number): () => Promise<number> {
  return () => rate(JOBS, (count) => () => flow(newPath(), order, { count, every }));
}

/** Megabytes of the file, or of its pages that are in use. */
async function size(step: number, pages: string): Promise<number> {
  const path = newPath();
  await flow(path, "none", { every: 100, step });
  const sql = `SELECT (${pages}) * page_size AS bytes
    FROM pragma_page_count, pragma_freelist_count, pragma_page_size`;
  return Number(new DatabaseSync(path).prepare(sql).get()!.bytes) / 1e6;
}

function sizeRow(work: string, pages: string, limit?: number): Row {
  return {
    work: `1% of ${JOBS / 1e6} M in backoff: ${work}`,
    unit: "MB",
    ours: { "after all jobs": () => size(1, pages), "the 1% alone": () => size(100, pages) },
    rounds: 1,
    ...limit ? { goal: atMostTimes(limit) } : {},
  };
}

/** Puts jobs in backoff and restarts. `resuming` runs from opening until a new job is handled. */
async function waiting(order: Order): Promise<Record<"heap" | "opening" | "resuming", number>> {
  const path = newPath();
  const fillHeap = await (async () => {
    const broker = open(path, WAITING);
    const failed = work(broker, order, WAITING, () => true);
    await broker.publishAll("t", jobs(WAITING), { key: ({ n }) => `${n}` });
    await failed;
    const used = await heap();
    await broker.close({ drain: false });
    return used;
  })();
  await heap();
  const lap = stopwatch();
  const broker = open(path, WAITING);
  const opening = lap();
  await Promise.all([
    work(broker, order, 1, () => false),
    broker.publish("t", { n: -1, body: "" }),
  ]);
  const resuming = opening + lap();
  const used = Math.max(fillHeap, await heap());
  expect(await lagOf(broker), WAITING);
  return { heap: used / 1e6, opening, resuming };
}

function waitingRows(order: Order): Row[] {
  const row = (work: string, unit: string, figure: "heap" | "opening" | "resuming"): Row => ({
    work: `${WAITING / 1000}k wait for a retry, \`"${order}"\`: ${work}`,
    unit,
    ours: { Sluice: async () => (await waiting(order))[figure] },
    rounds: 3,
    goal: atMost(unit === "MB" ? 100 : 1000),
  });
  return [
    row("heap", "MB", "heap"),
    row("opening", "ms", "opening"),
    row("opening and handling a new job", "ms", "resuming"),
  ];
}

/** Milliseconds to open a file and finish its backlog, after a process has stopped a quarter in. */
async function restart(crash: boolean): Promise<number> {
  const path = newPath();
  const first = open(path, 0, 16);
  first.subscribe("t", { group: "g" }).unsubscribe();
  await first.publishAll("t", jobs(16_000));
  await first.close();
  const script = `import { Broker } from "@sluice/broker";
    import { sqlite } from "@sluice/broker/sqlite";
    const broker = new Broker({ engine: sqlite(Deno.args[0]) });
    broker.subscribe("t", ({ payload }) => {
      if (payload.n === 4000) ${
    crash ? 'Deno.kill(Deno.pid, "SIGKILL")' : "broker.close({ drain: false })"
  };
    }, { group: "g" });`;
  const args = ["eval", "--config", Deno.env.get("SLUICE_BENCH_CONFIG")!, script, path];
  const { signal } = await new Deno.Command(Deno.execPath(), { args, stderr: "inherit" }).output();
  expect(signal, crash ? "SIGKILL" : null);
  const lap = stopwatch();
  const second = open(path, 0, 16);
  second.subscribe("t", () => {}, { group: "g" });
  await second.drain();
  expect(await lagOf(second), 0);
  await second.close();
  return lap();
}

export const rows: Row[] = [
  ...ORDERS.map((order): Row => ({
    work: `${JOBS / 1e6} M jobs, \`"${order}"\``,
    unit: "/s",
    ours: { "1% in backoff": speed(order, 100), "none in backoff": speed(order, Infinity) },
    rounds: 3,
    goal: timesTheBest(0.7),
  })),
  sizeRow("pages in use", "page_count - freelist_count", 1.5),
  sizeRow("the file", "page_count"),
  ...ORDERS.flatMap(waitingRows),
  {
    work: "Restarting with 16,000 messages in 16 partitions",
    unit: "ms",
    ours: { "after a crash": () => restart(true), "after a clean stop": () => restart(false) },
    goal: atMostTimes(3),
  },
];
