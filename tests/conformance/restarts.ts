// Restarts and deploys: what a group remembers, and what being stopped costs.

import { assert, assertEquals } from "@std/assert";
import { range } from "../support/data.ts";
import { never, track, until } from "../support/waiting.ts";
import { fail, HOUR, payloads, record, take, test, topicStats } from "./harness.ts";

const SLOW_RETRY = { minTimeout: HOUR, jitter: 0 };
const FILE = ["durable", "owner"];

const whenAborted = (signal, error = () => signal.reason) =>
  new Promise((_, reject) => signal.addEventListener("abort", () => reject(error())));

for (const order of ["partition", "key", "none"]) {
  test(`order ${order}: a backoff runs on through restarts`, FILE, async (t) => {
    const options = { group: "g", order, retry: { ...SLOW_RETRY, maxAttempts: 2 } };
    const tries = [];
    const start = Date.now();
    const handler = ({ attempt }) => (tries.push([attempt, Date.now() - start]), fail("down"));
    for (const run of range(6)) {
      const broker = t.open();
      broker.subscribe("t", handler, options);
      if (run === 0) await broker.publish("t", "hook", { key: "k" });
      await t.quiet();
      t.time.tick(HOUR / 10), await t.quiet();
      await broker.close({ drain: false });
    }
    const broker = t.open();
    broker.subscribe("t", handler, options);
    await t.quiet();
    await t.fastForward(() => tries.length === 2);
    assertEquals(tries, [[1, 0], [2, HOUR]]);
  });

  test(`order ${order}: the last error outlives the broker`, FILE, async (t) => {
    const first = t.open();
    const { seen } = record(
      first,
      "t",
      { group: "g", order, retry: SLOW_RETRY },
      () => fail("down"),
    );
    await first.publish("t", "hook");
    await until(() => seen.length === 1);
    await first.close({ drain: false });
    const second = t.open();
    record(second, "t", { group: "g", order, retry: { maxAttempts: 1 } });
    await second.drain();
    const [{ message, error, attempts }] = await second.deadLetters.list();
    assertEquals([message.payload, error.message, attempts], ["hook", "down", 1]);
  });
}

for (const order of ["key", "none"]) {
  test(`order ${order}: a clean restart repeats nothing that was settled`, FILE, async (t) => {
    const options = { group: "g", order, retry: SLOW_RETRY };
    const keyOf = (n) => n % 1000 === 0 ? "stuck" : `${n}`;
    const handler = ({ key, attempt, payload }) => {
      if (payload === 2500) return never();
      if (key === "stuck" && attempt === 1) fail();
    };
    const first = t.open({ defaults: { capacity: 100 } });
    const before = record(first, "t", options, handler);
    await first.publishAll("t", range(5001), { key: keyOf });
    await until(() => before.seen.length === (order === "key" ? 4996 : 5001));
    await first.close({ timeout: 0 });

    for (const _ of range(2)) {
      const broker = t.open();
      const { seen } = record(broker, "t", options, handler);
      await t.quiet();
      const { held, subscriptions } = await topicStats(broker);
      assertEquals([seen, held, subscriptions[0].lag], [[2500], 7, 7]);
      await broker.close({ timeout: 0 });
    }
    const last = t.open();
    const { seen } = record(last, "t", options);
    await last.publish("t", 6000, { key: "stuck" });
    await t.fastForward(() => seen.length === 8);
    assertEquals(seen.toSorted((a, b) => a - b), [0, 1000, 2000, 2500, 3000, 4000, 5000, 6000]);
    if (order === "key") assertEquals(seen.slice(1), range(7).map((n) => n * 1000));
    assertEquals((await topicStats(last)).held, 0);
  });
}

test("what was taken out of a batch does not come again after a restart", FILE, async (t) => {
  const first = t.open();
  const batches = first.subscribe("t", { group: "g" }).batches({ size: 4 });
  await first.publishAll("t", range(5));
  (await batches.next()).value[2].deadLetter();
  await first.close({ timeout: 0 });
  const rest = t.open().subscribe("t", { group: "g", until: "end" });
  assertEquals(payloads(await Array.fromAsync(rest)), [0, 1, 3, 4]);
});

test("a backoff that began under a clock set ahead is no longer for it", FILE, async (t) => {
  const options = { group: "g", retry: SLOW_RETRY };
  {
    using _ = t.shiftClock(1000 * HOUR);
    const first = t.open();
    const { seen } = record(first, "t", options, () => fail());
    await first.publish("t", 1);
    await until(() => seen.length === 1);
    await first.close({ drain: false });
  }
  const start = Date.now();
  const { seen } = record(t.open(), "t", options);
  await t.quiet();
  await t.fastForward(() => seen.length === 1);
  assertEquals(Date.now() - start, HOUR);
});

test("a start with the clock set back does not shorten a backoff", FILE, async (t) => {
  const options = { group: "g", retry: SLOW_RETRY };
  const start = Date.now();
  const first = t.open();
  const before = record(first, "t", options, () => fail());
  await first.publish("t", 1);
  await until(() => before.seen.length === 1);
  await first.close({ drain: false });
  {
    using _ = t.shiftClock(-2 * HOUR);
    await t.open().close();
  }
  const { seen } = record(t.open(), "t", options);
  await t.quiet();
  await t.fastForward(() => seen.length === 1);
  assertEquals(Date.now() - start, HOUR);
});

/** Each starts a member whose job runs until `signal` aborts. */
const WORKERS = {
  "a handler that throws the reason": (broker, options, signal, began) =>
    broker.subscribe("t", (m) => (began(m), whenAborted(signal)), options),
  "a handler that throws an AbortError": (broker, options, signal, began) => {
    const error = () => new DOMException("Aborted", "AbortError");
    return broker.subscribe("t", (m) => (began(m), whenAborted(signal, error)), options);
  },
  "a handler with manual acks": (broker, options, _signal, began) =>
    broker.subscribe("t", began, { ...options, ack: "manual" }),
  "a loop that throws": (broker, options, signal, began) => {
    const subscription = broker.subscribe("t", options);
    track((async () => {
      for await (const message of subscription) began(message), await whenAborted(signal);
    })());
    return subscription;
  },
  "a loop of batches that breaks": (broker, options, signal, began) => {
    const subscription = broker.subscribe("t", options);
    track((async () => {
      for await (const [message] of subscription.batches({ size: 2 })) {
        began(message);
        await whenAborted(signal).catch(() => {});
        break;
      }
    })());
    return subscription;
  },
};

for (const [worker, start] of Object.entries(WORKERS)) {
  for (const how of ["its signal", "unsubscribe", "close"]) {
    const knowsReason = how === "its signal" || !worker.includes("reason");
    const closes = how === "close";
    if (!knowsReason || (closes && worker.includes("manual"))) continue;
    test(`${worker}, stopped by ${how}, spends no attempt`, closes && "durable", async (t) => {
      const options = { group: "g", retry: { maxAttempts: 2 } };
      const attempts = [];
      let broker = t.open();
      await broker.createGroup("g", "t");
      await broker.publish("t", "healthy");
      for (const deploy of range(3)) {
        const stop = new AbortController();
        const signal = how === "its signal" ? stop.signal : undefined;
        const began = ({ attempt }) => void attempts.push(attempt);
        const subscription = start(broker, { ...options, signal }, stop.signal, began);
        await until(() => attempts.length > deploy);
        if (how === "unsubscribe") subscription.unsubscribe();
        const closed = closes && broker.close({ drain: false });
        stop.abort(new Error("deploying"));
        await (closed || broker.drain());
        if (closes) broker = t.open();
      }
      assertEquals([attempts, t.events("retry"), t.events("dead-letter")], [[1, 1, 1], [], []]);
    });
  }
}

test("a loop that throws while close drains spends its attempt", async (t) => {
  const broker = t.open();
  const subscription = broker.subscribe("t", { group: "g", retry: { maxAttempts: 1 } });
  track((async () => {
    for await (const _ of subscription) await until(() => broker.closing), fail();
  })());
  await broker.publish("t", "bad");
  assertEquals((await broker.close()).deadLetters, 1);
});

test("a signal gives back unspent what receive holds, and unsubscribe does not", async (t) => {
  const broker = t.open();
  const stop = new AbortController();
  const first = broker.subscribe("t", { group: "g", signal: stop.signal });
  await broker.publish("t", 1);
  const held = await first.receive();
  stop.abort();
  assert(held.signal.aborted && !held.ack());
  const second = broker.subscribe("t", { group: "g" });
  assertEquals((await second.receive()).attempt, 1);
  second.unsubscribe();
  assertEquals((await broker.subscribe("t", { group: "g" }).receive()).attempt, 2);
});

test("another error after a stop, or an AbortError before one, counts", async (t) => {
  const broker = t.open();
  const stop = new AbortController();
  const options = { group: "g", retry: { minTimeout: 0 } };
  const { seen } = record(broker, "t", { ...options, signal: stop.signal }, ({ attempt }) => {
    if (attempt === 1) throw new DOMException("Its own deadline", "AbortError");
    return whenAborted(stop.signal, () => new Error("a bug"));
  });
  await broker.publish("t", 1);
  await until(() => seen.length === 2);
  stop.abort();
  await broker.drain();
  assertEquals((await take(broker.subscribe("t", options), 1))[0].attempt, 3);
});
