import { select } from "@sluice/broker";
import { assert, assertEquals, assertThrows } from "@std/assert";
import { range } from "../support/data.ts";
import { never, track, until } from "../support/waiting.ts";
import { AT_ONCE, fail, record, test } from "./harness.ts";

const firstLetter = (text) => text[0];

test("a key picks its partition as Kafka does, and no key takes turns", async (t) => {
  const broker = t.open({ topics: { keyed: { partitions: 1000 }, t: { partitions: 3 } } });
  // The murmur2 values that Apache Kafka's own tests expect.
  const hashes = {
    "21": -973932308,
    "foobar": -790332482,
    "a-little-bit-long-string": -985981536,
    "a-little-bit-longer-string": -1486304829,
    "lkjh234lh9fiuh90y23oiuhsafujhadof229phr9h19h89h8": -58897971,
    "abc": 479470107,
  };
  for (const [key, hash] of Object.entries(hashes)) {
    assertEquals((await broker.publish("keyed", 0, { key })).partition, (hash & 0x7fffffff) % 1000);
  }
  const receipts = await Promise.all(range(5).map((n) => broker.publish("t", n)));
  assertEquals(receipts.map(({ partition }) => partition), [0, 1, 2, 0, 1]);
});

test("a blocked partition does not hold another back", async (t) => {
  const broker = t.open({ defaults: { partitions: 2, capacity: 2 } });
  const { seen } = record(broker, "t", {}, ({ partition }) => partition === 0 && never());
  const [zero, one] = [{ key: "21" }, { key: "abc" }];
  const stuck = range(3).map(() => track(broker.publish("t", "zero", zero)));
  for (const n of range(6)) assertEquals((await broker.publish("t", n, one)).partition, 1);
  await until(() => seen.length === 7);
  assertEquals(stuck.map(({ state }) => state), ["resolved", "resolved", "pending"]);
});

test("handlers run one per partition, up to concurrency", async (t) => {
  const broker = t.open({ defaults: { partitions: 4 } });
  const [wide, narrow] = [{}, { concurrency: 2 }].map((limit) => record(broker, "t", limit, never));
  const byKey = record(broker, "t", { order: "key" }, never);
  await broker.publishAll("t", range(40));
  const counts = () => [wide, narrow, byKey].map(({ seen }) => seen.length);
  await until(() => counts().reduce((a, b) => a + b) >= 22), await t.quiet();
  assertEquals(counts(), [4, 2, 16]);
  assertThrows(() => record(broker, "t", { concurrency: 5 }), RangeError, 'order: "key"');
});

test("a key that backs off delays no other", async (t) => {
  const broker = t.open();
  const { seen, subscription } = record(
    broker,
    "t",
    { order: "key", concurrency: 1 },
    (message) => {
      if (message.payload === "a1" && message.attempt < 3) fail();
    },
  );
  await broker.publishAll("t", ["b1", "a1", "a2", "b2", "a3", "c1"], { key: firstLetter });
  await until(() => seen.length === 4), await t.quiet();
  assertEquals([seen.toSorted(), subscription.lastProcessedOffset], [["a1", "b1", "b2", "c1"], 0]);
  await t.fastForward(() => seen.length === 8);
  assertEquals(seen.slice(4), ["a1", "a1", "a2", "a3"]);
  await until(() => subscription.lastProcessedOffset === 5);
});

test("each key keeps its order through retries and partitions", async (t) => {
  const broker = t.open({ defaults: { partitions: 3, capacity: 50 } });
  const done = [];
  broker.subscribe("t", async ({ payload, attempt }) => {
    if (payload % 3 === 0) await new Promise(setImmediate);
    if (payload % 7 === 0 && attempt < 3) fail();
    done.push(payload);
  }, { order: "key", retry: AT_ONCE });
  const key = (n) => n % 2 ? "hot" : `k${n % 20}`;
  await broker.publishAll("t", range(300), { key });
  await broker.drain();
  assertEquals(Map.groupBy(done, key), Map.groupBy(range(300), key));
  assert(done.some((n, i) => n !== i));
});

test("what a group settled beyond its position does not come again", "owner", async (t) => {
  const broker = t.open();
  const options = { group: "g", order: "key" };
  const first = record(broker, "t", options, ({ key }) => key === "a" && fail());
  await broker.publishAll("t", ["a1", "b1", "a2", "b2"], { key: firstLetter });
  await until(() => first.seen.length === 3);
  first.subscription.unsubscribe();
  assertThrows(() => broker.subscribe("t", { group: "g" }), TypeError, "must agree");
  const second = record(broker, "t", options);
  await t.fastForward(() => second.seen.length === 2);
  await broker.drain();
  assertEquals(second.seen, ["a1", "a2"]);
});

test(
  "thousands of members that wait in select each get a key, oldest first",
  "owner",
  async (t) => {
    const broker = t.open();
    const picks = range(5000).map(() => {
      return select({ member: broker.subscribe("t", { group: "g", order: "key" }) });
    });
    await broker.publishAll("t", range(5000), { key: String });
    assertEquals((await Promise.all(picks)).map(({ value }) => value.payload), range(5000));
  },
);
