import { after, Channel, select, trySelect } from "@sluice/broker";
import { assertEquals, assertRejects } from "@std/assert";
import { pooledMap } from "@std/async";
import { range, watchedSignal } from "../support/data.ts";
import { track, until } from "../support/waiting.ts";
import { fail, payloads, record, subscriptionStats, take, test, topicStats } from "./harness.ts";

const DONE = { value: undefined, done: true };

test("a loop that starts late gets all since subscribe, and nothing before", async (t) => {
  const broker = t.open();
  broker.publish("t", "before");
  const subscription = broker.subscribe("t");
  await broker.publishAll("t", [1, 2, 3]);
  await t.quiet();
  const seen = [];
  for await (const { payload } of subscription) if (seen.push(payload) === 3) break;
  assertEquals([seen, await subscription.finished], [[1, 2, 3], { unread: 1 }]);
});

test("asking for the next message acknowledges the one before", async (t) => {
  const broker = t.open();
  const subscription = broker.subscribe("t", { name: "s" });
  await broker.publishAll("t", [1, 2]);
  const first = await subscription.receive();
  assertEquals(subscription.lastProcessedOffset, undefined);
  await subscription.receive();
  assertEquals([subscription.lastProcessedOffset, first.nack()], [0, false]);
  assertEquals(await topicStats(broker).then(({ subscriptions }) => subscriptions), [{
    name: "s",
    members: 1,
    paused: false,
    oldestAt: t.time.now,
    lag: 1,
    inFlight: 1,
    acknowledged: 1,
    retried: 0,
    deadLettered: 0,
    skipped: 0,
  }]);
});

test("with manual acks only a verdict lets the partition move", async (t) => {
  const broker = t.open();
  const held = [];
  broker.subscribe("t", (message) => void held.push(message), { ack: "manual" });
  const reader = broker.subscribe("t", { ack: "manual" });
  await broker.publishAll("t", [1, 2]);
  const first = await reader.receive();
  const second = track(reader.receive());
  await until(() => held.length > 0), await t.quiet();
  assertEquals([held.length, second.state], [1, "pending"]);
  assertEquals([first.ack(), held[0].ack()], [true, true]);
  await until(() => held.length === 2 && second.value?.payload === 2);
});

test("manual acks let pooledMap work on several keys at once", async (t) => {
  const broker = t.open({ defaults: { retention: {} } });
  await broker.publishAll("t", range(12), { key: (n) => `k${n % 4}` });
  const options = { ack: "manual", order: "key", from: "earliest", until: "end" };
  let [running, most] = [0, 0];
  const results = pooledMap(3, broker.subscribe("t", options), async ({ payload, ack }) => {
    most = Math.max(most, ++running);
    await t.quiet();
    running--, ack();
    return payload;
  });
  assertEquals([(await Array.fromAsync(results)).sort((a, b) => a - b), most], [range(12), 3]);
});

test("return() ends a pending next()", async (t) => {
  const broker = t.open();
  const loop = broker.subscribe("t", { group: "g" })[Symbol.asyncIterator]();
  assertEquals(await Promise.all([loop.next(), loop.return(), loop.next()]), [DONE, DONE, DONE]);
  await broker.publish("t", "later");
  const { payload, attempt } = await broker.subscribe("t", { group: "g" }).receive();
  assertEquals([payload, attempt], ["later", 1]);
});

test("a subscription has one reader", async (t) => {
  const broker = t.open();
  const subscription = broker.subscribe("t");
  const pending = subscription.receive();
  await assertRejects(() => subscription.receive(), TypeError, '"group"');
  await assertRejects(() => select({ subscription }), TypeError, '"group"');
  await assertRejects(() => Array.fromAsync(subscription), TypeError, '"group"');
  await broker.publish("t", 1);
  assertEquals((await pending).payload, 1);
});

test("an aborted receive takes nothing and leaves no listener", async (t) => {
  const broker = t.open();
  const { signal, listeners, abort } = watchedSignal();
  const subscription = broker.subscribe("t");
  const read = subscription.receive({ signal });
  await broker.publish("t", 1, { signal });
  await read;
  assertEquals(listeners.size, 0);
  const aborted = subscription.receive({ signal });
  abort(new RangeError());
  await assertRejects(() => aborted, RangeError);
  await broker.publish("t", 2);
  assertEquals((await subscription.receive()).payload, 2);
});

test("subscriptions that end unread leave nothing, and a publisher resumes", async (t) => {
  const broker = t.open({ defaults: { capacity: 1 } });
  const stop = new AbortController();
  const all = range(t.is("owner") ? 1000 : 30)
    .map((n) => broker.subscribe("t", n % 3 === 0 ? { signal: stop.signal } : {}));
  await broker.publish("t", 0);
  const blocked = track(broker.publish("t", 1));
  for (const [n, subscription] of all.entries()) {
    if (n % 3 === 1) await subscription[Symbol.asyncDispose]();
    if (n % 3 === 2) await subscription[Symbol.asyncIterator]().return();
  }
  await t.quiet();
  assertEquals(blocked.state, "pending");
  stop.abort();
  await blocked.promise;
  assertEquals((await topicStats(broker)).subscriptions, []);
  assertEquals(await broker.subscribe("t", { signal: stop.signal }).receive(), undefined);
});

test("after unsubscribe a running handler still settles, and finished waits for it", async (t) => {
  const broker = t.open();
  const gate = Promise.withResolvers();
  const { seen, subscription } = record(broker, "t", {}, () => gate.promise);
  await broker.publishAll("t", range(4));
  await until(() => seen.length === 1);
  subscription.unsubscribe();
  const finished = track(subscription.finished);
  await t.quiet();
  assertEquals(finished.state, "pending");
  gate.resolve();
  assertEquals([await finished.promise, seen], [{ unread: 3 }, [0]]);
});

test("select merges subscriptions, and acknowledges on entry even if they lose", async (t) => {
  const broker = t.open();
  const [a, b] = [broker.subscribe("a", { name: "a" }), broker.subscribe("b")];
  await broker.publishAll("b", ["b1"]);
  await broker.publishAll("a", ["a1", "a2"]);
  await t.quiet();
  const seen = [];
  while (seen.length < 3) seen.push((await select({ a, b }, { priority: true })).value.payload);
  assertEquals([seen, trySelect({ a, b })], [["a1", "a2", "b1"], undefined]);
  assertEquals([a.lastProcessedOffset, b.lastProcessedOffset], [1, 0]);

  const idle = select({ a, idle: after(50) });
  t.time.tick(50);
  await broker.publish("a", "a3");
  assertEquals([(await idle).key, (await select({ a, b })).value.payload], ["idle", "a3"]);
  const ended = select({ a, other: new Channel() });
  a.unsubscribe();
  assertEquals(await ended, { key: "a", value: undefined, done: true });
});

test("a list of topics is read as one subscription", async (t) => {
  const broker = t.open();
  const subscription = broker.subscribe(["a", "b", "a"]);
  for (const topic of ["a", "c", "b"]) await broker.publish(topic, topic);
  assertEquals(payloads(await take(subscription, 2)).sort(), ["a", "b"]);
  await t.quiet();
  assertEquals([trySelect({ subscription }), subscription.lastProcessedOffset], [
    undefined,
    undefined,
  ]);
});

test("a long backlog reaches a synchronous handler in order", async (t) => {
  const count = t.is("memory") ? 100_000 : 3000;
  const broker = t.open({ defaults: { capacity: Infinity } });
  const gate = Promise.withResolvers();
  const { seen } = record(broker, "t", {}, ({ payload }) => payload === 0 && gate.promise);
  await broker.publishAll("t", range(count));
  gate.resolve();
  await broker.drain();
  assertEquals([seen.length, seen.every((n, i) => n === i)], [count, true]);
});

test("an ack stands when the handler then throws, and the error is reported", async (t) => {
  const broker = t.open();
  record(broker, "t", { name: "s" }, ({ ack }) => (ack(), fail("after the ack")));
  await broker.publish("t", 1);
  const [{ subscription, error }] = await t.errors(1);
  const { acknowledged, retried } = await subscriptionStats(broker, "s");
  assertEquals([subscription, error.message, acknowledged, retried], ["s", "after the ack", 1, 0]);
});

test("in a loop over a backlog, an old message's verdicts and signal are its own", async (t) => {
  const broker = t.open();
  const subscription = broker.subscribe("t", { name: "s", retry: { minTimeout: 0 } });
  await broker.publishAll("t", range(4));
  const loop = subscription[Symbol.asyncIterator]();
  const next = async () => (await loop.next()).value;
  const { ack, nack, deadLetter } = await next();
  const second = await next();
  assertEquals([ack(), nack(), deadLetter(), second.nack()], [false, false, false, true]);
  const [retried, third] = [await next(), await next()];
  assertEquals([retried.attempt, third.attempt, subscription.lastProcessedOffset], [2, 1, 1]);
  await broker.close({ timeout: 0 });
  assertEquals([retried.signal.aborted, third.signal.aborted], [false, true]);
});

test("a loop with a backlog on one topic does not starve another", async (t) => {
  const broker = t.open();
  const subscription = broker.subscribe(["a", "b"]);
  await broker.publishAll("a", range(50));
  const topics = [];
  for await (const { topic } of subscription) {
    if (topics.push(topic) === 3) await broker.publish("b", 0), await t.quiet();
    if (topics.length === 6) break;
  }
  assertEquals(topics.slice(3).sort(), ["a", "a", "b"]);
});

test("a spread copies the data of a message, and not its verdicts or signal", async (t) => {
  const broker = t.open();
  const subscription = broker.subscribe("t");
  const data = { key: "k", headers: { a: "b" } };
  const receipt = await broker.publish("t", "old", data);
  const message = await subscription.receive();
  const copy = { ...message, payload: "new" };
  assertEquals(copy, { ...receipt, ...data, payload: "new", attempt: 1, skipped: 0 });
  assertEquals(message.ack(), true);
});
