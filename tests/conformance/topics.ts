import { OffsetOutOfRangeError } from "@sluice/broker";
import { assertEquals, assertRejects, assertThrows } from "@std/assert";
import { range } from "../support/data.ts";
import { track } from "../support/waiting.ts";
import { payloads, record, take, test, topicStats } from "./harness.ts";

const names = async (broker) => (await broker.stats()).topics.map(({ name }) => name).sort();

test("calls of createTopic that race all apply", async (t) => {
  const broker = t.open({ topics: { t: { capacity: 9 } } });
  const validate = (value) => value === "bad" ? { issues: [{ message: "is bad" }] } : { value };
  const schema = { "~standard": { version: 1, vendor: "test", validate } };
  await Promise.all([
    broker.createTopic("t", { schema, capacity: 1 }),
    broker.createTopic("t", { partitions: 2 }).catch(() => {}),
    broker.createTopic("t", { maxWaiting: 0 }),
  ]);
  await assertRejects(() => broker.publish("t", "bad"), Error, "is bad");
  broker.subscribe("t");
  await broker.publish("t", 1);
  await assertRejects(() => broker.publish("t", 2), Error, "maxWaiting (0)");
});

test("createTopic applies new options, but not another partition count", async (t) => {
  const broker = t.open();
  const options = { partitions: 2 };
  await broker.createTopic("t", options), await broker.createTopic("u", options);
  options.partitions = 9;
  await broker.createTopic("t", { retention: {} });
  await assertRejects(() => broker.createTopic("t", { partitions: 3 }), RangeError, "it has 2");
  await broker.publish("t", 1), await broker.publish("u", 1);
  assertEquals((await topicStats(broker)).partitions.length, 2);
  assertEquals((await broker.subscribe("t", { from: "earliest" }).receive()).payload, 1);
  await assertRejects(() => broker.subscribe("u", { from: "earliest" }).ready, Error, "no history");
});

test("deleteTopic rejects who waits, and ends who reads only it", async (t) => {
  const broker = t.open({ defaults: { capacity: 1 } });
  const [only, group] = [broker.subscribe("t"), broker.subscribe("t", { group: "g" })];
  const both = broker.subscribe(["t", "u"]);
  await broker.publish("t", "discarded");
  const waiting = track(broker.publish("t", "refused"));
  await t.quiet();
  await broker.deleteTopic("t");
  await assertRejects(() => waiting.promise, Error, "the topic was deleted");
  assertEquals([await only.receive(), await group.receive()], [undefined, undefined]);
  await broker.publish("u", "u");
  assertEquals((await broker.publish("t", "anew")).offset, 0);
  assertEquals(payloads(await take(both, 2)).sort(), ["anew", "u"]);
  await broker.deleteTopic("never used");
  assertEquals(await names(broker), ["t", "u"]);
});

test("a pattern matches whole parts, of present and future topics", "owner", async (t) => {
  const broker = t.open({ topics: { "a.old": { retention: {} } } });
  await broker.publish("a.old", "history");
  await broker.publish("a.plain", "gone");
  const patterns = ["a.*", "a.>", "*.b", "a.b*", ">"];
  const subscribers = patterns.map((match) => record(broker, { match }));
  const replayed = record(broker, { match: "a.*" }, { from: "earliest" });
  for (const topic of ["a", "a.b", "a.b.c", "ab.b", "a.b*"]) await broker.publish(topic, topic);
  await broker.drain();
  assertEquals(subscribers.map(({ seen }) => seen.sort().join(" ")), [
    "a.b a.b*",
    "a.b a.b* a.b.c",
    "a.b ab.b",
    "a.b*",
    "a a.b a.b* a.b.c ab.b",
  ]);
  assertEquals(replayed.seen.sort(), ["a.b", "a.b*", "history"]);
});

test("at maxTopics the least recently used idle topic is forgotten", "memory", async (t) => {
  const broker = t.open({ maxTopics: 4, defaults: { retention: {} } });
  await broker.createTopic("configured");
  const named = broker.subscribe("named");
  const { id } = await broker.publish("older", 0).then(() => broker.publish("old", 0));
  await broker.publish("older", 1);
  await broker.publish("new", 0);
  assertEquals(await names(broker), ["configured", "named", "new", "older"]);
  named.unsubscribe();
  for (const n of range(3)) await broker.publish(`t${n}`, 0);
  assertEquals(await names(broker), ["configured", "t0", "t1", "t2"]);
  const resumed = broker.subscribe("old", { from: { after: id } });
  await assertRejects(() => resumed.ready, OffsetOutOfRangeError);
});

test("at maxTopics a topic with unsettled messages stays", "owner", async (t) => {
  const broker = t.open({ maxTopics: 2 });
  const all = broker.subscribe({ match: ">" });
  await broker.publish("a", 1), await broker.publish("b", 2);
  await assertRejects(() => broker.publish("c", 3), RangeError, "maxTopics (2)");
  assertThrows(() => broker.subscribe("c"), RangeError, "maxTopics (2)");
  await take(all, 1);
  await broker.publish("c", 3);
  assertEquals(payloads(await take(all, 2)), [2, 3]);
});
