import { assert, assertEquals, assertRejects } from "@std/assert";
import { AT_ONCE, fail } from "../conformance/harness.ts";
import { range } from "../support/data.ts";
import { shiftClock, until } from "../support/waiting.ts";
import { ENGINES, test } from "./support.ts";

const SUBSCRIPTION = "messaging.destination.subscription.name";
const valuesOf = (points) => points.map(({ value }) => value.count ?? value);

/** A gauge is out of date if its server is slow to answer. */
const comesTo = (expected, read) => until(async () => String(await read()) === String(expected));

test("it counts what is sent, consumed and dead-lettered", async (t) => {
  const broker = t.open();
  const retry = { ...AT_ONCE, maxAttempts: 2 };
  await broker.subscribe("t", ({ payload }) => payload === 1 && fail(), { group: "g", retry })
    .ready;
  await broker.publishAll("t", range(3));
  await broker.publish("t", 3);
  await broker.schedule("t", 4, { delay: 1e9 });
  await assertRejects(() => broker.publish("t", 5, { key: 5 }));
  await broker.drain();

  const values = async (name, wanted?) => valuesOf(await t.points(name, wanted));
  const sent = "messaging.client.sent.messages";
  assertEquals(await values(sent, { "error.type": undefined }), [5]);
  assertEquals(await values(sent, { "error.type": "TypeError" }), [1]);
  assertEquals(await values("messaging.client.operation.duration"), [3, 1]);
  assertEquals(await values("messaging.client.consumed.messages", { [SUBSCRIPTION]: "g" }), [5]);
  for (const [outcome, count] of [["acknowledged", 3], ["retried", 1], ["dead-lettered", 1]]) {
    assertEquals(await values("messaging.process.duration", { "sluice.outcome": outcome }), [
      count,
    ]);
  }
  await comesTo([1], () => values("sluice.dead_letters"));
}, ENGINES);

test("lag and age are those of the group, with members or without", async (t) => {
  const broker = t.open();
  await broker.createGroup("g", "t");
  await broker.publishAll("t", range(3));
  const read = async () => {
    using _ = shiftClock(3_600_000);
    const [lag] = valuesOf(await t.points("sluice.subscription.lag", { [SUBSCRIPTION]: "g" }));
    const [age] = valuesOf(
      await t.points("sluice.subscription.oldest_age", { [SUBSCRIPTION]: "g" }),
    );
    return [lag, Math.round(age / 3600)];
  };
  await comesTo([3, 1], read);
  await broker.subscribe("t", () => {}, { group: "g", name: "member" }).drain();
  await comesTo([0, 0], read);
}, ENGINES);

test("subscriptions without a name share one series, which has the worst lag", async (t) => {
  const broker = t.open();
  for (const n of range(3)) {
    await broker.subscribe("t").ready;
    await broker.publish("t", n);
  }
  await broker.subscribe("t", () => {}).ready;
  await broker.publish("t", 3);
  await broker.drain();
  for (const [name, value] of [["sluice.subscription.lag", 4], ["messaging.process.duration", 1]]) {
    const points = await t.points(name);
    assertEquals(valuesOf(points), [value]);
    assert(!(SUBSCRIPTION in points[0].attributes));
  }
}, ["memory", "sqlite"]);

test("a lone subscription's lag includes what it has not been sent", async (t) => {
  const options = { defaults: { capacity: 5000 } };
  const [reader, writer] = [t.open(options), t.open({ ...options, telemetry: undefined })];
  await reader.subscribe("t", { name: "s" }).ready;
  await writer.publishAll("t", range(3000));
  await comesTo([3000], async () => valuesOf(await t.points("sluice.subscription.lag")));
}, ["shared sqlite", "nats"]);

test("a broker that has closed is asked no more", async (t) => {
  const [closed, open] = [t.open(), t.open()];
  closed.subscribe("old", { name: "s" });
  open.subscribe("new", { name: "s" });
  await closed.close();
  const points = await t.points("sluice.subscription.lag");
  assertEquals(points.map(({ attributes }) => attributes["messaging.destination.name"]), ["new"]);
});

test("a series that has gone ends with 0", async (t) => {
  const broker = t.open();
  const lags = async () => valuesOf(await t.points("sluice.subscription.lag")).sort();
  for (const name of ["deleted", "closed"]) await broker.createGroup(name, "t");
  await broker.publishAll("t", range(3));
  await comesTo([3, 3], lags);
  await broker.deleteGroup("deleted");
  await comesTo([0, 3], lags);
  await broker.close({ timeout: 0 });
  assertEquals(await lags(), [0, 0]);
}, ENGINES);

test("past the SDK's limit on series, the worst lag still shows", async (t) => {
  const broker = t.open();
  for (const n of range(2100)) broker.subscribe(`t${n}`, { name: `s${n}` });
  await broker.publishAll("t2050", range(7));
  assertEquals(Math.max(...valuesOf(await t.points("sluice.subscription.lag"))), 7);
});

test("a publishAll counts only what is accepted, and its refusal", async (t) => {
  const broker = t.open({ defaults: { capacity: 2 } });
  await broker.createGroup("g", "t");
  const stop = new AbortController();
  const sending = broker.publishAll("t", range(5), { signal: stop.signal });
  await until(async () => (await broker.stats()).topics[0].held === 2);
  stop.abort();
  await assertRejects(() => sending);
  const sent = await t.points("messaging.client.sent.messages");
  assertEquals(sent.map(({ attributes, value }) => [attributes["error.type"], value]), [[
    undefined,
    2,
  ], ["AbortError", 1]]);
}, ["memory", "shared sqlite"]);

test("a silent server keeps no other metric from being collected", async (t) => {
  const broker = t.open();
  await broker.createGroup("g", "t");
  await broker.publish("t", 1);
  await broker.createGroup("idle", "empty");
  const age = async () =>
    valuesOf(await t.points("sluice.subscription.oldest_age", { [SUBSCRIPTION]: "idle" }));
  await comesTo([0], age);
  t.server.freeze();
  try {
    const [sent, [blind]] = await Promise.all([t.points("messaging.client.sent.messages"), age()]);
    assertEquals(valuesOf(sent), [1]);
    assert(blind > 1, "The age grows while nothing is known");
  } finally {
    t.server.thaw();
  }
  await comesTo([0], age);
}, ["nats"]);
