// Scheduled messages and idempotency keys. The NATS rows need SLUICE_NATS_SERVER, as that suite does.

import { headers } from "@nats-io/transport-node";
import { Broker, type Engine } from "@sluice/broker";
import { jetstream } from "@sluice/broker/nats";
import { sqlite } from "@sluice/broker/sqlite";
import { scaled } from "../flags.ts";
import { Servers } from "../nats_servers.ts";
import type { Payload, Row } from "../row.ts";
import { atMost, atMostTimes, expect, heap, payloads, percentile, rate } from "../row.ts";
import { stopwatch, temporaryFolder, times, timesTheBest } from "../row.ts";

type Where = "memory" | "SQLite" | "NATS";
type Later = Broker<{ t: Payload }>;

const FEW = scaled(100_000);
const MANY = scaled(1_000_000);
const DAY = 86_400_000;

const newPath = (): string => `${temporaryFolder()}/bench.db`;

/** Returns a function that opens a broker on fresh storage. */
async function opener(where: Where): Promise<() => Later> {
  const nats = where === "NATS" ? await Servers.start({ replicas: 1, roundTrip: 0 }) : undefined;
  let opened = 0;
  const engine = (): Engine | undefined => {
    if (nats) return jetstream({ connection: nats.measured, headers, prefix: `p${opened++}` });
    return where === "SQLite" ? sqlite(newPath()) : undefined;
  };
  return () => new Broker({ engine: engine(), maxScheduled: Infinity, onEvent(): void {} });
}

/** Neither ids nor times come in the order of any index. */
function scatter(n: number): number {
  return Math.imul(n, 0x9e3779b1) >>> 0;
}

const idOf = (n: number): string => `remind:${scatter(n)}`;

function scheduleOne(broker: Later, n: number): Promise<unknown> {
  return broker.schedule("t", { n }, { id: idOf(n), delay: DAY + scatter(n * 7) % (30 * DAY) });
}

/** Makes `count` calls, `width` at a time. */
async function inWindows(
  count: number,
  width: number,
  call: (n: number) => Promise<unknown>,
): Promise<void> {
  for (let first = 0; first < count; first += width) {
    await Promise.all(times(Math.min(width, count - first), (n) => call(first + n)));
  }
}

async function expectScheduled(broker: Later, count: number): Promise<void> {
  expect((await broker.stats()).topics[0]!.scheduled, count);
}

/** Microseconds for one awaited call, with `waiting` messages scheduled. */
async function cost(where: Where, waiting: number, call: "schedule" | "cancel"): Promise<number> {
  const broker = (await opener(where))();
  const calls = scaled(where === "memory" ? 20_000 : 2000);
  await inWindows(waiting, 5000, (n) => scheduleOne(broker, n));
  const step = Math.floor(waiting / calls / 2);
  const one = call === "schedule"
    ? (n: number) => scheduleOne(broker, waiting + n)
    : async (n: number) => expect(await broker.unschedule("t", idOf(n * step)), true);
  for (let n = 0; n < calls; n++) await one(n);
  await heap();
  const lap = stopwatch();
  for (let n = calls; n < 2 * calls; n++) await one(n);
  const elapsed = lap();
  await expectScheduled(broker, waiting + (call === "schedule" ? 2 : -2) * calls);
  return elapsed * 1000 / calls;
}

function costRow(where: Where, call: "schedule" | "cancel"): Row {
  return {
    work: `${where}: ${call} one`,
    unit: "µs",
    ours: {
      [`${MANY / 1000}k wait`]: () => cost(where, MANY, call),
      [`${FEW / 1000}k wait`]: () => cost(where, FEW, call),
    },
    rounds: where === "NATS" ? 1 : 3,
    goal: atMostTimes(2),
  };
}

/** Fills a file and opens it again. `opening` runs until a message that is due has been handled. */
async function stored(): Promise<Record<"heap" | "opening", number>> {
  const path = newPath();
  const open = (): Later => new Broker({ engine: sqlite(path), maxScheduled: MANY + 1 });
  const first = open();
  await inWindows(MANY, 5000, (n) => scheduleOne(first, n));
  const filled = await heap();
  await first.close();
  const lap = stopwatch();
  const second = open();
  const subscription = second.subscribe("t");
  await second.schedule("t", { n: -1 }, { delay: 0 });
  expect((await subscription.receive())!.payload.n, -1);
  const opening = lap();
  await expectScheduled(second, MANY);
  return { heap: Math.max(filled, await heap()) / 1e6, opening };
}

/** Milliseconds from the due time to the handler, at p99. Messages are due 10 to 20 ms apart. */
async function lateness(where: Where): Promise<number> {
  const broker = (await opener(where))();
  const count = scaled(400);
  const start = Date.now() + 1000;
  const dueAt = (n: number) => start + 15 * n + scatter(n) % 6;
  const late: number[] = [];
  const done = Promise.withResolvers<void>();
  broker.subscribe("t", ({ payload: { n } }) => {
    expect(n, late.length);
    if (late.push(Date.now() - dueAt(n)) === count) done.resolve();
  });
  await inWindows(count, count, (n) => broker.schedule("t", { n }, { at: dueAt(n) }));
  await done.promise;
  expect(late.some((ms) => ms < 0), false);
  return percentile(late, 0.99);
}

/** Messages a second, when all are due at the same moment. */
async function backlog(where: Where): Promise<number> {
  const broker = (await opener(where))();
  const count = scaled(where === "NATS" ? 5000 : 100_000);
  const at = Date.now() + (where === "memory" ? 2000 : 8000);
  const subscription = broker.subscribe("t");
  await inWindows(count, 5000, (n) => broker.schedule("t", { n }, { at }));
  expect(Date.now() < at, true);
  for (let n = 0; n < count; n++) await subscription.receive();
  return count / (Date.now() - at) * 1000;
}

/** Publishes a second, to a subscriber that keeps up. */
async function publishing(
  where: Where,
  all: boolean,
  count: number,
  keyed: boolean,
): Promise<number> {
  const open = await opener(where);
  return await rate(count, async (count) => {
    const broker = open();
    // Parsed, as a webhook's would be. V8 would have to flatten a concatenated one as it is timed.
    const keys: string[] = JSON.parse(JSON.stringify(times(count, idOf)));
    let handled = 0;
    await broker.subscribe("t", ({ payload }) => expect(payload.n, handled++)).ready;
    return async () => {
      if (all) {
        const options = keyed ? { idempotencyKey: ({ n }: Payload) => keys[n] } : {};
        await broker.publishAll("t", payloads(count), options);
      } else {
        for (let n = 0; n < count; n++) {
          await broker.publish("t", { n }, keyed ? { idempotencyKey: keys[n] } : undefined);
        }
      }
      await broker.close();
      expect(handled, count);
    };
  });
}

function keyRow(where: Where, all: boolean, count: number): Row {
  return {
    work: `${where}: ${all ? "`publishAll`" : "one publish at a time"}`,
    unit: "/s",
    ours: {
      "with a key": () => publishing(where, all, scaled(count), true),
      "without": () => publishing(where, all, scaled(count), false),
    },
    goal: timesTheBest(0.5),
  };
}

const ENGINES: Where[] = ["memory", "SQLite", "NATS"];

export const rows: Row[] = [
  ...ENGINES.flatMap((where) => [costRow(where, "schedule"), costRow(where, "cancel")]),
  ...(["heap", "opening"] as const).map((figure): Row => ({
    work: `SQLite: ${figure} with ${MANY / 1000}k waiting`,
    unit: figure === "heap" ? "MB" : "ms",
    ours: { Sluice: async () => (await stored())[figure] },
    rounds: 1,
    goal: atMost(figure === "heap" ? 50 : 1000),
  })),
  ...ENGINES.map((where): Row => ({
    work: `${where}: lateness at p99`,
    unit: "ms",
    ours: { Sluice: () => lateness(where) },
    rounds: 3,
    ...where !== "NATS" && { goal: atMost(20) },
  })),
  ...ENGINES.map((where): Row => ({
    work: `${where}: all due at once`,
    unit: "/s",
    ours: { Sluice: () => backlog(where) },
    rounds: 1,
  })),
  keyRow("memory", false, 1_000_000),
  keyRow("memory", true, 1_000_000),
  keyRow("SQLite", false, 5000),
  keyRow("SQLite", true, 200_000),
  keyRow("NATS", false, 3000),
  keyRow("NATS", true, 20_000),
];
