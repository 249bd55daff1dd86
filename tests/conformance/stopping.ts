import { BrokerClosedError } from "@sluice/broker";
import { assertEquals, assertRejects, assertThrows } from "@std/assert";
import { range } from "../support/data.ts";
import { never, track, turn, until } from "../support/waiting.ts";
import { AT_ONCE, fail, payloads, record, take, test, topicStats } from "./harness.ts";

async function loopOver(subscription, body) {
  for await (const message of subscription) await body(message);
}

test("close lets a pipeline finish, then ends loops and refuses calls", async (t) => {
  const broker = t.open({ defaults: { capacity: 2 } });
  const last = record(broker, "c", { retry: AT_ONCE }, ({ attempt }) => attempt < 2 && fail());
  const loop = loopOver(broker.subscribe("b"), ({ payload }) => broker.publish("c", payload));
  broker.subscribe("a", ({ payload }) => turn().then(() => broker.publish("b", payload)));
  for (const n of range(6)) broker.publish("a", n);
  const closed = broker.close();
  assertEquals([broker.closing, await closed], [true, { abandoned: 0, deadLetters: 0 }]);
  assertEquals([await loop, last.seen], [undefined, range(6).flatMap((n) => [n, n])]);
  await assertRejects(() => broker.publish("a", 1), BrokerClosedError);
  await assertRejects(() => broker.publishAll("a", []), BrokerClosedError);
  await assertRejects(() => broker.createTopic("a"), BrokerClosedError);
  assertThrows(() => broker.subscribe("a"), BrokerClosedError);
  assertEquals(await broker.close(), await closed);
});

test("drain waits for retries and loops, but not for an unread subscription", async (t) => {
  const broker = t.open();
  broker.subscribe("t");
  const gate = Promise.withResolvers();
  record(broker, "t", {}, ({ attempt }) => attempt < 2 && fail());
  loopOver(broker.subscribe("t"), ({ ack }) => (ack(), gate.promise));
  broker.publish("t", 1);
  const drained = track(broker.drain());
  await until(() => t.events("retry").length === 1), await t.quiet();
  t.time.tick(100), await t.quiet();
  assertEquals(drained.state, "pending");
  const stop = new AbortController();
  const aborted = broker.drain({ signal: stop.signal });
  stop.abort(new RangeError());
  await assertRejects(() => aborted, RangeError);
  gate.resolve();
  await drained.promise;
});

test("a subscription's drain aims at what was published before the call", async (t) => {
  const broker = t.open({ defaults: { capacity: 1 } });
  const subscription = broker.subscribe("t");
  broker.publish("t", 1), broker.publish("t", 2);
  const drained = track(subscription.drain());
  track(broker.publish("t", 3));
  await subscription.receive();
  const second = await subscription.receive();
  await t.quiet();
  assertEquals(drained.state, "pending");
  second.ack();
  await drained.promise;
});

test("a drain does not wait for a publish that is withdrawn", async (t) => {
  const broker = t.open({ defaults: { capacity: 1 } });
  broker.subscribe("t");
  const { subscription } = record(broker, "t");
  await broker.publish("t", 1);
  const stop = new AbortController();
  track(broker.publish("t", 2, { signal: stop.signal }));
  const drained = track(subscription.drain());
  await t.quiet();
  assertEquals(drained.state, "pending");
  stop.abort();
  await drained.promise;
});

test("close returns at its timeout, aborts what is in hand and reports it", async (t) => {
  const broker = t.open();
  const signals = [];
  const hang = ({ signal }) => (signals.push(signal), never());
  const gate = Promise.withResolvers();
  record(broker, "t", { name: "hangs" }, hang);
  record(broker, "t", { name: "fails", retry: { maxAttempts: Infinity } }, () => fail());
  const loop = loopOver(broker.subscribe("t", { name: "loops" }), (m) => (hang(m), gate.promise));
  await broker.publishAll("t", range(3));
  await until(() => signals.length === 2);
  const closed = track(broker.close({ timeout: 60_000 }));
  broker.close({ timeout: 1000 });
  t.time.tick(999), await t.quiet();
  assertEquals([closed.state, signals[0].aborted], ["pending", false]);
  t.time.tick(1);
  assertEquals(await closed.promise, { abandoned: 9, deadLetters: 0 });
  assertEquals(signals.map(({ reason }) => reason.name), Array(2).fill("BrokerClosedError"));
  const [{ count, subscriptions }] = t.events("abandoned");
  assertEquals([count, subscriptions.toSorted()], [9, ["fails", "hangs", "loops"]]);
  gate.resolve();
  await assertRejects(() => loop, BrokerClosedError);
});

test("verdicts given during close count", async (t) => {
  const broker = t.open({ defaults: { partitions: 2 } });
  const gate = Promise.withResolvers();
  const { seen } = record(broker, "t", { retry: { maxAttempts: 1 } }, async ({ payload }) => {
    await gate.promise;
    if (payload === "bad") fail();
  });
  await broker.publishAll("t", ["good", "bad", "unread"]);
  await until(() => seen.length === 2);
  const closed = broker.close({ drain: false });
  await t.quiet();
  gate.resolve();
  assertEquals([await closed, seen.length], [{ abandoned: 1, deadLetters: 1 }, 2]);
});

test("close rejects the publishers that an unread subscription holds back", async (t) => {
  const broker = t.open({ defaults: { capacity: 1 } });
  broker.subscribe("t");
  await broker.publish("t", 0);
  const waiting = [broker.publish("t", 1), broker.publishAll("t", [2, 3])].map(track);
  await broker.close();
  for (const { promise } of waiting) await assertRejects(() => promise, BrokerClosedError);
});

test("a closed broker still hands over what it holds", "memory", async (t) => {
  const broker = t.open();
  const subscription = broker.subscribe("t");
  broker.subscribe("t", { group: "memberless" }).unsubscribe();
  await broker.publishAll("t", range(3));
  (await subscription.receive()).nack();
  assertEquals(await broker.close(), { abandoned: 3, deadLetters: 0 });
  assertEquals(payloads(await Array.fromAsync(subscription)), range(3));
  assertEquals([(await topicStats(broker)).published, await broker.deadLetters.list()], [3, []]);
});

test("await using drains a handler, but leaves a group's backlog", async (t) => {
  const broker = t.open();
  const [alone, member] = [{}, { group: "g" }].map((options) => record(broker, "t", options, turn));
  await broker.publishAll("t", range(20));
  await Promise.all([alone, member].map(({ subscription }) => subscription[Symbol.asyncDispose]()));
  assertEquals([alone.seen, await alone.subscription.finished], [range(20), { unread: 0 }]);
  const rest = await take(broker.subscribe("t", { group: "g" }), 20 - member.seen.length);
  assertEquals([...member.seen, ...payloads(rest)], range(20));
});

test("await using gives up at closeTimeout", async (t) => {
  const broker = t.open({ closeTimeout: 500 });
  const [first] = range(2).map(() => record(broker, "t", {}, never));
  await broker.publishAll("t", range(2));
  await until(() => first.seen.length === 1);
  for (const [n, resource] of [first.subscription, broker].entries()) {
    const disposed = resource[Symbol.asyncDispose]();
    await t.quiet(), t.time.tick(500), await disposed;
    assertEquals(t.events("abandoned")[n].count, 2);
  }
});

const LOOPS = {
  "a loop": (subscription) => subscription,
  "a loop of batches": (subscription) => subscription.batches({ size: 1 }),
};

for (const [loop, iterate] of Object.entries(LOOPS)) {
  for (const ending of ["aborted", "unsubscribed"]) {
    for (const wait of ["close", "drain"]) {
      test(`${wait} waits for the body of ${loop} that was ${ending}`, async (t) => {
        const broker = t.open();
        const stop = new AbortController();
        const entered = Promise.withResolvers();
        const gate = Promise.withResolvers();
        const { seen } = record(broker, "out");
        const subscription = broker.subscribe("t", { name: "s", signal: stop.signal });
        const looping = track(loopOver(iterate(subscription), async (item) => {
          entered.resolve();
          await gate.promise;
          await broker.publish("out", "last words");
          assertEquals(item.deadLetter("no"), true);
        }));
        await broker.publishAll("t", ["held", "discarded"]);
        await entered.promise;
        if (ending === "aborted") stop.abort();
        else subscription.unsubscribe();
        const waiting = track(broker[wait]());
        await t.quiet();
        assertEquals(waiting.state, "pending");
        gate.resolve();
        await waiting.promise;
        assertEquals(seen, ["last words"]);
        await looping.promise;
        assertEquals(await broker.close(), { abandoned: 0, deadLetters: 1 });
        const [{ letter }] = t.events("dead-letter");
        assertEquals([letter.subscription, letter.message.payload], ["s", "held"]);
      });
    }
  }
}

test("close gives up on the body of an unsubscribed loop at its timeout", async (t) => {
  const broker = t.open();
  const subscription = broker.subscribe("t", { name: "s" });
  await broker.publish("t", 1);
  const { value: message } = await subscription[Symbol.asyncIterator]().next();
  subscription.unsubscribe();
  const closed = track(broker.close({ timeout: 1000 }));
  await t.quiet();
  assertEquals(closed.state, "pending");
  t.time.tick(1000);
  assertEquals(await closed.promise, { abandoned: 1, deadLetters: 0 });
  assertEquals(message.signal.reason.name, "BrokerClosedError");
});

test("close reports each group without members under its own name", "memory", async (t) => {
  const broker = t.open();
  for (const [group, backlog] of Object.entries({ billing: 3, audit: 2 })) {
    broker.subscribe(group, { group, name: "worker" }).unsubscribe();
    await broker.publishAll(group, range(backlog));
  }
  assertEquals((await broker.close()).abandoned, 5);
  await t.quiet();
  const [{ count, subscriptions }] = t.events("abandoned");
  assertEquals([count, subscriptions.toSorted()], [5, ["audit", "billing"]]);
});

test("what is abandoned under one name adds up", async (t) => {
  const broker = t.open();
  for (const topic of ["a", "b"]) {
    const { seen, subscription } = record(broker, topic, { name: "worker" }, never);
    await broker.publish(topic, 0);
    await until(() => seen.length === 1);
    subscription.unsubscribe();
  }
  const { seen } = record(broker, "c", { name: "worker" }, never);
  await broker.publishAll("c", range(3));
  await until(() => seen.length === 1);
  await t.quiet();
  assertEquals((await broker.close({ timeout: 0 })).abandoned, 5);
  await t.quiet();
  const [{ count, subscriptions }] = t.events("abandoned");
  assertEquals([count, subscriptions], [5, ["worker"]]);
});

test("close without a drain stops a loop in its backlog, while it waits for another", async (t) => {
  const broker = t.open();
  const [slowGate, loopGate] = [Promise.withResolvers(), Promise.withResolvers()];
  const slow = record(broker, "t", {}, () => slowGate.promise);
  const seen = [];
  const loop = track(loopOver(broker.subscribe("t"), ({ payload }) => {
    seen.push(payload);
    return loopGate.promise;
  }));
  await broker.publishAll("t", range(3));
  await until(() => slow.seen.length === 1 && seen.length === 1);
  const closed = broker.close({ drain: false });
  await t.quiet();
  loopGate.resolve();
  await t.quiet();
  slowGate.resolve();
  assertEquals([(await closed).abandoned, seen], [4, [0]]);
  await assertRejects(() => loop.promise, BrokerClosedError);
});
