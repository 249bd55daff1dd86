// The SQLite engine beside hand-written loops that store and consume the same payloads as JSON.

import { DatabaseSync } from "node:sqlite";
import { Broker } from "@sluice/broker";
import { sqlite } from "@sluice/broker/sqlite";
import { flags, scaled } from "../flags.ts";
import type { Payload, Row } from "../row.ts";
import { atMost, expect, type Job, payloads, percentile, rate, readAll } from "../row.ts";
import { stopwatch, temporaryFolder, times, timesTheBest } from "../row.ts";

type Sync = "full" | "normal";
type Jobs = Broker<{ t: Payload }>;

const BACKLOG = flags.quick ? 500_000 : 5_000_000;
/** The rows that a hand-written loop handles in one commit, unless its publisher is alone. */
const PAGE = 1000;

function newPath(): string {
  return `${temporaryFolder()}/bench.db`;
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

function openByHand(sync: Sync): DatabaseSync {
  const db = new DatabaseSync(newPath());
  db.exec(`
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = ${sync};
    CREATE TABLE messages (id INTEGER PRIMARY KEY, timestamp INTEGER, payload TEXT);
    CREATE TABLE positions (name TEXT PRIMARY KEY, id INTEGER) WITHOUT ROWID;
  `);
  return db;
}

function insertByHand(db: DatabaseSync, count: number, perCommit: number): void {
  const insert = db.prepare("INSERT INTO messages VALUES (NULL, ?, ?)");
  const begin = db.prepare("BEGIN");
  const commit = db.prepare("COMMIT");
  for (let first = 0; first < count; first += perCommit) {
    if (perCommit > 1) begin.run();
    const now = Date.now();
    const end = Math.min(first + perCommit, count);
    for (let n = first; n < end; n++) insert.run(now, JSON.stringify({ n }));
    if (perCommit > 1) commit.run();
  }
}

function consumeByHand(db: DatabaseSync, count: number): void {
  const select = db.prepare(
    "SELECT id, timestamp, payload FROM messages WHERE id > ? ORDER BY id LIMIT ?",
  );
  // Arrays are cheaper to make than objects. The runtime's types lack this method.
  (select as unknown as { setReturnArrays(on: boolean): void }).setReturnArrays(true);
  const store = db.prepare("REPLACE INTO positions VALUES ('g', ?)");
  const remove = db.prepare("DELETE FROM messages WHERE id <= ?");
  const begin = db.prepare("BEGIN");
  const commit = db.prepare("COMMIT");
  let position = 0;
  let next = 0;
  while (next < count) {
    const page = select.all(position, PAGE) as unknown as [number, number, string][];
    expect(page.length, Math.min(PAGE, count - next));
    for (const [id, , payload] of page) {
      expect(JSON.parse(payload).n, next);
      next++;
      position = id;
    }
    begin.run();
    store.run(position);
    expect(remove.run(position).changes, page.length);
    commit.run();
  }
}

function publishingByHand(sync: Sync, perCommit: number): Job {
  return (count) => {
    const db = openByHand(sync);
    return () => {
      insertByHand(db, count, perCommit);
      return Promise.resolve();
    };
  };
}

// Both consumers are timed until their file is closed, so that neither leaves work undone.
function consumingByHand(sync: Sync): Job {
  return (count) => {
    const db = openByHand(sync);
    insertByHand(db, count, PAGE);
    return () => {
      consumeByHand(db, count);
      db.close();
      return Promise.resolve();
    };
  };
}

function consuming(sync: Sync): Job {
  return async (count) => {
    const broker = open(sync);
    await broker.publishAll("t", payloads(count));
    return async () => {
      await read(broker, count);
      await broker.close();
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
  const few = scaled(sync === "full" ? 4000 : 30_000);
  const many = scaled(400_000);
  const row = (
    work: string,
    ratio: number,
    ours: () => Promise<number>,
    byHand: () => Promise<number>,
  ): Row => ({
    work: `${work}, \`"${sync}"\``,
    unit: "/s",
    ours: { Sluice: ours },
    peers: { "by hand": byHand },
    goal: timesTheBest(ratio),
  });
  return [
    row(
      "One awaited publish at a time",
      0.8,
      () => publishing(sync, few, publishers(1)),
      () => rate(few, publishingByHand(sync, 1)),
    ),
    row(
      "`publishAll`",
      0.6,
      () => publishing(sync, many, (broker, count) => broker.publishAll("t", payloads(count))),
      () => rate(many, publishingByHand(sync, PAGE)),
    ),
    row(
      "1,000 concurrent publishers",
      0.6,
      () => publishing(sync, many, publishers(1000)),
      () => rate(many, publishingByHand(sync, PAGE)),
    ),
    row(
      "A group consumes",
      0.6,
      () => rate(many, consuming(sync)),
      () => rate(many, consumingByHand(sync)),
    ),
  ];
}

/** Builds a large backlog, opens it again and consumes it, with a 1 ms timer running. */
async function backlog(): Promise<{ heap: number; gap: number; opening: number }> {
  const path = newPath();
  const gaps: number[] = [];
  const lap = stopwatch();
  let heap = 0;
  setInterval(() => {
    gaps.push(lap());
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
    work: `Backlog of ${BACKLOG / 1e6} M: ${work}`,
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
