import { BrokerClosedError } from "@sluice/broker";
import { assertEquals, assertRejects, assertStringIncludes, assertThrows } from "@std/assert";
import { range } from "../support/data.ts";
import { never, track, until } from "../support/waiting.ts";
import { fail, HOUR, payloads, record, take, test, topicStats } from "./harness.ts";

/** Reads what the group has waiting. */
async function backlog(broker, topics, options = {}) {
  const subscription = broker.subscribe(topics, { group: "g", until: "end", ...options });
  return payloads(await Array.fromAsync(subscription)).sort();
}

test("messages wait for a group that createGroup made, and hold publishers back", async (t) => {
  const broker = t.open({ defaults: { capacity: 2 } });
  await broker.publish("t", "before");
  await broker.createGroup("g", "t");
  await broker.publishAll("t", ["a", "b"]);
  await assertRejects(() => broker.publish("t", "c", { wait: false }), Error, '"g"');
  const [{ name, members, lag }] = (await topicStats(broker)).subscriptions;
  assertEquals([name, members, lag], ["g", 0, 2]);
  assertEquals(await backlog(broker, "t"), ["a", "b"]);
});

test("an identical createGroup changes nothing, under members or in a race", async (t) => {
  const broker = t.open();
  await Promise.all(range(4).map(() => broker.createGroup("g", ["b", "a"])));
  const member = broker.subscribe(["a", "b"], { group: "g" });
  await broker.publishAll("a", [1, 2]);
  const held = await member.receive();
  await broker.createGroup("g", ["a", "b"], { order: "partition", from: "earliest" });
  assertEquals([held.ack(), (await member.receive()).payload], [true, 2]);
});

test("createGroup takes effect in the order of the calls, awaited or not", async (t) => {
  const broker = t.open();
  await Promise.all([
    broker.createGroup("g", ["new", "t"]),
    broker.createGroup("g", "t"),
    broker.createGroup("gone", "t"),
    broker.deleteGroup("gone"),
    broker.publish("t", "first"),
  ]);
  assertEquals((await topicStats(broker)).subscriptions.map(({ name }) => name), ["g"]);
  const changed = broker.createGroup("g", ["t", "u"]);
  assertEquals(await backlog(broker, ["t", "u"]), ["first"]);
  await changed;
});

test("a topic that is added starts at from, and the others keep their backlog", async (t) => {
  const broker = t.open({ defaults: { retention: {} } });
  for (const topic of "abc") await broker.publish(topic, `old ${topic}`);
  await broker.createGroup("g", "a");
  await broker.publish("a", "a1");
  await broker.createGroup("g", ["a", "b"], { from: "earliest" });
  await broker.createGroup("g", ["a", "b", "c"]);
  await broker.publish("c", "c1");
  assertEquals(await backlog(broker, ["a", "b", "c"]), ["a1", "c1", "old b"]);
});

test("a release that adds a topic loses nothing", "durable", async (t) => {
  const first = t.open();
  first.subscribe("a", { group: "g" }).unsubscribe();
  await first.createGroup("g", "a");
  await first.publishAll("a", ["a1", "a2"]);
  await first.close();
  const second = t.open();
  const join = async () => await second.subscribe(["a", "b"], { group: "g" }).ready;
  await assertRejects(join, TypeError, "call createGroup");
  await second.createGroup("g", ["a", "b"]);
  await second.publish("b", "b1");
  await second.close();
  assertEquals(await backlog(t.open(), ["a", "b"]), ["a1", "a2", "b1"]);
});

test("a topic is left out only once nothing of it is unsettled", async (t) => {
  const broker = t.open({ defaults: { capacity: 3 } });
  await broker.createGroup("g", ["a", "b"]);
  await broker.publishAll("b", ["b1", "b2"]);
  const change = () => broker.createGroup("g", ["a", "c"]);
  await assertRejects(change, Error, '"b" would discard 2 unsettled');
  await broker.publishAll("c", range(5));
  assertEquals(await backlog(broker, ["a", "b"]), ["b1", "b2"]);
  await change();
  await broker.publishAll("b", range(5));
  await broker.createGroup("g", ["a", "b"]);
  await broker.publish("b", "b3");
  assertEquals(await backlog(broker, ["a", "b"]), ["b3"]);
});

test(
  "a topic that was left out stays so, and starts afresh if it returns",
  "durable",
  async (t) => {
    const first = t.open({ defaults: { retention: {} } });
    await first.createGroup("g", ["a", "b"]);
    await first.publish("b", "read");
    await backlog(first, ["a", "b"]);
    await first.createGroup("g", "a");
    await first.publish("b", "not for it");
    await first.close();
    const second = t.open();
    assertEquals((await topicStats(second, "b")).subscriptions, []);
    await second.createGroup("g", ["a", "b"]);
    await second.publish("b", "new");
    await second.close();
    assertEquals(await backlog(t.open(), ["a", "b"]), ["new"]);
  },
);

test("a running member goes on with those of its own topics that stay", async (t) => {
  const broker = t.open();
  const old = record(broker, ["a", "b"], { group: "g" });
  await old.subscription.ready;
  await broker.createGroup("g", ["b", "c"]);
  for (const topic of "cab") await broker.publish(topic, topic);
  await broker.drain(), await old.subscription.drain();
  assertEquals(old.seen, ["b"]);
  const young = record(broker, ["b", "c"], { group: "g" });
  await broker.publishAll("c", ["c2", "c3"]);
  await broker.drain();
  assertEquals([old.seen, young.seen], [["b"], ["c", "c2", "c3"]]);
  await broker.createGroup("g", "c");
  await old.subscription.finished;
  await broker.publish("c", "c4");
  await until(() => young.seen.includes("c4"));
});

test("a group goes from names to a pattern and back", "owner", async (t) => {
  const broker = t.open();
  await broker.createGroup("g", "jobs.a");
  await broker.publish("jobs.a", "a1");
  await broker.publish("jobs.b", "too early");
  await broker.createGroup("g", { match: "jobs.*" }, { from: "earliest" });
  for (const name of "bc") await broker.publish(`jobs.${name}`, `${name}1`);
  await assertRejects(() => broker.createGroup("g", "jobs.a"), Error, "would discard 1");
  assertEquals(await backlog(broker, { match: "jobs.*" }), ["a1", "b1", "c1"]);
  await broker.createGroup("g", "jobs.b");
  for (const name of "bcd") await broker.publish(`jobs.${name}`, `${name}2`);
  assertEquals(await backlog(broker, "jobs.b"), ["b2"]);
});

test("a member with a pattern ends once no topic could be for it", "owner", async (t) => {
  const broker = t.open({ stallTimeout: 20, defaults: { capacity: 1 } });
  const { seen, subscription } = record(broker, { match: "a.*" }, { group: "g" });
  await broker.createGroup("g", { match: "*.>" });
  await broker.publish("a.x", "own");
  await broker.publish("b.x", "new");
  const waiting = track(broker.publish("b.x", "more"));
  await until(() => t.events("stall").length > 0);
  assertStringIncludes(t.events("stall")[0].description, "no member reads this topic");
  await broker.createGroup("g", { match: "b.*" });
  await subscription.finished;
  assertEquals([seen, waiting.state], [["own"], "pending"]);
});

test("the order changes only without members, and keeps every fate", "owner", async (t) => {
  const broker = t.open();
  await broker.createGroup("g", "t", { order: "none" });
  await broker.createGroup("g", "t");
  assertThrows(() => broker.subscribe("t", { group: "g" }), TypeError, "must agree");
  const gate = Promise.withResolvers();
  const options = { group: "g", order: "none", retry: { minTimeout: HOUR, jitter: 0 } };
  const { seen, subscription } = record(broker, "t", options, ({ payload }) => {
    if (payload === 1) fail();
    if (payload === 3) return gate.promise;
  });
  await broker.publishAll("t", range(5));
  await until(() => seen.length === 5);
  const change = () => broker.createGroup("g", "t", { order: "partition" });
  await assertRejects(change, Error, "it has members");
  subscription.unsubscribe();
  await assertRejects(change, Error, "a message in hand");
  gate.reject(new DOMException("", "AbortError"));
  await subscription.finished;
  await broker.publish("t", 5);
  await change();

  const start = Date.now();
  const got = [];
  record(broker, "t", { group: "g" }, (m) => got.push([m.payload, m.attempt, Date.now() - start]));
  await t.quiet();
  await t.fastForward(() => got.length === 3);
  assertEquals(got, [[1, 2, HOUR], [3, 1, HOUR], [5, 1, HOUR]]);
});

test("a createGroup that is refused changes nothing", async (t) => {
  const broker = t.open({ topics: { kept: { retention: {} } } });
  const from = { from: "earliest" };
  await assertRejects(() => broker.createGroup("g", "a", from), Error, "keeps no history");
  await broker.createGroup("g", "b");
  await broker.publish("kept", 1);
  await assertRejects(() => broker.createGroup("g", ["b", "kept", "z"], from), Error, "no history");
  await assertRejects(() => broker.createGroup("g", ["b", "kept"], { from: 9 }), Error, "not in");
  const exact = () => broker.createGroup("g", ["b", "kept", "z"], { from: 0 });
  await assertRejects(exact, TypeError, "single partition");
  assertEquals((await topicStats(broker, "kept")).subscriptions, []);
  await broker.publish("b", "b1");
  assertEquals(payloads(await take(broker.subscribe("b", { group: "g" }), 1)), ["b1"]);
});

test("createGroup names what is wrong with its arguments", async (t) => {
  const broker = t.open();
  record(broker, "t", { name: "taken" }, never);
  for (
    const [args, text] of [
      [["", "t"], "a group name must be"],
      [["g", []], "topics must be"],
      [["g", "a.*"], "a topic name must be"],
      [["g", "t", { order: "any" }], "order must be"],
      [["g", "t", { concurrency: 2 }], 'unknown option "concurrency"'],
      [["taken", "t"], "the name is in use"],
    ]
  ) await assertRejects(() => broker.createGroup(...args), TypeError, text);
  await broker.close({ timeout: 0 });
  await assertRejects(() => broker.createGroup("g", "t"), BrokerClosedError);
});
