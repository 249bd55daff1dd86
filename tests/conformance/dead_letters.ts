import { assertEquals, assertRejects, assertStrictEquals } from "@std/assert";
import { range } from "../support/data.ts";
import { never, track, until } from "../support/waiting.ts";
import { AT_ONCE, fail, record, subscriptionStats, test } from "./harness.ts";

const ONCE = { maxAttempts: 1 };

async function listed(broker, filter?) {
  return (await broker.deadLetters.list(filter)).map(({ message }) => message.payload);
}

test("after its last attempt a message is a dead letter, and the rest move on", async (t) => {
  const broker = t.open();
  const thrown = new RangeError("poison");
  const { seen } = record(broker, "t", { name: "s", retry: AT_ONCE }, ({ payload }) => {
    if (payload === "bad") throw thrown;
  });
  const receipt = await broker.publish("t", "bad", { key: "k", headers: { a: "b" } });
  await broker.publish("t", "good");
  await broker.drain();
  assertEquals(seen, [...Array(5).fill("bad"), "good"]);
  const [{ error, ...letter }] = await broker.deadLetters.list();
  assertEquals(letter, {
    message: { ...receipt, key: "k", headers: { a: "b" }, payload: "bad" },
    subscription: "s",
    attempts: 5,
    failedAt: t.time.now,
  });
  assertEquals([error.name, error.message, error.stack], ["RangeError", "poison", thrown.stack]);
  assertStrictEquals(t.events("dead-letter")[0].letter.error, thrown);
  assertEquals((await broker.stats()).deadLetters, 1);
  assertEquals((await subscriptionStats(broker, "s")).deadLettered, 1);
});

test("a redriven letter can fail again, and no one else sees it twice", async (t) => {
  const broker = t.open();
  let broken = true;
  const attempts = [];
  record(broker, "t", { retry: { ...AT_ONCE, maxAttempts: 2 } }, ({ attempt }) => {
    attempts.push(attempt);
    if (broken) fail();
  });
  const other = record(broker, "t");
  await broker.publish("t", "x");
  await broker.drain();
  assertEquals(await broker.deadLetters.redrive(), 1);
  await broker.drain();
  assertEquals(await listed(broker), ["x"]);
  broken = false;
  const twice = [broker.deadLetters.redrive(), broker.deadLetters.redrive()];
  assertEquals(await Promise.all(twice), [1, 0]);
  await broker.drain();
  assertEquals([attempts, other.seen, await listed(broker)], [[1, 2, 1, 2, 1], ["x"], []]);
});

test("letters are filtered, limited and removed, oldest first", async (t) => {
  const broker = t.open();
  record(broker, "a", { name: "one" }, ({ deadLetter }) => deadLetter("no"));
  record(broker, "b", { name: "two" }, ({ deadLetter }) => deadLetter());
  const ids = [];
  for (const [n, topic] of [..."abab"].entries()) {
    ids.push((await broker.publish(topic, n)).id);
    await broker.drain();
  }
  assertEquals(await listed(broker, { limit: 3 }), [0, 1, 2]);
  assertEquals(await listed(broker, { topic: "b" }), [1, 3]);
  assertEquals(await listed(broker, { subscription: "one", limit: 1 }), [0]);
  assertEquals(await listed(broker, { id: ids[2], topic: "b" }), []);
  assertEquals((await broker.deadLetters.list())[0].error, "no");
  await assertRejects(() => broker.deadLetters.remove({ topics: "a" }), TypeError, '"topics"');
  assertEquals(await broker.deadLetters.remove({ id: ids[2] }), 1);
  assertEquals(await broker.deadLetters.remove(), 3);
});

test("redrive and remove take a limit, oldest first", async (t) => {
  const broker = t.open();
  const { redrive, remove } = broker.deadLetters;
  let broken = true;
  const { seen } = record(broker, ["a", "b"], {}, ({ deadLetter }) => broken && deadLetter());
  for (const [n, topic] of [..."aababab"].entries()) {
    await broker.publish(topic, n);
    await broker.drain();
  }
  broken = false;
  for (const call of [redrive, remove]) {
    await assertRejects(() => call({ limit: -1 }), RangeError, "limit must be");
    assertEquals(await call({ limit: 0 }), 0);
  }
  assertEquals(await redrive({ limit: 2 }), 2);
  await broker.drain();
  assertEquals(await remove({ topic: "b", limit: 2 }), 2);
  assertEquals([seen.slice(7), await listed(broker)], [[0, 1], [3, 5, 6]]);
  assertEquals(await redrive({ topic: "b", limit: 5 }), 1);
  await broker.drain();
  assertEquals([seen.slice(9), await remove({ limit: 5 })], [[6], 2]);
});

test("redrive and remove go on from page to page, up to their limit", "owner", async (t) => {
  const broker = t.open({ deadLetters: { capacity: Infinity }, onEvent() {} });
  let broken = true;
  const giveUp = ({ deadLetter }) => broken && deadLetter();
  const gone = record(broker, "gone", { order: "none" }, giveUp);
  const { seen } = record(broker, "t", { order: "none" }, giveUp);
  for (const topic of ["gone", "t"]) {
    await broker.publishAll(topic, range(1200));
    await broker.drain();
  }
  gone.subscription.unsubscribe();
  // Letters that fail again are not met a second time, and those that stay use none of the limit.
  assertEquals(await broker.deadLetters.redrive(), 1200);
  await broker.drain();
  broken = false;
  assertEquals(await broker.deadLetters.redrive({ limit: 1100 }), 1100);
  await broker.drain();
  assertEquals(seen.slice(2400), range(1100));
  assertEquals(await broker.deadLetters.remove({ limit: 1250 }), 1250);
  assertEquals(await listed(broker), range(50, 1150));
});

test("a letter stays until a subscription of its name has settled it", async (t) => {
  const broker = t.open();
  const first = record(broker, "t", { name: "s", retry: ONCE }, () => fail());
  await broker.publishAll("t", range(3));
  await broker.drain();
  first.subscription.unsubscribe();
  record(broker, "t", { name: "another" });
  assertEquals(await broker.deadLetters.redrive(), 0);
  const second = broker.subscribe("t", { name: "s" });
  assertEquals(await broker.deadLetters.redrive(), 3);
  assertEquals([(await second.receive()).payload, (await second.receive()).payload], [0, 1]);
  second.unsubscribe();
  assertEquals(await listed(broker), [1, 2]);
});

test("a full store holds the partition until a letter is removed", async (t) => {
  const broker = t.open({ deadLetters: { capacity: 2 } });
  const { seen } = record(broker, "t", { retry: ONCE }, () => fail());
  await broker.publishAll("t", range(4));
  await until(() => seen.length === 3), await t.quiet();
  assertEquals([seen, await listed(broker)], [[0, 1, 2], [0, 1]]);
  await broker.deadLetters.remove();
  await broker.drain();
  assertEquals(await listed(broker), [2, 3]);
});

test("a full store can be redriven without a deadlock", async (t) => {
  const broker = t.open({ deadLetters: { capacity: 1 } });
  let broken = true;
  const { seen } = record(broker, "t", { retry: ONCE }, () => broken && fail());
  await broker.publishAll("t", range(3));
  await until(() => seen.length === 2), await t.quiet();
  broken = false;
  await broker.deadLetters.redrive();
  await broker.drain();
  assertEquals([seen, await listed(broker)], [[0, 1, 0, 2], [1]]);
});

test("drop-oldest keeps the newest letters", async (t) => {
  const broker = t.open({ deadLetters: { capacity: 2, overflow: "drop-oldest" } });
  record(broker, "t", { retry: ONCE }, () => fail());
  await broker.publishAll("t", range(5));
  await broker.drain();
  assertEquals(await listed(broker), [3, 4]);
});

test("a redriven letter that is abandoned is still held", async (t) => {
  const broker = t.open();
  const { seen } = record(broker, "t", { retry: ONCE }, () => seen.length > 1 ? never() : fail());
  await broker.publish("t", 1);
  await broker.drain();
  await broker.deadLetters.redrive();
  await until(() => seen.length === 2);
  assertEquals((await broker.close({ timeout: 0 })).deadLetters, 1);
});

test("a listener that throws or rejects breaks nothing", async (t) => {
  let calls = 0;
  const broker = t.open({ onEvent: () => calls++ % 2 ? fail() : Promise.reject(new Error()) });
  record(broker, "t", { retry: AT_ONCE }, () => fail());
  await broker.publishAll("t", [1, 2]);
  await broker.drain();
  assertEquals([await listed(broker), calls], [[1, 2], 10]);
});

test("drop-oldest makes room from a letter whose redrive is given up", async (t) => {
  const broker = t.open({ deadLetters: { capacity: 1, overflow: "drop-oldest" } });
  const first = broker.subscribe("a", { name: "first" });
  await broker.publish("a", 1);
  (await first.receive()).deadLetter();
  await broker.deadLetters.redrive();
  broker.subscribe("b", ({ deadLetter }) => deadLetter());
  await broker.publish("b", 2);
  await t.quiet();
  first.unsubscribe();
  await broker.drain();
  assertEquals((await broker.deadLetters.list()).map(({ message }) => message.payload), [2]);
});

test("a letter reaches a pattern whose topic has been forgotten", "owner", async (t) => {
  const broker = t.open({ maxTopics: 1 });
  const { seen } = record(broker, { match: "r.*" }, {}, ({ deadLetter }) => deadLetter());
  await broker.publish("r.1", 1);
  await broker.drain();
  await broker.publish("other", 2);
  assertEquals(await broker.deadLetters.redrive(), 1);
  await broker.drain();
  assertEquals(seen, [1, 1]);
});

test("letters given just before an unsubscribe are all stored", async (t) => {
  const broker = t.open({ defaults: { partitions: 4 } });
  const subscription = broker.subscribe("t", { ack: "manual" });
  await broker.publishAll("t", range(4));
  const messages = [];
  while (messages.length < 4) messages.push(await subscription.receive());
  for (const message of messages) assertEquals(message.deadLetter(), true);
  subscription.unsubscribe();
  await broker.drain();
  assertEquals((await listed(broker)).sort(), range(4));
});

test("letters that handlers give after an unsubscribe are all stored", async (t) => {
  const broker = t.open({ defaults: { partitions: 4 } });
  const gate = Promise.withResolvers();
  const { seen, subscription } = record(broker, "t", {}, async ({ deadLetter }) => {
    await gate.promise;
    deadLetter();
  });
  await broker.publishAll("t", range(4));
  await until(() => seen.length === 4);
  subscription.unsubscribe();
  gate.resolve();
  await broker.drain();
  assertEquals((await listed(broker)).sort(), range(4));
});

test("a redriven letter that fails again just before close is not abandoned", async (t) => {
  const broker = t.open({ deadLetters: { capacity: 1, overflow: "drop-oldest" } });
  const read = (topic) => broker.subscribe(topic, { ack: "manual" })[Symbol.asyncIterator]();
  const [redriven, other] = [read("a"), read("b")];
  await broker.publish("a", 1);
  await broker.publish("b", 2);
  (await redriven.next()).value.deadLetter();
  await until(async () => await broker.deadLetters.redrive() === 1);
  const [again, fresh] = [(await redriven.next()).value, (await other.next()).value];
  // The store is full, so the second letter is still behind the first when the broker closes.
  fresh.deadLetter();
  again.deadLetter();
  assertEquals((await broker.close({ timeout: 0 })).abandoned, 1);
});

test("a redriven letter is unsettled while isRetriable runs", "owner", async (t) => {
  const broker = t.open();
  const asked = [];
  const isRetriable = () => asked.push(subscriptionStats(broker, "s")) > 1;
  const options = { name: "s", retry: { ...AT_ONCE, isRetriable } };
  record(broker, "t", options, ({ attempt }) => attempt === 1 && fail());
  await broker.publish("t", 0);
  await broker.drain();
  assertEquals(await broker.deadLetters.redrive(), 1);
  await broker.drain();
  assertEquals((await Promise.all(asked)).map(({ lag }) => lag), [1, 1]);
});

test("a drain waits for the loop that has emptied a redriven batch", "owner", async (t) => {
  const broker = t.open();
  const subscription = broker.subscribe("t");
  const batches = subscription.batches({ size: 10 });
  await broker.publish("t", 0);
  (await batches.next()).value.deadLetter();
  await broker.deadLetters.redrive();
  (await batches.next()).value[0].deadLetter();
  await t.quiet();
  const drained = track(subscription.drain());
  await t.quiet();
  assertEquals(drained.state, "pending");
  batches.next();
  await drained.promise;
});

test("a call on many letters finishes, though close does not wait", "owner", async (t) => {
  const broker = t.open({ onEvent() {} });
  broker.subscribe("t", ({ deadLetter }) => deadLetter("no"));
  await broker.publishAll("t", range(2100));
  await broker.drain();
  const removed = broker.deadLetters.remove();
  assertEquals([(await broker.close({ timeout: 0 })).deadLetters, await removed], [0, 2100]);
});
