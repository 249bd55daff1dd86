// What Sluice costs the rest of the process: heap, late timers, and latency.

import { Broker } from "@sluice/broker";
import { flags, scaled } from "../flags.ts";
import type { Payload, Row } from "../row.ts";
import { atMost, expect, heap, nextTurn, percentile, readAll, stopwatch, times } from "../row.ts";

const IDLE = 50_000;
const LONG_RUN = scaled(50_000_000);
const STALLED_RUN = scaled(5_000_000);
const ROUNDS = flags.quick ? 1 : 3;

const open = (): Broker<Record<string, Payload>> =>
  new Broker({ defaults: { capacity: 1024 }, onEvent(): void {} });

async function idleSubscriber(): Promise<number> {
  const broker = open();
  const before = await heap();
  let seen = 0;
  const listen = async (): Promise<void> => {
    for await (const _ of broker.subscribe("t")) seen++;
  };
  for (let n = 0; n < IDLE; n++) listen();
  await broker.publish("t", { n: 0 });
  await broker.drain();
  const after = await heap();
  await broker.close();
  expect(seen, IDLE);
  return (after - before) / IDLE;
}

/** The least that a waiting `for await` can hold: its frame, and a promise to be woken by. */
async function bareLoop(): Promise<number> {
  const wakers: ((step: IteratorResult<void>) => void)[] = new Array(IDLE).fill(undefined);
  let waiting = 0;
  const source: AsyncIterableIterator<void> = {
    next: () => new Promise((resolve) => wakers[waiting++] = resolve),
    [Symbol.asyncIterator]: () => source,
  };
  const before = await heap();
  let ended = 0;
  const listen = async (): Promise<void> => {
    for await (const _ of source) throw new Error("It never has a value");
    ended++;
  };
  for (let n = 0; n < IDLE; n++) listen();
  const after = await heap();
  for (const wake of wakers) wake({ value: undefined, done: true });
  await nextTurn();
  expect(ended, IDLE);
  return (after - before) / IDLE;
}

async function idleTopic(): Promise<number> {
  const broker = open();
  const before = await heap();
  for (let n = 0; n < IDLE; n++) await broker.publish(`topic.${n}`, { n });
  const after = await heap();
  expect((await broker.stats()).topics.length, IDLE);
  return (after - before) / IDLE;
}

/** Kilobytes that the heap gains between the first tenth of the messages and the last. */
async function growth(count: number, stalled: boolean): Promise<number> {
  const broker = open();
  const reading = readAll(broker.subscribe("t"), count, ({ payload }) => payload.n);
  if (stalled) broker.subscribe("t", () => new Promise(() => {}), { slow: "skip" });
  let early = 0;
  for (let n = 0; n < count; n++) {
    await broker.publish("t", { n });
    if (n === count / 10) early = await heap();
  }
  await reading;
  const late = await heap();
  await broker.close({ timeout: 0 });
  return (late - early) / 1000;
}

async function timerGap(subscribers: number): Promise<number> {
  const broker = open();
  const count = scaled(10_000_000) / subscribers;
  const reads = times(subscribers, () => readAll(broker.subscribe("t"), count, (m) => m.payload.n));
  const gaps: number[] = [];
  const lap = stopwatch();
  const tick = (): number => gaps.push(lap());
  setInterval(tick, 1);
  for (let n = 0; n < count; n++) await broker.publish("t", { n });
  await Promise.all(reads);
  tick();
  return percentile(gaps, 0.95);
}

/** Microseconds from the call of `publish` to the body of a waiting loop. */
async function latency(share: number): Promise<number> {
  const broker = open();
  const count = scaled(100_000);
  const delays: number[] = [];
  let sentAt = 0;
  const reading = readAll(broker.subscribe("t"), count, ({ payload }) => {
    delays.push((performance.now() - sentAt) * 1000);
    return payload.n;
  });
  for (let n = 0; n < count; n++) {
    await nextTurn();
    while (delays.length < n) await nextTurn();
    sentAt = performance.now();
    await broker.publish("t", { n });
  }
  await reading;
  return percentile(delays, share);
}

function row(work: string, unit: string, limit: number, trial: () => Promise<number>): Row {
  return { work, unit, ours: { Sluice: trial }, goal: atMost(limit), rounds: ROUNDS };
}

export const rows: Row[] = [
  {
    ...row("Heap per idle subscriber, with its loop", "bytes", 1500, idleSubscriber),
    peers: { "(the loop alone)": bareLoop },
  },
  row("Heap per idle topic", "bytes", 1500, idleTopic),
  row(`Heap growth over ${LONG_RUN / 1e6} M messages`, "kB", 1000, () => growth(LONG_RUN, false)),
  row(
    `Heap growth over ${STALLED_RUN / 1e6} M, one subscriber stalled`,
    "kB",
    1000,
    () => growth(STALLED_RUN, true),
  ),
  row("Gap of a 1 ms timer under flood, p95", "ms", 10, () => timerGap(1)),
  row("The same with 1,000 subscribers", "ms", 10, () => timerGap(1000)),
  {
    work: "From publish to delivery",
    unit: "µs",
    ours: { p50: () => latency(0.5), p99: () => latency(0.99) },
    rounds: ROUNDS,
  },
];
