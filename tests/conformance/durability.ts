import { BrokerClosedError, InvalidPayloadError } from "@sluice/broker";
import { assertEquals, assertRejects } from "@std/assert";
import { range } from "../support/data.ts";
import { never, until } from "../support/waiting.ts";
import { AT_ONCE, fail, payloads, record, take, test, topicStats } from "./harness.ts";

test("topics, history, positions and letters outlive the broker", "durable", async (t) => {
  const first = t.open({ topics: { t: { retention: { messages: 4 } } } });
  const member = first.subscribe("t", { group: "g" });
  const receipts = await Promise.all(range(5).map((n) => first.publish("t", n, { key: "k" })));
  (await member.receive()).deadLetter({ toString: () => "as text" });
  await take(member, 1);
  assertEquals(await first.close(), { abandoned: 0, deadLetters: 1 });

  const second = t.open();
  const { subscriptions: [{ name, members, lag }] } = await topicStats(second);
  assertEquals([name, members, lag], ["g", 0, 3]);
  const replay = second.subscribe("t", { from: { after: receipts[0].id }, until: "end" });
  const history = await take(replay, 4);
  assertEquals(history.map(({ id }) => id), receipts.slice(1).map(({ id }) => id));
  const [{ error, message }] = await second.deadLetters.list();
  assertEquals([error, message.payload], ["as text", 0]);
  const { seen } = record(second, "t", { group: "g" });
  await second.drain();
  await second.deadLetters.redrive();
  assertEquals((await second.publish("t", 5)).offset, 5);
  assertEquals(await second.close(), { abandoned: 0, deadLetters: 0 });
  assertEquals(seen, [2, 3, 4, 0, 5]);
});

test("a stored group holds publishers back, and a subscription does not", "durable", async (t) => {
  const first = t.open({ defaults: { capacity: 2 } });
  const reader = first.subscribe("plain");
  first.subscribe("grouped", { group: "g" });
  for (const topic of ["plain", "grouped"]) await first.publishAll(topic, range(2));
  assertEquals((await first.close()).abandoned, 2);
  await assertRejects(() => reader.receive(), BrokerClosedError);
  await assertRejects(() => first.stats(), BrokerClosedError);
  await assertRejects(() => first.deadLetters.list(), BrokerClosedError);

  const second = t.open();
  await second.publishAll("plain", range(5));
  await assertRejects(() => second.publish("grouped", 2, { wait: false }), Error, '"g"');
  await second.deleteGroup("g");
  await second.close();
  assertEquals((await t.open().publish("grouped", 2, { wait: false })).offset, 2);
});

test("spent attempts outlive the broker, and a close spends none", "durable", async (t) => {
  const first = t.open();
  const options = { group: "g", retry: AT_ONCE };
  const { seen } = record(first, "t", options, ({ attempt }) => attempt < 3 ? fail() : never());
  await first.publish("t", 1);
  await until(() => seen.length === 3);
  assertEquals((await first.close({ timeout: 0 })).abandoned, 0);
  assertEquals((await t.open().subscribe("t", options).receive()).attempt, 3);
});

test("another partition count fails, and other options are replaced", "durable", async (t) => {
  const first = t.open({ defaults: { partitions: 2, capacity: 1 } });
  first.subscribe("t", { group: "g" });
  await first.publish("t", 0, { key: "k" });
  await first.close();
  const second = t.open({ defaults: { partitions: 3 } });
  await assertRejects(() => second.publish("t", 1), RangeError, "it has 2");
  await assertRejects(() => second.subscribe("t").ready, RangeError, "it has 2");
  await second.close();
  const third = t.open({ defaults: { capacity: 2 } });
  await third.publish("t", 1, { key: "k", wait: false });
  assertEquals(payloads(await take(third.subscribe("t", { group: "g" }), 2)), [0, 1]);
});

test("a later broker's defaults and maxTopics do not undo createTopic", "durable", async (t) => {
  const options = { maxTopics: 1, defaults: { partitions: 3, retention: { messages: 0 } } };
  const first = t.open({ ...options, maxTopics: 2 });
  await first.createTopic("t", { partitions: 1, retention: { messages: 9 } });
  await first.createTopic("bare", { partitions: 2 });
  await first.publishAll("t", range(5));
  await first.close();
  const second = t.open(options);
  for (const topic of ["bare", "t", "bare", "t"]) await second.publish(topic, 5), await t.quiet();
  assertEquals((await topicStats(second)).partitions, [{ start: 0, end: 7 }]);
  await second.close();
  assertEquals((await topicStats(t.open(), "bare")).partitions.length, 2);
});

test("a group that is founded beside a pending publish keeps its start", "durable", async (t) => {
  const first = t.open({ defaults: { retention: {} } });
  await first.publish("a", "old");
  first.publish("b", "old");
  first.subscribe(["a", "b"], { group: "g" }).unsubscribe();
  await first.close();
  const second = t.open();
  const { seen } = record(second, ["a", "b"], { group: "g" });
  await second.publish("a", "new");
  await second.drain();
  assertEquals(seen, ["new"]);
});

test("a deleted topic stays deleted", "durable", async (t) => {
  const first = t.open({ defaults: { retention: {} } });
  first.subscribe("t", { group: "g" });
  await first.publish("t", 1);
  await first.close();
  const second = t.open();
  await second.deleteTopic("t");
  await second.close();
  assertEquals((await t.open().stats()).topics, []);
});

test("maxTopics never forgets stored history", "durable", async (t) => {
  const broker = t.open({ maxTopics: 2, defaults: { retention: {} } });
  for (const topic of "abcd") await broker.publish(topic, topic), await t.quiet();
  assertEquals((await broker.subscribe("a", { from: "earliest" }).receive()).payload, "a");
});

test("a payload is stored as it was at the call, or refused", "durable", async (t) => {
  const broker = t.open();
  const subscription = broker.subscribe("t");
  const payload = { at: new Date(5), tags: new Set([1n]), bytes: Uint8Array.of(0, 255) };
  const published = broker.publish("t", payload);
  const expected = structuredClone(payload);
  payload.tags.clear();
  const bad = () => broker.publish("t", { a: [() => {}] });
  await assertRejects(bad, InvalidPayloadError, '"a.0"');
  await published;
  assertEquals((await broker.publish("t", 1)).offset, 1);
  assertEquals((await subscription.receive()).payload, expected);
});

test("what a codec cannot decode becomes a dead letter with its bytes", "durable", async (t) => {
  const codec = {
    encode: (n) => n < 0 ? fail("negative") : n > 255 ? "text" : Uint8Array.of(n),
    decode: ([n]) => n === 13 ? fail("unlucky") : n,
  };
  const broker = t.open({}, { codec });
  const { seen } = record(broker, "t", { group: "g" });
  await broker.publishAll("t", [12, 13, 14]);
  await assertRejects(() => broker.publish("t", -1), InvalidPayloadError, "negative");
  await assertRejects(() => broker.publish("t", 256), TypeError, "Uint8Array");
  await broker.drain();
  await broker.deadLetters.redrive();
  await broker.drain();
  const [{ message, error, attempts }] = await broker.deadLetters.list();
  assertEquals([seen, message.payload, attempts], [[12, 14], Uint8Array.of(13), 0]);
  assertEquals(/unlucky/.test(error.message), true);
});

/** Each passes every payload that it reads to `note`. */
const READERS = {
  "a handler": (broker, note) => broker.subscribe("t", ({ payload }) => note(payload)),
  "a loop": async (broker, note) => {
    for await (const { payload } of broker.subscribe("t")) note(payload);
  },
  "a loop of batches": async (broker, note) => {
    for await (const batch of broker.subscribe("t").batches({ size: 4 })) {
      for (const { payload } of batch) note(payload);
    }
  },
};

for (const [reader, read] of Object.entries(READERS)) {
  test(`what cannot be cloned for ${reader} becomes a dead letter`, "durable", async (t) => {
    const codec = {
      encode: (n) => Uint8Array.of(n),
      decode: ([n]) => n === 13 ? { method() {} } : n,
    };
    const broker = t.open({ defaults: { clone: true } }, { codec });
    const seen = [];
    read(broker, (payload) => seen.push(payload));
    await broker.publishAll("t", range(6, 10));
    await broker.drain();
    assertEquals(await broker.deadLetters.redrive(), 1);
    await broker.drain();
    const letters = await broker.deadLetters.list();
    assertEquals(seen, [10, 11, 12, 14, 15]);
    assertEquals(letters.map(({ message }) => message.payload), [Uint8Array.of(13)]);
  });
}
