// Messages that settle out of order: by key, and without any.

import { TopicFullError } from "@sluice/broker";
import { assert, assertEquals, assertRejects, assertThrows } from "@std/assert";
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

const SLOW_RETRY = { minTimeout: HOUR, jitter: 0 };

test("without order, 16 run at once, oldest first, whatever their keys", async (t) => {
  const broker = t.open();
  const gates = [];
  const { seen } = record(broker, "t", { order: "none" }, () => new Promise((r) => gates.push(r)));
  const wide = record(broker, "t", { order: "none", concurrency: 30 }, never);
  await broker.publishAll("t", range(40), { key: () => "same" });
  await until(() => seen.length === 16 && wide.seen.length === 30), await t.quiet();
  assertEquals([seen, wide.seen], [range(16), range(30)]);
  gates[7]();
  await until(() => seen.length === 17), await t.quiet();
  assertEquals(seen, range(17));
});

test("without order, each message is settled without waiting for another", async (t) => {
  const broker = t.open();
  const subscription = broker.subscribe("t", { name: "s", order: "none", ack: "manual" });
  await broker.publishAll("t", range(4), { key: () => "same" });
  const [held, retried, dead] = await take(subscription, 4);
  retried.nack("later", { delay: 50 });
  dead.deadLetter();
  await until(async () => (await subscriptionStats(broker, "s")).lag === 2);
  t.time.tick(50);
  const again = await subscription.receive();
  assertEquals([again.payload, again.attempt, again.ack()], [1, 2, true]);
  assertEquals(subscription.lastProcessedOffset, undefined);
  held.ack();
  assertEquals(subscription.lastProcessedOffset, 3);
  assertThrows(() => subscription.batches({ size: 2 }), TypeError, 'order: "partition"');
});

test("without order, retries that are due go out oldest first, before the backlog", async (t) => {
  const broker = t.open();
  const subscription = broker.subscribe("t", { order: "none", ack: "manual" });
  await broker.publishAll("t", range(6));
  const messages = await take(subscription, 4);
  for (const [n, delay] of [300, 200, 0].entries()) messages[n].nack("why", { delay });
  t.time.tick(300);
  assertEquals(payloads(await take(subscription, 5)), [0, 1, 2, 4, 5]);
});

for (const order of ["key", "none"]) {
  test(`order ${order}: a message in backoff takes one place`, "owner", async (t) => {
    const broker = t.open({ defaults: { capacity: 5 } });
    const options = { order, name: "s", retry: SLOW_RETRY };
    const { seen } = record(
      broker,
      "t",
      options,
      (m) => m.payload === 0 && m.attempt < 2 && fail(),
    );
    await broker.publishAll("t", range(200), { key: String });
    await until(() => seen.length === 200);
    const { held, partitions, subscriptions } = await topicStats(broker);
    assertEquals([held, partitions, subscriptions[0].lag], [1, [{ start: 200, end: 200 }], 1]);
    await t.fastForward(() => seen.length === 201);
    assertEquals([seen.at(-1), (await topicStats(broker)).held], [0, 0]);
  });

  test(`order ${order}: capacity unsettled messages hold publishers back`, "owner", async (t) => {
    const broker = t.open({ defaults: { capacity: 3 } });
    const subscription = broker.subscribe("t", { order, name: "s", ack: "manual" });
    const held = [];
    for (const n of range(21)) {
      await broker.publish("t", n, { key: `${n}`, wait: false });
      const message = await subscription.receive();
      if (n % 10 === 0) held.push(message);
      else message.ack();
    }
    await assertRejects(() => broker.publish("t", 21, { wait: false }), TopicFullError, '"s"');
    const waiting = [21, 22].map((n) => track(broker.publish("t", n)));
    held[1].ack();
    await waiting[0].promise, await t.quiet();
    assertEquals(waiting[1].state, "pending");
  });

  test(`order ${order}: what is kept only as unsettled is not history`, "owner", async (t) => {
    const broker = t.open({ defaults: { retention: { messages: 3 } } });
    const { seen } = record(broker, "t", { order, retry: SLOW_RETRY }, (m) => m.offset || fail());
    const first = await broker.publish("t", 0);
    await broker.publishAll("t", range(9, 1));
    await until(() => seen.length === 10);
    const { held, partitions } = await topicStats(broker);
    assertEquals([held, partitions], [4, [{ start: 7, end: 10 }]]);
    for (const from of ["earliest", new Date(0)]) {
      const history = await Array.fromAsync(broker.subscribe("t", { from, until: "end" }));
      assertEquals(payloads(history), [7, 8, 9]);
    }
    for (const from of [0, { after: first.id }]) {
      await assertRejects(() => broker.subscribe("t", { from }).ready, Error, "not in the log");
    }
  });

  test(`order ${order}: two subscriptions keep a message until both settle`, "owner", async (t) => {
    const broker = t.open();
    const [soon, late] = [HOUR, 2 * HOUR].map((delay) =>
      record(broker, "t", { order }, (m) => m.offset || m.attempt > 1 || m.nack("no", { delay }))
    );
    await broker.publishAll("t", range(50));
    await until(() => soon.seen.length === 50 && late.seen.length === 50);
    assertEquals((await topicStats(broker)).held, 1);
    for (const { seen } of [soon, late]) {
      await t.quiet();
      await t.fastForward(() => seen.length === 51);
      assertEquals(seen.at(-1), 0);
    }
  });

  test(`order ${order}: one that skips has a bounded number in backoff`, "owner", async (t) => {
    const broker = t.open({ defaults: { capacity: 100 } });
    const options = { order, name: "s", slow: "skip", retry: SLOW_RETRY };
    record(broker, "t", options, ({ attempt }) => attempt > 1 || fail());
    await broker.publishAll("t", range(3000), { key: String });
    await t.quiet();
    const { lag, skipped } = await subscriptionStats(broker, "s");
    assertEquals([lag, skipped], [1100, 1900]);
    await t.fastForward(async () => (await subscriptionStats(broker, "s")).lag === 0);
  });
}

test("one that skips keeps what waits behind a stuck key while it has room", "owner", async (t) => {
  const broker = t.open({ defaults: { capacity: 5 } });
  const options = { order: "key", slow: "skip", retry: SLOW_RETRY };
  const { seen } = record(broker, "t", options, (m) => m.offset || m.attempt > 1 || fail());
  await broker.publishAll("t", range(50), { key: (n) => n < 2 ? "stuck" : `${n}` });
  await t.fastForward(() => seen.length === 51);
  assertEquals([seen.slice(-2), t.events("skip")], [[0, 1], []]);
});

test("a letter that is taken out of a batch makes room at once", "owner", async (t) => {
  const broker = t.open({ defaults: { capacity: 3 } });
  const batches = broker.subscribe("t").batches({ size: 3 });
  await broker.publishAll("t", range(3));
  const waiting = broker.publish("t", 3);
  (await batches.next()).value[1].deadLetter();
  assertEquals((await waiting).offset, 3);
});

test("countAttempt: false puts a message off without spending the attempt", async (t) => {
  const broker = t.open();
  const retry = { maxAttempts: 1, isRetriable: () => false };
  const subscription = broker.subscribe("t", { group: "g", retry });
  await broker.publishAll("t", ["limited", "next"]);
  for (const _ of range(3)) {
    const message = await subscription.receive();
    const start = Date.now();
    assertEquals([message.payload, message.attempt], ["limited", 1]);
    assertThrows(() => message.nack("429", { countAttempt: false }), TypeError, "needs a delay");
    assertThrows(() => message.nack("429", { delay: 1, countAttempt: 0 }), TypeError, "or false");
    assert(message.nack("429", { delay: 5000, countAttempt: false }));
    assert(!message.nack("429", { delay: 5000, countAttempt: false }));
    t.time.next();
    assertEquals(Date.now() - start, 5000);
  }
  (await subscription.receive()).nack("for real");
  assertEquals((await subscription.receive()).payload, "next");
  const [{ attempts, error }] = await broker.deadLetters.list();
  assertEquals([attempts, error, t.events("retry").length], [1, "for real", 3]);
});

test("a batch that is put off comes again whole, at the same attempt", async (t) => {
  const broker = t.open();
  const batches = broker.subscribe("t", { retry: AT_ONCE }).batches({ size: 3, linger: HOUR });
  await broker.publishAll("t", range(5));
  (await batches.next()).value.nack("429", { delay: 10, countAttempt: false });
  t.time.tick(10);
  const { value } = await batches.next();
  assertEquals(value.map(({ payload, attempt }) => [payload, attempt]), [[0, 1], [1, 1], [2, 1]]);
});

test("many backoffs end in the order of their times", "owner", async (t) => {
  const broker = t.open();
  const delayOf = (n) => 1 + n * 37 % 101;
  const start = Date.now();
  const late = [];
  const { seen } = record(broker, "t", { order: "none" }, ({ payload, attempt, nack }) => {
    if (attempt === 1) nack("later", { delay: delayOf(payload) });
    else late.push(Date.now() - start - delayOf(payload));
  });
  await broker.publishAll("t", range(300));
  await until(() => seen.length === 300);
  while (t.time.next()) await t.quiet();
  assertEquals(late, range(300).map(() => 0));
});
