// The SQLite engine beside two job queues that also keep their jobs in an SQLite file.
//
// Deno KV always syncs every commit, so it has no place in the rows for "normal".

import { DatabaseSync } from "node:sqlite";
import { Broker } from "@sluice/broker";
import { sqlite } from "@sluice/broker/sqlite";
import { type Connection, defineQueue, defineWorker } from "plainjob";
import { scaled } from "../flags.ts";
import type { Payload, Row, Trials } from "../row.ts";
import { expect, nextTurn, rate, temporaryFolder, times, timesTheBest } from "../row.ts";

type Sync = "full" | "normal";

interface Queue {
  add(payload: Payload): unknown;
  work(handler: (payload: Payload) => Promise<void>): void;
}

const newPath = (): string => `${temporaryFolder()}/bench.db`;

async function openSluice(sync: Sync): Promise<Queue> {
  const broker = new Broker<{ t: Payload }>({
    engine: sqlite(newPath(), { sync }),
    defaults: { capacity: Infinity },
  });
  await broker.createGroup("g", "t", { order: "none" });
  const options = { group: "g", order: "none", concurrency: 1 } as const;
  return {
    add: (payload) => broker.publish("t", payload),
    work: (handler) => broker.subscribe("t", ({ payload }) => handler(payload), options),
  };
}

function openPlainjob(sync: Sync): Promise<Queue> {
  const db = new DatabaseSync(newPath());
  const transaction = (work: () => unknown) => ({
    immediate(): unknown {
      db.exec("BEGIN IMMEDIATE");
      const result = work();
      db.exec("COMMIT");
      return result;
    },
  });
  const connection = {
    pragma: (text: string) => db.exec(`PRAGMA ${text}`),
    exec: (sql: string) => db.exec(sql),
    prepare: (sql: string) => db.prepare(sql),
    transaction,
  } as unknown as Connection;
  const logger = { debug() {}, info() {}, warn: console.warn, error: console.error };
  const queue = defineQueue({ connection, logger });
  db.exec(`PRAGMA synchronous = ${sync}`);
  return Promise.resolve({
    add: (payload) => queue.add("t", payload),
    work: (handler) =>
      defineWorker("t", ({ data }) => handler(JSON.parse(data)), { queue, logger }).start(),
  });
}

/** The part of Deno KV that is used. Its own types need a flag. */
interface Kv {
  enqueue(value: unknown): Promise<unknown>;
  listenQueue(handler: (value: Payload) => Promise<void>): void;
}

async function openKv(): Promise<Queue> {
  const kv = await (Deno as unknown as { openKv(path: string): Promise<Kv> }).openKv(newPath());
  return { add: (payload) => kv.enqueue(payload), work: (handler) => kv.listenQueue(handler) };
}

function fill(queue: Queue, count: number, publishers: number): Promise<unknown> {
  let n = 0;
  return Promise.all(times(publishers, async () => {
    while (n < count) await queue.add({ n: n++ });
  }));
}

/** Each job takes a turn of the event loop, so that Sluice cannot let acks share a commit. */
async function consume(queue: Queue, count: number): Promise<void> {
  const seen = new Set<number>();
  const done = Promise.withResolvers<void>();
  let calls = 0;
  queue.work(async ({ n }) => {
    await nextTurn();
    seen.add(n);
    if (++calls === count) done.resolve();
  });
  await done.promise;
  expect(seen.size, count);
}

type Open = () => Promise<Queue>;

/** Times the publishing, and then checks that all of it was stored. */
async function publishing(open: Open, count: number, publishers: number): Promise<number> {
  let queue!: Queue;
  const figure = await rate(count, async (count) => {
    queue = await open();
    return () => fill(queue, count, publishers);
  });
  await consume(queue, count);
  return figure;
}

function consuming(open: Open, count: number): Promise<number> {
  return rate(count, async (count) => {
    const queue = await open();
    await fill(queue, count, 100);
    return () => consume(queue, count);
  });
}

function rowsFor(sync: Sync): Row[] {
  const count = scaled(sync === "full" ? 3000 : 20_000);
  const row = (work: string, trial: (open: Open) => Promise<number>): Row => {
    const peers: Trials = { plainjob: () => trial(() => openPlainjob(sync)) };
    if (sync === "full") peers["Deno KV"] = () => trial(openKv);
    const ours = { Sluice: () => trial(() => openSluice(sync)) };
    return { work: `${work}, \`"${sync}"\``, unit: "/s", ours, peers, goal: timesTheBest(1) };
  };
  return [
    row("One publish at a time", (open) => publishing(open, count, 1)),
    row("100 concurrent publishers", (open) => publishing(open, count, 100)),
    row("Consuming with a commit for each ack", (open) => consuming(open, count)),
  ];
}

export const rows: Row[] = [...rowsFor("full"), ...rowsFor("normal")];
