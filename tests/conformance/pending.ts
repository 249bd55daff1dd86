// Looking at what is unsettled: `pending`, and `oldestAt` in stats.

import { assert, assertEquals, assertRejects } from "@std/assert";
import { range } from "../support/data.ts";
import { until } from "../support/waiting.ts";
import { HOUR, record, subscriptionStats, take, test } from "./harness.ts";

async function pending(broker, options?) {
  return (await broker.pending(options)).map(({ message }) => message.payload);
}

test("pending follows a message from hand to backoff and back", async (t) => {
  const broker = t.open();
  const readers = [{ group: "g" }, { name: "lone" }]
    .map((options) => broker.subscribe("t", { ack: "manual", ...options }));
  const receipt = await broker.publish("t", "first", { key: "k", headers: { a: "b" } });
  await broker.publish("t", "backlog");
  await t.quiet();
  assertEquals(await broker.pending(), []);
  const message = { ...receipt, key: "k", headers: { a: "b" }, payload: "first" };
  for (const [n, subscription] of ["g", "lone"].entries()) {
    const inHand = { message, subscription, attempts: 0, error: undefined, retryAt: null };
    const first = await readers[n].receive();
    assertEquals(await broker.pending(), [inHand]);
    const thrown = new RangeError("poison");
    first.nack(thrown, { delay: HOUR });
    const retryAt = t.time.now + HOUR;
    await t.pass(1000);
    const [{ error, ...waiting }, ...rest] = await broker.pending();
    assertEquals([waiting, rest], [{ message, subscription, attempts: 1, retryAt }, []]);
    assertEquals([error.name, error.message, error.stack], ["RangeError", "poison", thrown.stack]);

    await t.pass(HOUR);
    (await readers[n].receive()).nack("text", { delay: 0 });
    const third = await readers[n].receive();
    assertEquals(await broker.pending(), [{ ...inHand, attempts: 2, error: "text" }]);
    third.ack();
    assertEquals(await broker.pending(), []);
  }
});

test("pending is oldest first, filtered and limited", async (t) => {
  const broker = t.open({ defaults: { partitions: 2 } });
  const options = { order: "none", ack: "manual" };
  const putOff = ({ payload, nack }) => payload % 3 === 0 && nack("later", { delay: HOUR });
  const group = record(broker, ["a", "b"], { ...options, group: "g" }, putOff);
  const lone = record(broker, "c", { ...options, name: "lone" }, putOff);
  for (const [n, topic] of [..."bacbcab"].entries()) {
    await broker.publish(topic, n);
    t.time.tick(1);
  }
  await until(() => group.seen.length + lone.seen.length === 7), await t.quiet();
  assertEquals(
    (await broker.pending()).map(({ message, retryAt }) => [message.payload, retryAt !== null]),
    range(7).map((n) => [n, n % 3 === 0]),
  );
  for (
    const [filter, expected] of [
      [{ limit: 4 }, [0, 1, 2, 3]],
      [{ limit: 0 }, []],
      [{ topic: "b" }, [0, 3, 6]],
      [{ topic: "b", limit: 2 }, [0, 3]],
      [{ subscription: "g" }, [0, 1, 3, 5, 6]],
      [{ subscription: "lone", limit: 1 }, [2]],
      [{ subscription: "lone", topic: "a" }, []],
      [{ topic: "unused" }, []],
    ]
  ) assertEquals(await pending(broker, filter), expected);
  await assertRejects(() => broker.pending({ limit: -1 }), RangeError, "limit must be");
  await assertRejects(() => broker.pending({ group: "g" }), TypeError, 'unknown option "group"');
  assertEquals((await broker.stats()).topics.map(({ name }) => name).sort(), ["a", "b", "c"]);
});

test("pending lists a batch, and a message whose dead letter waits for room", async (t) => {
  const broker = t.open({ deadLetters: { capacity: 1 } });
  const batches = broker.subscribe("t").batches({ size: 3, linger: HOUR });
  await broker.publishAll("t", range(4));
  await batches.next();
  assertEquals(await pending(broker), [0, 1, 2]);
  const { seen } = record(broker, "u", {}, ({ deadLetter }) => deadLetter("no"));
  await broker.publishAll("u", ["stored", "waits"]);
  await until(() => seen.length === 2), await t.quiet();
  const [{ message, attempts, error, retryAt }, ...rest] = await broker.pending({ topic: "u" });
  assertEquals([message.payload, attempts, error, retryAt, rest], ["waits", 1, "no", null, []]);
  await broker.deadLetters.remove();
  await until(async () => (await pending(broker, { topic: "u" })).length === 0);
});

test("pending and oldestAt show what another broker has stored", "durable", async (t) => {
  const first = t.open();
  const orders = ["none", "partition"];
  const readers = orders.map((order) => first.subscribe("t", { group: order, order }));
  const { id, timestamp } = await first.publish("t", "failed");
  await t.pass(1000);
  await first.publish("t", "backlog");
  for (const reader of readers) (await reader.receive()).nack(new Error("why"), { delay: HOUR });
  const due = t.time.now + HOUR;
  if (t.is("owner")) await first.close();
  await t.pass(1000);

  const second = t.open();
  await until(async () => (await second.pending()).length >= 2);
  for (const group of orders) {
    const [found, ...rest] = await second.pending({ subscription: group });
    const { message, subscription, attempts, error, retryAt } = found;
    assertEquals([message.id, message.payload, subscription, rest], [id, "failed", group, []]);
    assertEquals([attempts, error.message, retryAt], [1, "why", due]);
    assert(error instanceof Error);
    assertEquals((await subscriptionStats(second, group)).oldestAt, timestamp);
  }
});

test("oldestAt is the timestamp of the oldest unsettled message", async (t) => {
  const broker = t.open({ defaults: { partitions: 2, retention: {} } });
  const names = ["g", "lone"];
  const readers = [{ group: "g" }, { name: "lone" }]
    .map((options) => broker.subscribe("t", { order: "none", ack: "manual", ...options }));
  await broker.createGroup("idle", "t");
  const start = t.time.now;
  const oldestAt = async (name) => {
    await t.quiet();
    return (await subscriptionStats(broker, name)).oldestAt;
  };
  for (const name of [...names, "idle"]) assertEquals(await oldestAt(name), null);
  for (const n of range(4)) await broker.publish("t", n), t.time.tick(1000);
  for (const [n, name] of names.entries()) {
    assertEquals(await oldestAt(name), start);
    const messages = [];
    while (messages.length < 4) messages.push(await readers[n].receive());
    messages.sort((a, b) => a.payload - b.payload);
    messages[2].ack();
    assertEquals(await oldestAt(name), start);
    messages[0].ack();
    assertEquals(await oldestAt(name), start + 1000);
    messages[1].deadLetter();
    messages[3].nack("later", { delay: HOUR });
    assertEquals(await oldestAt(name), start + 3000);
  }
  assertEquals(await oldestAt("idle"), start);
  await broker.seek("g", "latest");
  assertEquals(await oldestAt("g"), null);
  await t.pass(HOUR);
  await take(readers[1], 1);
  assertEquals(await oldestAt("lone"), null);
});
