import { TopicFullError } from "@sluice/broker";
import { assert, assertEquals, assertRejects } from "@std/assert";
import { range } from "../support/data.ts";
import { never, track, until } from "../support/waiting.ts";
import { payloads, record, subscriptionStats, take, test, topicStats } from "./harness.ts";

test("the publish past capacity waits, and goes when one message is acknowledged", async (t) => {
  const broker = t.open({ defaults: { capacity: 4 } });
  const subscription = broker.subscribe("t");
  const publishes = range(6).map((n) => track(broker.publish("t", n)));
  const accepted = () => publishes.filter(({ state }) => state === "resolved").length;
  const first = await subscription.receive();
  await until(() => accepted() >= 4), await t.quiet();
  const { held, published, waitingPublishers, partitions } = await topicStats(broker);
  assertEquals([accepted(), held, published, waitingPublishers], [4, 4, 4, 2]);
  assertEquals(partitions, [{ start: 0, end: 4 }]);
  first.ack();
  await publishes[4].promise, await t.quiet();
  assertEquals(accepted(), 5);
});

test("a topic that no one reads holds nothing and delays no one", async (t) => {
  const broker = t.open({ defaults: { capacity: 2 } });
  assertEquals(await broker.publishAll("t", range(10)), 10);
  await until(async () => (await topicStats(broker)).held === 0);
});

test("an aborted publish never arrives and uses no offset", async (t) => {
  const broker = t.open({ defaults: { capacity: 1 } });
  const subscription = broker.subscribe("t");
  await broker.publish("t", "first");
  const stop = new AbortController();
  const { signal } = stop;
  const waiting = range(3).map((n) => track(broker.publish("t", n, n === 1 ? { signal } : {})));
  await t.quiet();
  stop.abort("no");
  const messages = await take(subscription, 3);
  assertEquals([payloads(messages), messages.map((m) => m.offset)], [["first", 0, 2], range(3)]);
  assertEquals(waiting[1].value, "no");
  assertEquals(await broker.publish("other", 1, { signal }).catch((reason) => reason), "no");
});

test("an abort that also makes room does not let its own publish in", async (t) => {
  const broker = t.open({ defaults: { capacity: 1 } });
  const stop = new AbortController();
  broker.subscribe("t", { signal: stop.signal });
  await broker.publish("t", 0);
  const waiting = broker.publish("t", 1, { signal: stop.signal });
  await t.quiet();
  stop.abort(new RangeError());
  await assertRejects(() => waiting, RangeError);
  assertEquals((await broker.publish("t", 2)).offset, 1);
});

test("wait: false and maxWaiting refuse, naming who is in the way", async (t) => {
  const broker = t.open({ defaults: { capacity: 1, maxWaiting: 2 } });
  broker.subscribe("t", { name: "stuck" });
  record(broker, "t");
  await broker.publish("t", 0);
  await broker.drain(), await t.quiet();
  const error = await assertRejects(() => broker.publish("t", 1, { wait: false }), TopicFullError);
  assertEquals([error.topic, error.partition, error.subscriptions], ["t", 0, ["stuck"]]);
  const waiting = range(2).map((n) => track(broker.publish("t", n)));
  await assertRejects(() => broker.publish("t", 3), TopicFullError, "maxWaiting (2)");
  assertEquals(waiting.map(({ state }) => state), ["pending", "pending"]);
});

test("wait: false is accepted as soon as there is room", async (t) => {
  const broker = t.open({ defaults: { capacity: 1 } });
  const subscription = broker.subscribe("t");
  for (const n of range(5)) {
    await broker.publish("t", n, { wait: false });
    await take(subscription, 1);
  }
  assertEquals((await topicStats(broker)).published, 5);
});

for (const slow of ["wait", "skip"]) {
  test(`a burst at a paused reader adds up, with slow: "${slow}"`, async (t) => {
    const broker = t.open({ defaults: { capacity: 100 } });
    const subscription = broker.subscribe("t", { slow, name: "s" });
    await subscription.ready;
    const results = await Promise.allSettled(
      range(5000).map((n) => broker.publish("t", n, { wait: false })),
    );
    const refused = results.filter(({ reason }) => reason instanceof TopicFullError).length;
    const last = results.findLastIndex(({ status }) => status === "fulfilled");
    let [delivered, skipped] = [0, 0];
    for await (const message of subscription) {
      delivered++, skipped += message.skipped;
      if (message.payload === last) break;
    }
    assertEquals(delivered + skipped + refused, 5000);
    if (slow === "wait") assertEquals([delivered, skipped], [100, 0]);
    else if (t.is("memory")) assertEquals([delivered, refused], [100, 0]);
    assertEquals(t.events("skip").reduce((sum, { count }) => sum + count, 0), skipped);
  });
}

for (const order of ["partition", "key"]) {
  test(`one that skips holds no one back by the message in hand, in ${order} order`, async (t) => {
    const broker = t.open({ defaults: { capacity: 3 } });
    const gate = Promise.withResolvers();
    const got = [];
    broker.subscribe("t", ({ payload, skipped }) => {
      got.push([payload, skipped]);
      return gate.promise;
    }, { slow: "skip", name: "s", order });
    await broker.publish("t", 0, { key: "k" });
    await until(() => got.length === 1);
    await broker.publishAll("t", range(19, 1), { key: () => "k" });
    await t.quiet();
    gate.resolve();
    await broker.drain();
    assertEquals(got, [[0, 0], [17, 16], [18, 0], [19, 0]]);
    assertEquals((await subscriptionStats(broker, "s")).skipped, 16);
  });
}

test("a reader that does no I/O is never skipped", async (t) => {
  const broker = t.open({ defaults: { capacity: 8 } });
  const { seen } = record(broker, "t", { slow: "skip" }, async () => {
    for (const _ of range(20)) await null;
  });
  await broker.publishAll("t", range(100));
  await Promise.all(range(100, 100).map((n) => broker.publish("t", n)));
  await broker.drain();
  assertEquals(seen, range(200));
});

test("a stuck subscriber delays neither a healthy one nor another topic", async (t) => {
  const broker = t.open({ defaults: { capacity: 5 } });
  record(broker, "t", {}, never);
  const [healthy, other] = [record(broker, "t"), record(broker, "other")];
  const blocked = track(broker.publishAll("t", range(6)));
  await broker.publishAll("other", range(20));
  await until(() => healthy.seen.length === 5 && other.seen.length === 20);
  assertEquals([healthy.seen, blocked.state], [range(5), "pending"]);
});

test("raising capacity lets waiting publishers in", async (t) => {
  const broker = t.open({ defaults: { capacity: 1 } });
  broker.subscribe("t");
  const all = track(broker.publishAll("t", range(3)));
  await t.quiet();
  assert(all.state === "pending");
  await broker.createTopic("t", { capacity: 3 });
  assertEquals(await all.promise, 3);
});

test("lowering capacity holds back the very next publish", "owner", async (t) => {
  const broker = t.open();
  broker.subscribe("t");
  await broker.publishAll("t", range(2));
  await broker.createTopic("t", { capacity: 2 });
  await assertRejects(() => broker.publish("t", 2, { wait: false }), TopicFullError);
});

test(
  "a subscriber of a topic that no one read is owed no more than capacity",
  "owner",
  async (t) => {
    const broker = t.open({ defaults: { capacity: 2 } });
    await broker.publish("t", "unread");
    broker.subscribe("t");
    await broker.publishAll("t", range(2));
    await assertRejects(() => broker.publish("t", 2, { wait: false }), TopicFullError);
  },
);

test("unread history counts against capacity once it is too old", "owner", async (t) => {
  const broker = t.open({ defaults: { capacity: 2, retention: { age: 1000 } } });
  broker.subscribe("t");
  await broker.publishAll("t", range(5));
  t.time.tick(1001);
  await assertRejects(() => broker.publish("t", 5, { wait: false }), TopicFullError);
});

test("of many subscribers, one that leaves holds no one back", "owner", async (t) => {
  const broker = t.open({ defaults: { capacity: 2 } });
  for (const _ of range(3)) record(broker, "t");
  const leaver = broker.subscribe("t");
  await broker.publishAll("t", range(2));
  leaver.unsubscribe();
  assertEquals(await broker.publishAll("t", range(10)), 10);
});

test("a loop that stops in the middle of a backlog has freed exactly what it read", async (t) => {
  const broker = t.open({ defaults: { capacity: 20 } });
  const subscription = broker.subscribe("t", { name: "s" });
  await broker.publishAll("t", range(20));
  const loop = subscription[Symbol.asyncIterator]();
  for (const _ of range(6)) await loop.next();
  const publishes = range(7).map(() => track(broker.publish("t", 0)));
  await publishes[4].promise, await t.quiet();
  assertEquals(publishes[5].state, "pending");
  await loop.next(), await loop.next();
  await publishes[6].promise;
  await loop.next(), await loop.next();
  const { held, subscriptions: [{ acknowledged, lag, inFlight }] } = await topicStats(broker);
  assertEquals([held, acknowledged, lag, inFlight], [18, 9, 18, 1]);
});

test("publishAll gets its share of a full topic beside another publisher", "memory", async (t) => {
  const broker = t.open({ defaults: { capacity: 8 } });
  const { seen } = record(broker, "t", {}, () => broker.publish("elsewhere", 0));
  const all = broker.publishAll("t", Array(200).fill("all"));
  for (const _ of range(1000)) await broker.publish("t", "rival");
  await all;
  await broker.drain();
  assertEquals(seen.at(-1), "rival");
});
