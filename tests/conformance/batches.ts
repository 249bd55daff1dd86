import { assertEquals, assertThrows } from "@std/assert";
import { range } from "../support/data.ts";
import { track, until } from "../support/waiting.ts";
import { AT_ONCE, payloads, record, subscriptionStats, test } from "./harness.ts";

function collect(subscription, options) {
  const got = [];
  const loop = track((async () => {
    for await (const batch of subscription.batches(options)) got.push(payloads(batch));
  })());
  return { got, loop };
}

test("a batch goes when it is full, or once it has lingered", async (t) => {
  const broker = t.open();
  const { got } = collect(broker.subscribe("t"), { size: 3, linger: 100 });
  await broker.publishAll("t", range(4));
  await until(() => got.length === 1), await t.quiet();
  t.time.tick(60);
  await broker.publish("t", 4);
  t.time.tick(39), await t.quiet();
  assertEquals(got, [[0, 1, 2]]);
  t.time.tick(1);
  await until(() => got.length === 2);
  assertEquals(got[1], [3, 4]);
});

test("a batch stops lingering when publishers wait, and on drain and close", async (t) => {
  const broker = t.open({ defaults: { capacity: 3 } });
  const subscription = broker.subscribe("t");
  const { got, loop } = collect(subscription, { size: 100, linger: Infinity });
  await broker.publishAll("t", range(4));
  await subscription.drain();
  await broker.publish("t", 4);
  await broker.close();
  await loop.promise;
  assertEquals(got.flat(), range(5));
  if (t.is("owner")) assertEquals(got, [[0, 1, 2], [3], [4]]);
});

test("a batch holds one partition", async (t) => {
  const broker = t.open({ defaults: { partitions: 2 } });
  const subscription = broker.subscribe("t");
  await broker.publishAll("t", range(6));
  await t.quiet();
  const { got } = collect(subscription, { size: 3, linger: Infinity });
  await broker.drain();
  assertEquals(got.sort(), [[0, 2, 4], [1, 3, 5]]);
});

test("a failed batch comes again with the members it has left", async (t) => {
  const broker = t.open();
  const subscription = broker.subscribe("t", { retry: AT_ONCE });
  await broker.publishAll("t", range(6));
  const batches = subscription.batches({ size: 3, linger: Infinity });
  const { value: first } = await batches.next();
  assertEquals([first[1].deadLetter("bad"), first[1].deadLetter(), first[0].ack], [
    true,
    false,
    undefined,
  ]);
  assertEquals([first.nack(), first.ack(), first[0].deadLetter()], [true, false, false]);
  const { value: second } = await batches.next();
  assertEquals([payloads(second), second[0].attempt], [[0, 2], 2]);
  const { value: third } = await batches.next();
  third.deadLetter("all bad");
  await subscription.drain();
  const letters = await broker.deadLetters.list();
  assertEquals(letters.map(({ message }) => message.payload), [1, 3, 4, 5]);
});

test("leaving a loop of batches gives the batch back to the group", "owner", async (t) => {
  const broker = t.open();
  const first = broker.subscribe("t", { group: "g" });
  await broker.publishAll("t", range(4));
  for await (const _ of first.batches({ size: 3 })) break;
  const { got } = collect(broker.subscribe("t", { group: "g" }), { size: 2 });
  await broker.drain();
  assertEquals(got, [[0, 1], [2], [3]]);
});

test("batches refuse bad options and key order", (t) => {
  const broker = t.open();
  assertThrows(() => broker.subscribe("t").batches(), TypeError, "size is required");
  assertThrows(() => broker.subscribe("t").batches({ size: 0 }), RangeError, "size must be");
  const byKey = broker.subscribe("t", { order: "key" });
  assertThrows(() => byKey.batches({ size: 2 }), TypeError, 'order: "partition"');
});

const DEPARTURES = {
  "unsubscribes": ({ subscription }) => subscription.unsubscribe(),
  "is aborted": ({ stop }) => stop.abort(),
  "ends its loop": ({ batches }) => batches.return(),
};

/** Returns a member that has gathered one message, and would linger over it for `linger` ms. */
async function lingering(t, broker, linger) {
  const stop = new AbortController();
  const subscription = broker.subscribe("t", { group: "g", signal: stop.signal });
  const batches = subscription.batches({ size: 10, linger });
  track(batches.next());
  await broker.publish("t", "gathered");
  await t.quiet();
  return { subscription, stop, batches };
}

for (const [departs, depart] of Object.entries(DEPARTURES)) {
  test(`a handler gets at once what a member gathered before it ${departs}`, "owner", async (t) => {
    const broker = t.open();
    const leaver = await lingering(t, broker, Infinity);
    const got = [];
    record(broker, "t", { group: "g" }, ({ payload, attempt }) => got.push([payload, attempt]));
    await t.quiet();
    depart(leaver);
    await t.quiet();
    assertEquals(got, [["gathered", 1]]);
  });

  test(`a shorter linger takes over from a member that ${departs}`, "owner", async (t) => {
    const broker = t.open();
    const leaver = await lingering(t, broker, Infinity);
    const { got } = collect(broker.subscribe("t", { group: "g" }), { size: 10, linger: 50 });
    await t.quiet();
    depart(leaver);
    await t.quiet();
    t.time.tick(49);
    await t.quiet();
    assertEquals(got, []);
    t.time.tick(1);
    await t.quiet();
    assertEquals(got, [["gathered"]]);
  });
}

test("a new member does not inherit the linger of one that has left", "owner", async (t) => {
  const broker = t.open();
  const leaver = await lingering(t, broker, 60_000);
  leaver.subscription.unsubscribe();
  const { got } = collect(broker.subscribe("t", { group: "g" }), { size: 10, linger: 50 });
  await t.quiet();
  t.time.tick(50);
  await t.quiet();
  assertEquals(got, [["gathered"]]);
});

test("of a batch that was given back, a retry stays ahead of the rest", "owner", async (t) => {
  const broker = t.open();
  const first = broker.subscribe("t", { group: "g" });
  await broker.publishAll("t", range(3));
  for await (const _ of first.batches({ size: 3 })) break;
  const second = broker.subscribe("t", { group: "g", retry: AT_ONCE });
  (await second.receive()).nack();
  const { payload, attempt } = await second.receive();
  assertEquals([payload, attempt], [0, 3]);
});

test('the last batch before until: "end" has nothing that came later', async (t) => {
  const broker = t.open({ defaults: { retention: {} } });
  await broker.publishAll("t", range(3));
  const subscription = broker.subscribe("t", { from: "earliest", until: "end" });
  await subscription.ready;
  await broker.publishAll("t", range(3));
  const { got, loop } = collect(subscription, { size: 10 });
  await loop.promise;
  assertEquals(got.flat(), range(3));
});

test("a batch that is emptied and then given back holds nothing up", "owner", async (t) => {
  const broker = t.open({ defaults: { capacity: 1 } });
  const first = broker.subscribe("t", { group: "g" });
  await broker.publish("t", "bad");
  const batches = first.batches({ size: 10 });
  (await batches.next()).value[0].deadLetter();
  await until(async () => (await subscriptionStats(broker, "g")).lag === 0);
  assertEquals((await subscriptionStats(broker, "g")).inFlight, 0);
  await batches.return();
  const { seen } = record(broker, "t", { group: "g" });
  await broker.publish("t", "good");
  await broker.drain();
  assertEquals(seen, ["good"]);
});
