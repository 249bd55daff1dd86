import { OffsetOutOfRangeError } from "@sluice/broker";
import { assertEquals, assertRejects, assertThrows } from "@std/assert";
import { range } from "../support/data.ts";
import { track, turn, until } from "../support/waiting.ts";
import { payloads, record, take, test, topicStats } from "./harness.ts";

async function replay(broker, from, options = {}) {
  return payloads(await Array.fromAsync(broker.subscribe("t", { from, until: "end", ...options })));
}

test("replay joins the live messages with no gap and no duplicate", async (t) => {
  const broker = t.open({ defaults: { retention: { messages: 100 }, capacity: 10 } });
  await broker.publishAll("t", range(100));
  const { seen } = record(broker, "t", { from: "earliest" }, turn);
  await broker.publishAll("t", range(100, 100));
  await broker.drain();
  assertEquals(seen, range(200));
});

test("from takes an offset or an id, within the history that is kept", async (t) => {
  const broker = t.open({ defaults: { retention: { messages: 3 } } });
  const ids = (await Promise.all(range(6).map((n) => broker.publish("t", n)))).map(({ id }) => id);
  await until(async () => (await topicStats(broker)).held === 3);
  assertEquals(await replay(broker, "earliest"), [3, 4, 5]);
  assertEquals(await replay(broker, "latest"), []);
  assertEquals([await replay(broker, 4), await replay(broker, 6)], [[4, 5], []]);
  assertEquals(await replay(broker, { after: ids[2] }), [3, 4, 5]);
  assertEquals(await replay(broker, { after: ids[5] }), []);
  for (const from of [2, 7, { after: ids[1] }, { after: "nonsense" }]) {
    const error = await assertRejects(() => replay(broker, from), OffsetOutOfRangeError);
    assertEquals([error.topic, error.partition, error.start, error.end], ["t", 0, 3, 6]);
    assertEquals(await replay(broker, from, { slow: "skip" }), [3, 4, 5]);
  }
  assertEquals((await broker.subscribe("t", { from: 1, slow: "skip" }).receive()).skipped, 2);
});

test("an id from before a topic was deleted is out of range", async (t) => {
  const broker = t.open({ defaults: { retention: {} } });
  const { id } = await broker.publish("t", "old");
  await broker.deleteTopic("t");
  await broker.publishAll("t", ["new", "newer"]);
  await assertRejects(() => replay(broker, { after: id }), OffsetOutOfRangeError);
});

test("a failed subscription tells everyone who asks, and leaves no group", async (t) => {
  const broker = t.open({ topics: { t: { retention: {} } } });
  const reader = broker.subscribe("t", { from: 5, group: "g" });
  for (const ask of [reader.ready, reader.finished, reader.receive(), reader.drain()].map(track)) {
    await assertRejects(() => ask.promise, OffsetOutOfRangeError);
  }
  assertEquals((await topicStats(broker)).subscriptions, []);
  record(broker, "plain", { from: "earliest", name: "s" });
  const [{ subscription, error }] = await t.errors(1);
  assertEquals([subscription, /keeps no history/.test(error.message)], ["s", true]);
});

test("history is kept by age, and found by date", "owner", async (t) => {
  const broker = t.open({ defaults: { retention: { age: 2500 } } });
  const start = t.time.now;
  for (const n of range(4)) await broker.publish("t", n), t.time.tick(1000);
  assertEquals(await replay(broker, "earliest"), [2, 3]);
  assertEquals(await replay(broker, new Date(start + 3000)), [3]);
  assertEquals(await replay(broker, new Date(0)), [2, 3]);
  assertEquals(await replay(broker, new Date(start + 1e6)), []);
  t.time.tick(2000);
  assertEquals((await topicStats(broker)).partitions, [{ start: 4, end: 4 }]);
});

test("retention never removes an unacknowledged message, and adds to capacity", async (t) => {
  const broker = t.open({ defaults: { capacity: 2, retention: { messages: 3, age: 1e6 } } });
  const subscription = broker.subscribe("t");
  const all = track(broker.publishAll("t", range(6)));
  await until(async () => (await topicStats(broker)).published === 5);
  t.time.tick(1e7), await t.quiet();
  assertEquals([all.state, (await topicStats(broker)).held], ["pending", 5]);
  assertEquals(payloads(await take(subscription, 6)), range(6));
});

test('until: "end" stops where each partition stood, even an empty one', async (t) => {
  const broker = t.open({ defaults: { partitions: 3, retention: {} } });
  await broker.publishAll("t", ["a", "b"]);
  const subscription = broker.subscribe("t", { from: "earliest", until: "end" });
  const seen = [];
  for await (const { payload } of subscription) {
    seen.push(payload);
    await broker.publishAll("t", range(3));
  }
  assertEquals(seen.sort(), ["a", "b"]);
  assertThrows(() => broker.subscribe("t", { from: 0 }), TypeError, "single partition");
});

test('until: "end" counts un-awaited publishes, and leaves the rest to the group', async (t) => {
  const broker = t.open();
  broker.subscribe("t", { group: "g" }).unsubscribe();
  broker.publish("t", 1), broker.publish("t", 2);
  const first = record(broker, "t", { group: "g", until: "end" });
  broker.publish("t", 3);
  await first.subscription.finished;
  const next = await broker.subscribe("t", { group: "g" }).receive();
  assertEquals([first.seen, next.payload, next.attempt], [[1, 2], 3, 1]);
});

test('a date in the future means "latest"', async (t) => {
  const broker = t.open({ defaults: { retention: {} } });
  await broker.publish("t", "before");
  const subscription = broker.subscribe("t", { from: new Date(t.time.now + 3_600_000) });
  await subscription.ready;
  await broker.publish("t", "next");
  assertEquals((await subscription.receive()).payload, "next");
});

test("an id finds its place after later thousands have been published", "owner", async (t) => {
  const broker = t.open({ defaults: { retention: {} } });
  await broker.publishAll("t", range(1999));
  const { id } = await broker.publish("t", 1999);
  await broker.publishAll("t", [2000, 2001]);
  assertEquals(await replay(broker, { after: id }), [2000, 2001]);
});

test("turning retention on does not bring back what was acknowledged", "owner", async (t) => {
  const broker = t.open();
  const subscription = broker.subscribe("t");
  await broker.publishAll("t", range(4));
  await take(subscription, 3);
  await broker.createTopic("t", { retention: {} });
  assertEquals(await replay(broker, "earliest"), [3]);
});
