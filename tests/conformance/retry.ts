import { assert, assertEquals, assertThrows } from "@std/assert";
import { range, seedMathRandom } from "../support/data.ts";
import { never, track, until } from "../support/waiting.ts";
import { AT_ONCE, fail, record, subscriptionStats, test } from "./harness.ts";

const delays = (t) => t.events("retry").map(({ delay }) => delay);

test("a failed message is retried in place, for that subscription alone", async (t) => {
  const broker = t.open();
  const ids = new Set();
  const flaky = record(broker, "t", { name: "s" }, ({ id, payload, attempt }) => {
    if (payload === "A") ids.add(id);
    if (payload === "A" && attempt < 3) fail();
  });
  const healthy = record(broker, "t");
  await broker.publishAll("t", [..."ABC"]);
  await until(() => healthy.seen.length === 3 && flaky.seen.length === 1);
  await t.fastForward(() => flaky.seen.length === 5);
  assertEquals([flaky.seen.join(""), healthy.seen.join(""), ids.size], ["AAABC", "ABC", 1]);
  assertEquals((await subscriptionStats(broker, "s")).retried, 2);
  const [{ subscription, message, error }] = t.events("retry");
  assertEquals([subscription, message.payload, error.message], ["s", "A", "boom"]);
});

test("backoff grows to its cap, and never ends early", async (t) => {
  const broker = t.open();
  const retry = { minTimeout: 100, multiplier: 3, maxTimeout: 1000, jitter: 0 };
  const { seen } = record(broker, "t", { retry }, () => fail());
  await broker.publish("t", 1);
  for (const [n, delay] of [100, 300, 900, 1000].entries()) {
    await until(() => delays(t).length === n + 1);
    t.time.tick(delay - 1), await t.quiet();
    assertEquals([seen.length, delays(t)[n]], [n + 1, delay]);
    t.time.tick(1);
  }
  await until(() => t.events("dead-letter").length === 1);
  assertEquals(seen.length, 5);
});

test("jitter takes up to a fifth off, and attempt 2,000 still waits the cap", async (t) => {
  using _ = seedMathRandom(2);
  const broker = t.open();
  const { seen } = record(broker, "t", { retry: { maxAttempts: Infinity } }, () => fail());
  await broker.publish("t", 1);
  await until(() => seen.length === 1);
  while (seen.length < 2000) await new Promise(setImmediate), t.time.next();
  const capped = delays(t).slice(10);
  assert(capped.every((delay) => delay > 24_000 && delay <= 30_000));
  assert(Math.min(...capped) < 24_100 && Math.max(...capped) > 29_900);
});

test("nack's delay replaces the backoff, however long, and NaN is refused", async (t) => {
  const broker = t.open();
  const subscription = broker.subscribe("t");
  await broker.publish("t", 1);
  const first = await subscription.receive();
  assertThrows(() => first.nack("why", { delay: NaN }), RangeError, "delay must be");
  const days = 40 * 864e5;
  assert(first.nack("why", { delay: days }));
  const second = track(subscription.receive());
  await t.quiet(), t.time.tick(days - 1), await t.quiet();
  assertEquals(second.state, "pending");
  t.time.tick(1);
  assertEquals((await second.promise).attempt, 2);
  second.value.nack("why", { delay: Infinity });
  const third = track(subscription.receive());
  await t.quiet(), t.time.tick(days), await t.quiet();
  assertEquals(third.state, "pending");
});

test("isRetriable can dead-letter at once, and one that throws is reported", async (t) => {
  const broker = t.open();
  const isRetriable = ({ message }) => message === "odd" ? fail("bug") : message !== "fatal";
  const retry = { ...AT_ONCE, maxAttempts: 2, isRetriable };
  const { seen } = record(broker, "t", { retry }, ({ payload }) => fail(payload));
  await broker.publishAll("t", ["fatal", "passing", "odd"]);
  await broker.drain();
  assertEquals(seen, ["fatal", "passing", "passing", "odd", "odd"]);
  assertEquals((await t.errors(1))[0].error.cause.message, "bug");
});

test("an attempt that times out is aborted and retried, and its ack is stale", async (t) => {
  const broker = t.open();
  const messages = [];
  broker.subscribe("t", (message) => messages.push(message) === 1 && never(), {
    ackTimeout: 500,
    retry: { jitter: 0 },
  });
  await broker.publish("t", 1);
  await until(() => messages.length === 1);
  t.time.tick(499);
  assertEquals(messages[0].signal.aborted, false);
  t.time.tick(1), await t.quiet();
  assertEquals([messages[0].signal.reason.name, messages[0].ack()], ["TimeoutError", false]);
  assertEquals([messages.length, t.events("retry")[0].error.name], [1, "TimeoutError"]);
  t.time.tick(100);
  await broker.drain();
  assertEquals(messages.map(({ attempt }) => attempt), [1, 2]);
});

test("a message that backs off holds no concurrency slot", async (t) => {
  const broker = t.open({ defaults: { partitions: 2 } });
  const { seen } = record(broker, "t", { concurrency: 1 }, ({ payload }) => payload || fail());
  await broker.publish("t", 0);
  await until(() => delays(t).length === 1);
  await broker.publishAll("t", range(3, 1));
  await until(() => seen.length === 3);
  assertEquals(seen, [0, 1, 3]);
});

test("the default maxTimeout rises to a longer minTimeout", async (t) => {
  const broker = t.open();
  const hour = 3_600_000;
  record(broker, "t", { retry: { minTimeout: hour, jitter: 0 } }, () => fail());
  await broker.publish("t", 1);
  await until(() => delays(t).length === 1);
  t.time.tick(hour);
  await until(() => delays(t).length === 2);
  assertEquals(delays(t), [hour, hour]);
});

test("a new member waits for what is left of a backoff", "owner", async (t) => {
  const broker = t.open();
  const first = broker.subscribe("t", { group: "g" });
  await broker.publish("t", 1);
  (await first.receive()).nack("why", { delay: 10_000 });
  first.unsubscribe();
  t.time.tick(6000);
  const { seen } = record(broker, "t", { group: "g" });
  await t.quiet();
  t.time.tick(3999);
  await t.quiet();
  assertEquals(seen, []);
  t.time.tick(1);
  await t.quiet();
  assertEquals(seen, [1]);
});
