// The SQLite engine beside a hand-written loop that stores the same payloads as JSON.

import { DatabaseSync } from "node:sqlite";
import { Broker } from "@sluice/broker";
import { sqlite } from "@sluice/broker/sqlite";
import type { Payload, Row } from "../row.ts";
import { atMost, expect, type Job, payloads, percentile, rate, readAll } from "../row.ts";
import { times, timesTheBest } from "../row.ts";

type Sync = "full" | "normal";
type Jobs = Broker<{ t: Payload }>;

const BACKLOG = 5_000_000;

let folder: string | undefined;
function newPath(): string {
  if (folder === undefined) {
    folder = Deno.makeTempDirSync({ prefix: "sluice-bench-" });
    addEventListener("unload", () => Deno.removeSync(folder!, { recursive: true }));
  }
  return `${folder}/${crypto.randomUUID()}.db`;
}

/** With a group that is not reading, so that every message stays stored. */
function open(sync: Sync, path = newPath()): Jobs {
  const broker: Jobs = new Broker({
    engine: sqlite(path, { sync }),
    defaults: { capacity: Infinity },
  });
  broker.subscribe("t", { group: "g" }).unsubscribe();
  return broker;
}

function byHand(sync: Sync, perCommit: number): Job {
  return (count) => {
    const db = new DatabaseSync(newPath());
    db.exec(
      `PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = ${sync};
      CREATE TABLE messages (id INTEGER PRIMARY KEY, timestamp INTEGER, payload TEXT)`,
    );
    const insert = db.prepare("INSERT INTO messages VALUES (NULL, ?, ?)");
    const [begin, commit] = [db.prepare("BEGIN"), db.prepare("COMMIT")];
    return () => {
      for (let n = 0; n < count;) {
        if (perCommit > 1) begin.run();
        const [now, end] = [Date.now(), Math.min(n + perCommit, count)];
        for (; n < end; n++) insert.run(now, JSON.stringify({ n }));
        if (perCommit > 1) commit.run();
      }
      return Promise.resolve();
    };
  };
}

const read = (broker: Jobs, count: number): Promise<void> =>
  readAll(broker.subscribe("t", { group: "g" }), count, ({ payload }) => payload.n);

/** Times `publish`, and then checks what it stored. */
async function publishing(
  sync: Sync,
  count: number,
  publish: (to: Jobs, count: number) => Promise<unknown>,
): Promise<number> {
  let broker!: Jobs;
  const figure = await rate(count, (count) => {
    broker = open(sync);
    return () => publish(broker, count);
  });
  await read(broker, count);
  return figure;
}

function publishers(concurrency: number): (broker: Jobs, count: number) => Promise<unknown> {
  return (broker, count) => {
    let n = 0;
    return Promise.all(times(concurrency, async () => {
      while (n < count) await broker.publish("t", { n: n++ });
    }));
  };
}

function speeds(sync: Sync): Row[] {
  const [few, many] = [sync === "full" ? 4000 : 30_000, 400_000];
  const row = (
    work: string,
    ratio: number,
    perCommit: number,
    measured: () => Promise<number>,
  ): Row => ({
    work: `${work}, \`"${sync}"\``,
    unit: "/s",
    ours: {
      "Sluice": measured,
      "by hand": () => rate(perCommit > 1 ? many : few, byHand(sync, perCommit)),
    },
    goal: timesTheBest(ratio),
  });
  const consuming: Job = async (count) => {
    const broker = open(sync);
    await broker.publishAll("t", payloads(count));
    return () => read(broker, count).then(() => broker.close());
  };
  return [
    row("One awaited publish at a time", 0.8, 1, () => publishing(sync, few, publishers(1))),
    row(
      "`publishAll`",
      0.6,
      1000,
      () => publishing(sync, many, (to, n) => to.publishAll("t", payloads(n))),
    ),
    row("1,000 concurrent publishers", 0.6, 1000, () => publishing(sync, many, publishers(1000))),
    row("A group consumes", 0.6, 1000, () => rate(many, consuming)),
  ];
}

/** Builds a large backlog, opens it again and consumes it, with a 1 ms timer running. */
async function backlog(): Promise<{ heap: number; gap: number; opening: number }> {
  const path = newPath();
  const gaps: number[] = [];
  let [heap, last] = [0, performance.now()];
  setInterval(() => {
    gaps.push(-last + (last = performance.now()));
    heap = Math.max(heap, Deno.memoryUsage().heapUsed / 1e6);
  }, 1);
  const first = open("full", path);
  expect(await first.publishAll("t", payloads(BACKLOG)), BACKLOG);
  await first.close();
  const start = performance.now();
  const second = open("full", path);
  const opening = performance.now() - start;
  await read(second, BACKLOG);
  return { heap, opening, gap: percentile(gaps, 0.95) };
}

function ofBacklog(
  work: string,
  unit: string,
  figure: "heap" | "gap" | "opening",
  limit?: number,
): Row {
  const ours = { Sluice: async () => (await backlog())[figure] };
  return {
    work: `Backlog of 5 M: ${work}`,
    unit,
    ours,
    rounds: 1,
    ...limit ? { goal: atMost(limit) } : {},
  };
}

export const rows: Row[] = [
  ...speeds("full"),
  ...speeds("normal"),
  ofBacklog("peak heap", "MB", "heap", 100),
  ofBacklog("opening", "ms", "opening", 1000),
  ofBacklog("gap of a 1 ms timer, p95", "ms", "gap"),
];
