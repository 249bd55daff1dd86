// Publishing with an `idempotencyKey`.

import { BrokerClosedError, InvalidPayloadError, TopicFullError } from "@sluice/broker";
import { assertEquals, assertRejects, assertThrows } from "@std/assert";
import { ODD_NAMES, range } from "../support/data.ts";
import { track, until } from "../support/waiting.ts";
import { DAY, HOUR, payloads, record, take, test, topicStats } from "./harness.ts";

const duplicateOf = (receipt) => ({ ...receipt, duplicate: true });

async function isRepeat(broker, idempotencyKey, topic = "t") {
  return (await broker.publish(topic, idempotencyKey, { idempotencyKey })).duplicate === true;
}

test("a repeat of an idempotency key stores nothing, and gets the first receipt", async (t) => {
  const broker = t.open({ defaults: { partitions: 4 } });
  const subscription = broker.subscribe("t");
  const publish = (payload) => broker.publish("t", payload, { idempotencyKey: "a", key: payload });
  const [first, racing] = await Promise.all([publish("first"), publish("racing")]);
  assertEquals([racing, await publish("unread")], [duplicateOf(first), duplicateOf(first)]);
  const [message] = await take(subscription, 1);
  assertEquals([message.payload, message.id], ["first", first.id]);
  await until(async () => (await topicStats(broker)).held === 0);
  await t.pass(HOUR);
  assertEquals(await publish("consumed"), duplicateOf(first));
  const { published, held } = await topicStats(broker);
  assertEquals([published, held], [1, 0]);

  const plain = await broker.publish("t", "plain");
  for (const receipt of [first, plain]) {
    assertEquals(Object.keys(receipt).sort(), ["id", "offset", "partition", "timestamp", "topic"]);
  }
  const long = "x".repeat(5000);
  const odd = ["*", ">", "a.b", "a~b", " a", "A", "a\0", "a\r\nb", "\ud800", "\ud801"];
  const keys = [...ODD_NAMES, ...odd, `${long}1`, `${long}2`];
  for (const expected of [false, true]) {
    const repeats = await Promise.all(["a", ...keys].map((key) => isRepeat(broker, key, "unread")));
    assertEquals(repeats, Array(keys.length + 1).fill(expected));
  }
  await broker.deleteTopic("t");
  assertEquals(await isRepeat(broker, "a"), false);
});

test("publishAll takes a function for idempotency keys, and counts repeats", async (t) => {
  const broker = t.open({ defaults: { capacity: 2 } });
  const { seen } = record(broker, "t");
  const options = { idempotencyKey: (text) => text === "free" ? undefined : text[0] };
  await broker.publish("t", "a0", { idempotencyKey: "a" });
  const texts = ["a1", "b1", "free", "b2", "c1", "free", "d1", "c2", "e1", "a2"];
  assertEquals(await broker.publishAll("t", texts, options), 10);
  assertEquals(await broker.publishAll("t", ["e2", "d2"], options), 2);
  const all = (idempotencyKey) => () => broker.publishAll("t", ["z"], { idempotencyKey });
  await assertRejects(all("k"), TypeError, "idempotencyKey must be a function");
  await assertRejects(all(() => ""), TypeError, "what idempotencyKey() returns");
  for (const key of ["", 1, null]) {
    await assertRejects(() => isRepeat(broker, key), TypeError, "idempotencyKey must be");
  }
  await broker.drain();
  assertEquals(seen, ["a0", "b1", "free", "c1", "free", "d1", "e1"]);
});

test("idempotency keys are forgotten by age and by number, oldest first", async (t) => {
  for (const idempotency of [{ age: 0 }, { age: NaN }, { keys: 0 }, { keys: 1.5 }]) {
    const text = `idempotency.${Object.keys(idempotency)} must be`;
    assertThrows(() => t.open({ defaults: { idempotency } }), RangeError, text);
  }
  const broker = t.open({ topics: { brief: { idempotency: { age: HOUR } } } });
  await broker.createTopic("few", { idempotency: { keys: 3 } });
  const repeats = async (topic, keys) => {
    const found = [];
    for (const key of keys) found.push(await isRepeat(broker, key, topic));
    return found;
  };
  // A repeat makes a key no younger.
  assertEquals(await repeats("few", "abcad"), [false, false, false, true, false]);
  assertEquals(await repeats("few", "bcda"), [true, true, true, false]);

  await repeats("t", "a"), await repeats("brief", "a");
  await t.pass(HOUR - 1);
  assertEquals(await repeats("brief", "ab"), [true, false]);
  await t.pass(2);
  assertEquals(await repeats("brief", "aab"), [false, true, true]);
  await t.pass(DAY - HOUR - 2);
  assertEquals(await repeats("t", "a"), [true]);
  await t.pass(2);
  assertEquals(await repeats("t", "aa"), [false, true]);
});

test("an idempotency key holds through restarts and across brokers", "durable", async (t) => {
  const first = t.open({ topics: { t: { idempotency: { age: 3 * DAY } } } });
  const receipt = await first.publish("t", "first", { idempotencyKey: "a" });
  await first.close();
  t.time.tick(2 * DAY);
  const brokers = range(t.is("shared") ? 3 : 1).map(() => t.open());
  const { seen, subscription } = record(brokers[0], "t");
  await subscription.ready;
  const everywhere = (idempotencyKey) =>
    Promise.all(brokers.map((broker) => broker.publish("t", idempotencyKey, { idempotencyKey })));
  assertEquals(await everywhere("a"), brokers.map(() => duplicateOf(receipt)));
  for (const receipts of await Promise.all([..."bcd"].map(everywhere))) {
    const [original, ...rest] = receipts.sort((a, b) => !!a.duplicate - !!b.duplicate);
    assertEquals([original.duplicate, rest], [undefined, rest.map(() => duplicateOf(original))]);
  }
  await brokers[0].drain();
  assertEquals(seen.sort(), ["b", "c", "d"]);
  await t.pass(DAY + 1);
  assertEquals([await isRepeat(brokers[0], "a"), await isRepeat(brokers[0], "b")], [false, true]);
});

test("a publish that is rejected uses up no idempotency key", async (t) => {
  const validate = (value) => value === "bad" ? { issues: [{ message: "is bad" }] } : { value };
  const schema = { "~standard": { version: 1, vendor: "test", validate } };
  const broker = t.open({ defaults: { capacity: 1, schema } });
  const publish = (payload, options = {}) =>
    broker.publish("t", payload, { idempotencyKey: "a", ...options });
  const subscription = broker.subscribe("t");
  const filler = await publish("fills it", { idempotencyKey: "filler" });
  await assertRejects(() => publish("bad"), InvalidPayloadError);
  await assertRejects(() => publish("no room", { wait: false }), TopicFullError);
  const stop = new AbortController();
  const withdrawn = publish("withdrawn", { signal: stop.signal });
  await t.quiet();
  stop.abort(new RangeError());
  await assertRejects(() => withdrawn, RangeError);
  // A repeat needs no room.
  assertEquals(await publish(0, { idempotencyKey: "filler", wait: false }), duplicateOf(filler));
  const accepted = publish("accepted");
  assertEquals(payloads(await take(subscription, 2)), ["fills it", "accepted"]);
  assertEquals((await accepted).duplicate, undefined);

  await publish("fills it again", { idempotencyKey: undefined });
  const cutOff = range(2).map((n) => track(publish(n, { idempotencyKey: "b" })));
  await t.quiet();
  await broker.close({ timeout: 0 });
  for (const { promise } of cutOff) await assertRejects(() => promise, BrokerClosedError);
  if (t.is("durable")) assertEquals(await isRepeat(t.open(), "b"), false);
});

test("a repeat of an idempotency key waits with the first, or takes its place", async (t) => {
  const broker = t.open({ defaults: { capacity: 1 } });
  const subscription = broker.subscribe("t");
  await broker.publish("t", "fills it");
  const stop = new AbortController();
  const { signal } = stop;
  const publish = (payload, options = {}) =>
    track(broker.publish("t", payload, { idempotencyKey: payload[0], ...options }));
  const [a1, b1] = [publish("a1"), publish("b1", { signal }), publish("c1")];
  const [a2, a3] = [publish("a2", { signal }), publish("a3")];
  const [b2, b3, b4] = [publish("b2", { signal }), publish("b3"), publish("b4")];
  await t.quiet();
  await assertRejects(() => publish("a4", { wait: false }).promise, TopicFullError);
  for (const { state } of [a1, a2, a3, b1, b2, b3, b4]) assertEquals(state, "pending");
  stop.abort(new RangeError());
  for (const { promise } of [a2, b1, b2]) await assertRejects(() => promise, RangeError);
  const messages = await take(subscription, 4);
  assertEquals(payloads(messages), ["fills it", "a1", "b3", "c1"]);
  for (const [first, repeat, { id }] of [[a1, a3, messages[1]], [b3, b4, messages[2]]]) {
    const receipt = await first.promise;
    assertEquals([receipt.id, receipt.duplicate], [id, undefined]);
    assertEquals(await repeat.promise, duplicateOf(receipt));
  }
  await t.quiet();
  const { published, waitingPublishers } = await topicStats(broker);
  assertEquals([published, waitingPublishers], [4, 0]);
});

test("a scheduled message's idempotency key is looked up when it is due", async (t) => {
  const broker = t.open({ defaults: { idempotency: { age: 2 * HOUR } } });
  const { seen } = record(broker, "t");
  const later = (idempotencyKey, delay, id?) =>
    broker.schedule("t", `${idempotencyKey} later`, { idempotencyKey, delay, id });
  await isRepeat(broker, "expires");
  await later("expires", 3 * HOUR);
  await later("overtaken", HOUR);
  await later("twice", HOUR), await later("twice", HOUR);
  await later("cancelled", HOUR, "id"), await broker.unschedule("t", "id");
  assertEquals(await isRepeat(broker, "overtaken"), false);
  await t.pass(HOUR);
  await until(async () => (await topicStats(broker)).scheduled === 1);
  assertEquals(await isRepeat(broker, "twice"), true);
  assertEquals(await isRepeat(broker, "cancelled"), false);
  await t.pass(2 * HOUR);
  await until(async () => (await topicStats(broker)).scheduled === 0);
  await broker.drain();
  assertEquals(seen, ["expires", "overtaken", "twice later", "cancelled", "expires later"]);
});

test("maxTopics forgets no idempotency key before its time", "owner", async (t) => {
  const broker = t.open({ maxTopics: 2 });
  await isRepeat(broker, "a");
  for (const n of range(3)) await broker.publish(`other${n}`, n), await t.quiet();
  assertEquals(await isRepeat(broker, "a"), true);
  await isRepeat(broker, "a", "u");
  await t.pass(DAY + 1);
  await broker.subscribe(["v", "w"]).ready;
});
