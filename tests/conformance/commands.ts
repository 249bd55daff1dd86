// `pause`, `resume` and `seek`.

import { BrokerClosedError, OffsetOutOfRangeError } from "@sluice/broker";
import { assert, assertEquals, assertMatch, assertRejects } from "@std/assert";
import { range } from "../support/data.ts";
import { never, track, until } from "../support/waiting.ts";
import {
  AT_ONCE,
  fail,
  HOUR,
  payloads,
  record,
  subscriptionStats,
  take,
  test,
  topicStats,
} from "./harness.ts";

/** Reads what the group has waiting. */
async function backlog(broker, topics = "t") {
  return payloads(await Array.fromAsync(broker.subscribe(topics, { group: "g", until: "end" })));
}

test("pause, resume and seek name an unknown group, or what else is wrong", async (t) => {
  const broker = t.open();
  await broker.subscribe("t", { name: "lone" }).ready;
  await broker.subscribe("t", { group: "g", name: "member" }).ready;
  await broker.createGroup("deleted", "t");
  await broker.pause("deleted");
  await broker.deleteGroup("deleted");
  const calls = [(g) => broker.pause(g), (g) => broker.resume(g), (g) => broker.seek(g, "latest")];
  for (const call of calls) {
    for (const name of ["typo", "lone", "member", "deleted"]) {
      await assertRejects(() => call(name), Error, `"${name}": there is no such group`);
    }
    await assertRejects(() => call(""), TypeError, "a group name must be");
  }
  for (
    const [args, Kind, text] of [
      [[], TypeError, "from must be"],
      [["first"], TypeError, "from must be"],
      [[-1], RangeError, "from must be"],
      [[new Date(NaN)], RangeError, "a valid Date"],
      [["latest", { topics: "t" }], TypeError, 'unknown option "topics"'],
      [["latest", { topic: "u" }], Error, 'does not read "u"'],
    ]
  ) await assertRejects(() => broker.seek("g", ...args), Kind, text);
  await broker.createGroup("deleted", "t");
  const { subscriptions } = await topicStats(broker);
  assertEquals(subscriptions.map(({ paused }) => paused), [false, false, false]);
  await broker.close();
  for (const call of calls) await assertRejects(() => call("g"), BrokerClosedError);
});

for (const [order, needs] of [["partition"], ["none"], ["key", "owner"]]) {
  test(`order ${order}: a paused group finishes what is in hand, and no more`, needs, async (t) => {
    const broker = t.open();
    const gate = Promise.withResolvers();
    const options = { group: "g", order, concurrency: 1, retry: AT_ONCE };
    const { seen } = record(broker, "t", options, async ({ payload, attempt }) => {
      if (payload === 0) await gate.promise;
      if (payload === 3 && attempt === 1) await broker.pause("g").then(fail);
    });
    const other = record(broker, "t", { group: "other" });
    await broker.publishAll("t", range(3), { key: String });
    await until(() => seen.length === 1);
    await broker.pause("g"), await broker.pause("g");
    const drained = track(broker.drain());
    await t.quiet();
    assertEquals(drained.state, "pending");
    gate.resolve();
    await drained.promise;
    const late = record(broker, "t", options);
    await broker.publish("t", 3);
    await broker.drain(), await t.quiet();
    assertEquals([seen, late.seen, other.seen], [[0], [], range(4)]);
    const { paused, lag, inFlight, acknowledged } = await subscriptionStats(broker, "g");
    assertEquals([paused, lag, inFlight, acknowledged], [true, 3, 0, 1]);
    assertEquals((await subscriptionStats(broker, "other")).paused, false);
    late.subscription.unsubscribe();

    // The handler pauses it again, and that holds back its retry.
    await broker.resume("g");
    await until(() => t.events("retry").length === 1);
    await broker.drain(), await t.quiet();
    assertEquals(seen.toSorted(), range(4));
    await broker.resume("g"), await broker.resume("g");
    await broker.drain();
    assertEquals([seen.slice(4), (await subscriptionStats(broker, "g")).paused], [[3], false]);
  });
}

test("a paused group gives a reader nothing, and a stall says that it is paused", async (t) => {
  const broker = t.open({ stallTimeout: t.is("owner") ? 20 : 300, defaults: { capacity: 2 } });
  const subscription = broker.subscribe("t", { group: "g" });
  await subscription.ready;
  const received = track(subscription.receive());
  await broker.pause("g");
  const published = track(broker.publishAll("t", range(3)));
  const { subscriptions, description } = await until(() => t.events("stall")[0]);
  assertEquals([subscriptions, received.state, published.state], [["g"], "pending", "pending"]);
  assertMatch(description, /is paused/);
  await broker.resume("g");
  assertEquals(payloads([await received.promise, ...await take(subscription, 2)]), range(3));
});

test("close waits for what a paused group has in hand, and the pause is stored", async (t) => {
  const first = t.open();
  const gate = Promise.withResolvers();
  const seen = [];
  const loop = (async () => {
    for await (const { payload } of first.subscribe("t", { group: "g" })) {
      seen.push(payload);
      await gate.promise;
    }
  })();
  await first.publishAll("t", range(3));
  await until(() => seen.length === 1);
  await first.pause("g");
  const closed = track(first.close());
  await t.quiet();
  assertEquals(closed.state, "pending");
  gate.resolve();
  await loop;
  assertEquals([seen, (await closed.promise).abandoned], [[0], t.is("durable") ? 0 : 2]);
  if (!t.is("durable")) return;

  const second = t.open();
  assertEquals((await subscriptionStats(second, "g")).paused, true);
  await second.createGroup("g", ["t", "u"]);
  const held = record(second, ["t", "u"], { group: "g" });
  await second.publish("u", 3);
  await second.drain(), await t.quiet();
  assertEquals(held.seen, []);
  held.subscription.unsubscribe();
  await second.resume("g");
  await second.close();
  assertEquals((await backlog(t.open(), ["t", "u"])).sort(), [1, 2, 3]);
});

test("seek takes any from, and a place that is not in the log changes nothing", async (t) => {
  const broker = t.open({ defaults: { retention: { messages: 4 } } });
  const { seen } = record(broker, "t", { group: "g" });
  const other = record(broker, "t", { group: "other" });
  const receipts = [];
  for (const n of range(6)) receipts.push(await broker.publish("t", n)), t.time.tick(1000);
  await broker.drain();
  await until(async () => (await topicStats(broker)).held === 4);
  const after = async (from) => {
    seen.length = 0;
    await broker.seek("g", from);
    await broker.drain();
    return seen;
  };
  assertEquals(await after("earliest"), [2, 3, 4, 5]);
  assertEquals(await after(4), [4, 5]);
  assertEquals(await after(6), []);
  assertEquals(await after({ after: receipts[2].id }), [3, 4, 5]);
  assertEquals(await after(new Date(0)), [2, 3, 4, 5]);
  assertEquals(await after(new Date(t.time.now + HOUR)), []);
  assertEquals((await subscriptionStats(broker, "g")).acknowledged, 19);
  if (t.is("owner")) assertEquals(await after(new Date(receipts[5].timestamp)), [5]);

  await broker.pause("g");
  assertEquals(await after(3), []);
  for (const from of [1, 7, { after: receipts[0].id }, { after: "nonsense" }]) {
    await assertRejects(() => broker.seek("g", from), OffsetOutOfRangeError);
  }
  await broker.resume("g");
  await broker.drain();
  assertEquals([seen, other.seen], [[3, 4, 5], range(6)]);
});

test("seek moves one topic or all, and latest drops the backlog for good", async (t) => {
  const options = { topics: { a: { retention: {}, partitions: 2 }, b: { capacity: 3 } } };
  let broker = t.open(options);
  const topics = ["a", "b"];
  const lags = () =>
    Promise.all(topics.map(async (topic) => (await subscriptionStats(broker, "g", topic)).lag));
  await broker.createGroup("g", topics);
  await broker.publishAll("a", ["a0", "a1"]);
  await broker.publishAll("b", ["b0", "b1", "b2"]);
  await broker.seek("g", "latest", { topic: "a" });
  assertEquals(await lags(), [0, 3]);
  await assertRejects(() => broker.seek("g", "earliest"), Error, "keeps no history");
  await assertRejects(() => broker.seek("g", 0), TypeError, "single partition");
  await assertRejects(() => broker.seek("g", 0, { topic: "a" }), TypeError, "single partition");
  assertEquals(await lags(), [0, 3]);
  // An offset needs no history while it is in the backlog.
  await broker.seek("g", 1, { topic: "b" });
  await broker.seek("g", "earliest", { topic: "a" });
  assertEquals(await lags(), [2, 2]);

  await broker.publish("b", "b3");
  const waiting = track(broker.publish("b", "b4"));
  await t.quiet();
  assertEquals(waiting.state, "pending");
  await broker.seek("g", "latest");
  await waiting.promise;
  assertEquals(await lags(), [0, 1]);
  await broker.seek("g", "earliest", { topic: "a" });
  if (t.is("durable")) await broker.close(), broker = t.open(options);
  assertEquals((await backlog(broker, topics)).sort(), ["a0", "a1", "b4"]);
});

for (const [order, needs] of [["partition"], ["none"], ["key", "owner"]]) {
  test(`order ${order}: seek aborts what is in hand, and forgets attempts`, needs, async (t) => {
    const broker = t.open({ defaults: { retention: {} } });
    const got = [];
    const options = { group: "g", order, concurrency: 1, ack: "manual", retry: AT_ONCE };
    broker.subscribe("t", (message) => (got.push(message), message.payload || never()), options);
    const nth = (n) => until(() => got[n]);
    const { signal } = await broker.publish("t", 0).then(() => nth(0));
    await assertRejects(() => broker.seek("g", 5), OffsetOutOfRangeError);
    assert(!signal.aborted);
    // The handler never returns, so only the seek can free its place.
    await broker.seek("g", "latest");
    assertEquals([signal.aborted, signal.reason.name], [true, "AbortError"]);
    assertEquals([got[0].ack(), got[0].nack(), got[0].deadLetter()], [false, false, false]);

    await broker.publish("t", 1);
    (await nth(1)).nack("first");
    (await nth(2)).nack("second", { delay: HOUR });
    await until(async () => (await broker.pending())[0]?.attempts === 2);
    await broker.seek("g", 1);
    (await nth(3)).nack("first again");
    await nth(4);
    await broker.seek("g", 1);
    await nth(5);
    assertEquals([got[4].signal.aborted, got[4].ack()], [true, false]);
    assertEquals((await subscriptionStats(broker, "g")).lag, 1);
    assertEquals(got[5].ack(), true);
    await t.pass(HOUR);
    assertEquals(got.map(({ payload }) => payload), [0, 1, 1, 1, 1, 1]);
    assertEquals(got.map(({ attempt }) => attempt), [1, 1, 2, 1, 2, 1]);
    assertEquals([await broker.pending(), await broker.deadLetters.list()], [[], []]);
  });
}

test("a loop goes on from where seek puts it, and other topics keep their fates", async (t) => {
  const broker = t.open({ defaults: { retention: {} } });
  const subscription = broker.subscribe(["t", "u"], { group: "g", ack: "manual" });
  await broker.publish("u", "held");
  const held = await subscription.receive();
  await broker.publishAll("t", range(4));
  const seen = [];
  for await (const { payload, ack } of subscription) {
    seen.push(payload);
    if (seen.length === 3) await broker.seek("g", 1, { topic: "t" });
    assertEquals(ack(), seen.length !== 3);
    if (payload === 3) break;
    assert(!held.signal.aborted);
    if (seen.length === 4) assert(held.ack());
  }
  assertEquals(seen, [0, 1, 2, 1, 2, 3]);
});

test("seek ignores what is kept only as unsettled, and follows a pattern", "owner", async (t) => {
  const broker = t.open({ defaults: { retention: { messages: 2 } } });
  const putOff = ({ payload, nack }) => payload === 0 && nack("later", { delay: HOUR });
  const { seen } = record(broker, { match: "a.*" }, { group: "g", order: "none" }, putOff);
  await broker.publishAll("a.x", range(5));
  await broker.publish("a.y", 5);
  await until(() => seen.length === 6), await t.quiet();
  await assertRejects(() => broker.seek("g", 0, { topic: "a.x" }), OffsetOutOfRangeError);
  await broker.pause("g");
  await broker.publish("a.new", 6);
  await broker.seek("g", "earliest");
  await t.pass(HOUR);
  assertEquals(seen.length, 6);
  await broker.resume("g");
  await broker.drain();
  assertEquals(seen.slice(6).sort(), [3, 4, 5, 6]);
});

test("what seek has forgotten stays so after a restart", "durable", async (t) => {
  const first = t.open({ defaults: { retention: {} } });
  const options = { group: "g", order: "none", ack: "manual" };
  const subscription = first.subscribe("t", options);
  await first.publishAll("t", range(3));
  const [failed, acknowledged] = await take(subscription, 3);
  failed.nack("why", { delay: HOUR });
  acknowledged.ack();
  await first.close();
  const second = t.open();
  await second.seek("g", "earliest");
  await second.close();
  const messages = await take(t.open().subscribe("t", options), 3);
  assertEquals(messages.map(({ payload, attempt }) => [payload, attempt]), [[0, 1], [1, 1], [
    2,
    1,
  ]]);
});

test("pause reaches members in another broker, and seek needs it", "shared", async (t) => {
  const [worker, operator] = range(2).map(() => t.open({ defaults: { retention: {} } }));
  const got = [];
  worker.subscribe("t", (message) => void got.push(message), { group: "g", ack: "manual" });
  await worker.publishAll("t", range(3));
  (await until(() => got[0])).ack();
  await until(() => got[1]);
  assert((await subscriptionStats(operator, "g")).members >= 1);
  await assertRejects(() => operator.seek("g", "earliest"), Error, "pause");
  await operator.pause("g");
  assertEquals(got[1].ack(), true);
  await t.quiet();
  assertEquals([got.length, (await subscriptionStats(worker, "g")).paused], [2, true]);
  await operator.resume("g");
  await until(() => got[2]);

  await operator.pause("g");
  await operator.seek("g", 1);
  await until(() => got[2].signal.aborted);
  assertEquals(got[2].ack(), false);
  await operator.resume("g");
  for (const n of [3, 4]) (await until(() => got[n])).ack();
  assertEquals(payloads(got), [0, 1, 2, 1, 2]);
});

test("seek reaches the topics of a pattern that were evicted", ["durable", "owner"], async (t) => {
  const broker = t.open({ maxTopics: 2, defaults: { retention: {} } });
  const { seen } = record(broker, { match: "r.*" }, { group: "g" });
  for (const n of range(4)) await broker.publish(`r.${n}`, n), await broker.drain();
  await broker.seek("g", 0, { topic: "r.0" });
  await broker.drain();
  assertEquals(seen.splice(0), [0, 1, 2, 3, 0]);
  await broker.seek("g", "earliest");
  await broker.drain();
  assertEquals(seen.sort(), range(4));
});
