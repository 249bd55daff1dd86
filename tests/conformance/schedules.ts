// `schedule` and `unschedule`. What needs a process or the real clock is in ../schedule_test.ts.

import { BrokerClosedError, InvalidPayloadError } from "@sluice/broker";
import { assert, assertEquals, assertRejects } from "@std/assert";
import { ODD_NAMES, range } from "../support/data.ts";
import { turn, until } from "../support/waiting.ts";
import { DAY, HOUR, payloads, record, take, test, topicStats } from "./harness.ts";

const scheduled = async (broker, topic = "t") => (await topicStats(broker, topic)).scheduled;

/** Waits until `count` are left in the schedule, and the others have been handled. */
async function untilLeft(broker, count, topic = "t") {
  await until(async () => await scheduled(broker, topic) === count);
  await broker.drain();
}

test("a scheduled message waits outside the log, and is then like any other", async (t) => {
  const broker = t.open({ defaults: { capacity: 1, retention: {} } });
  const subscription = broker.subscribe("t");
  const at = t.time.now + HOUR;
  const options = { delay: HOUR, id: "wait", key: "k", headers: { a: "b" } };
  assertEquals(await broker.schedule("t", "later", options), { id: "wait", topic: "t", at });
  options.headers.a = "changed";
  const generated = await Promise.all(range(2).map((n) => broker.schedule("t", n, { delay: DAY })));
  assert(generated[0].id !== generated[1].id);
  const { held, published, waitingPublishers, subscriptions: [{ lag }] } = await topicStats(broker);
  assertEquals([await scheduled(broker), held, published, waitingPublishers, lag], [3, 0, 0, 0, 0]);

  const direct = await broker.publish("t", "now", { wait: false });
  await take(subscription, 1);
  await t.pass(HOUR - 1);
  assertEquals([await scheduled(broker), (await topicStats(broker)).published], [3, 1]);
  await t.pass(1);
  const [{ id, offset, timestamp, key, headers, payload, attempt }] = await take(subscription, 1);
  assertEquals([payload, key, headers, timestamp, attempt], ["later", "k", { a: "b" }, at, 1]);
  assertEquals([direct.offset, offset], [0, 1]);
  assert(id !== "wait" && id !== direct.id);
  assertEquals((await broker.subscribe("t", { from: { after: direct.id } }).receive()).id, id);
  assertEquals(await broker.unschedule("t", "wait"), false);
  assertEquals(await broker.unschedule("t", generated[0].id), true);
  await untilLeft(broker, 1);
});

test("scheduled messages go by due time, and ties in the order of the calls", async (t) => {
  const broker = t.open();
  const { seen } = record(broker, "t");
  const dueIn = (n) => 1000 + n * 7 % 5 * 1000;
  await Promise.all(range(20).map((n) => broker.schedule("t", n, { delay: dueIn(n) })));
  const expected = range(20).sort((a, b) => dueIn(a) - dueIn(b));
  await t.pass(1000);
  await untilLeft(broker, 16);
  assertEquals(seen.map(dueIn), Array(4).fill(1000));
  // The rest are all overdue by the time that the broker can act.
  await t.pass(HOUR);
  await untilLeft(broker, 0);
  assertEquals(seen.map(dueIn), expected.map(dueIn));
  assertEquals(t.is("owner") ? seen : seen.sort(), t.is("owner") ? expected : expected.sort());
});

test("a schedule in the past means now, and one years ahead is not early", async (t) => {
  const broker = t.open();
  const { seen } = record(broker, "t");
  const { now } = t.time;
  const far = now + 3 * 365 * DAY;
  assertEquals((await broker.schedule("t", "far", { at: new Date(far) })).at, far);
  assertEquals((await broker.schedule("t", "last", { at: 8.64e15 })).at, 8.64e15);
  for (const when of [{ at: now - DAY }, { at: new Date(0) }, { at: -1 }, { delay: 0 }]) {
    assertEquals((await broker.schedule("t", "now", when)).at, now);
  }
  await until(() => seen.length === 4);
  // The first step is past the longest delay that `setTimeout` takes.
  for (const step of [2 ** 31, far - now - 2 ** 31 - 1]) {
    await t.pass(step);
    assertEquals([seen.length, await scheduled(broker)], [4, 2]);
  }
  await t.pass(1);
  await untilLeft(broker, 1);
  assertEquals(seen.slice(4), ["far"]);
});

test("schedule checks its arguments and its payload at once, and names what is wrong", async (t) => {
  const validate = (value) => value === "bad" ? { issues: [{ message: "is bad" }] } : { value };
  const schema = { "~standard": { version: 1, vendor: "test", validate } };
  const broker = t.open({ defaults: { schema } });
  await broker.schedule("t", "kept", { delay: HOUR, id: "a" });
  for (
    const [options, Kind, text] of [
      [{ delay: NaN }, RangeError, "delay must be"],
      [{ delay: -1 }, RangeError, "delay must be"],
      [{ delay: Infinity }, RangeError, "delay must be"],
      [{ delay: "1" }, TypeError, "delay must be"],
      [{ at: NaN }, RangeError, "at must be"],
      [{ at: Infinity }, RangeError, "at must be"],
      [{ at: new Date(NaN) }, RangeError, "at must be a valid Date"],
      [{ at: "2030-01-01" }, TypeError, "at must be"],
      [{ delay: 1, at: 1 }, TypeError, "either delay or at, got both"],
      [{}, TypeError, "either delay or at, got neither"],
      [{ delay: 1, id: "" }, TypeError, "id must be"],
      [{ delay: 1, idempotencyKey: "" }, TypeError, "idempotencyKey must be"],
      [{ delay: 1, key: 1 }, TypeError, "key must be"],
      [{ delay: 1, headers: { a: 1 } }, TypeError, 'header "a" must be'],
      [{ delay: 1, wait: false }, TypeError, 'unknown option "wait"'],
    ]
  ) await assertRejects(() => broker.schedule("t", 0, { id: "a", ...options }), Kind, text);
  await assertRejects(() => broker.schedule("t", 0), TypeError, "got neither");
  await assertRejects(() => broker.schedule("t.*", 0, { delay: 1 }), TypeError, "a topic name");
  await assertRejects(() => broker.unschedule("t", ""), TypeError, "the id must be");
  const replaceWith = (payload) => () => broker.schedule("t", payload, { delay: 1, id: "a" });
  await assertRejects(replaceWith("bad"), InvalidPayloadError, "is bad");
  if (t.is("durable")) await assertRejects(replaceWith(() => {}), InvalidPayloadError);

  const { seen } = record(broker, "t");
  await t.pass(HOUR);
  await untilLeft(broker, 0);
  assertEquals(seen, ["kept"]);
  await broker.close();
  await assertRejects(replaceWith(0), BrokerClosedError);
  await assertRejects(() => broker.unschedule("t", "a"), BrokerClosedError);
});

test("scheduling an id again replaces it, on that topic alone", async (t) => {
  const broker = t.open({ defaults: { clone: true } });
  const got = [];
  const start = t.time.now;
  broker.subscribe(["t", "u"], (m) => void got.push([m.payload.n, m.key, m.timestamp - start]));
  const put = (topic, id, n, delay, key?) => broker.schedule(topic, { n }, { id, delay, key });
  await put("u", "later", "other topic", 1000);
  await put("t", "later", "old", 1000, "old key");
  await put("t", "sooner", "old", HOUR);
  await t.pass(999);
  const payload = { n: "postponed" };
  await Promise.all([
    put("t", "later", "overtaken", 1000),
    broker.schedule("t", payload, { id: "later", delay: 2001 }),
    put("t", "sooner", "advanced", 1001, "new key"),
  ]);
  payload.n = "changed";
  assertEquals([await scheduled(broker), await scheduled(broker, "u")], [2, 1]);
  for (const [n, step] of [1, 1000, 1000].entries()) {
    await t.pass(step);
    await until(() => got.length > n);
  }
  await t.pass(HOUR);
  await untilLeft(broker, 0);
  assertEquals(got, [
    ["other topic", undefined, 1000],
    ["advanced", "new key", 2000],
    ["postponed", undefined, 3000],
  ]);
});

test("unschedule says whether it was still waiting, and an id is any text", async (t) => {
  const broker = t.open();
  const { seen } = record(broker, "t");
  const long = "x".repeat(5000);
  const cancelled = [...ODD_NAMES, "*", ">", "a.b", "\0", "a\r\nb", "\ud800", `${long}1`, "Case"];
  const kept = [" ", "a", "a~b", "\0a", "\ud801", `${long}2`, "case"];
  const ids = [...cancelled, ...kept];
  const receipts = await Promise.all(ids.map((id, n) => broker.schedule("t", n, { id, delay: 9 })));
  assertEquals(receipts.map(({ id }) => id), ids);
  assertEquals(await broker.unschedule("unused", "a"), false);
  for (const expected of [true, false]) {
    const results = await Promise.all(cancelled.map((id) => broker.unschedule("t", id)));
    assertEquals(results, cancelled.map(() => expected));
  }
  const [, ...results] = await Promise.all([
    broker.schedule("t", "not awaited", { id: "race", delay: 9 }),
    broker.unschedule("t", "race"),
    broker.unschedule("t", "race"),
  ]);
  assertEquals(results, [true, false]);
  await t.pass(9);
  await untilLeft(broker, 0);
  assertEquals(seen.map((n) => ids[n]).sort(), kept.sort());
  assertEquals((await broker.stats()).topics.map(({ name }) => name), ["t"]);
});

test("on a full topic a scheduled message waits alone, and can be cancelled", async (t) => {
  const broker = t.open({ defaults: { capacity: 1 } });
  const subscription = broker.subscribe("t");
  const other = record(broker, "u");
  await broker.publish("t", "fills it");
  await broker.schedule("t", "cancelled", { id: "a", delay: 1000 });
  await broker.schedule("t", "due", { id: "b", delay: 2000 });
  await broker.schedule("t", "cancelled behind", { id: "c", delay: 3000 });
  await broker.schedule("u", "elsewhere", { delay: 4000 });
  await t.pass(4000);
  await until(() => other.seen.length === 1);
  // Those that are due are not replaced. The second "b" is not due, so the third replaces it.
  await broker.schedule("t", "cancelled too", { id: "a", delay: 1000 });
  await broker.schedule("t", "replaced", { id: "b", delay: 1000 });
  await broker.schedule("t", "again", { id: "b", delay: 2000 });
  assertEquals(await scheduled(broker), 5);
  for (const id of "ac") assertEquals(await broker.unschedule("t", id), true);
  assertEquals([await broker.unschedule("t", "a"), await scheduled(broker)], [false, 2]);
  await t.pass(HOUR);
  const messages = await take(subscription, 3);
  assertEquals(payloads(messages), ["fills it", "due", "again"]);
  assertEquals(messages[1].timestamp, t.time.now);
  await untilLeft(broker, 0);
  assertEquals((await topicStats(broker)).published, 3);
});

test("maxScheduled bounds all topics together, and deleteTopic discards a schedule", async (t) => {
  const broker = t.open({ maxScheduled: 3, defaults: { capacity: 1 } });
  const put = (topic, id, delay = HOUR) => broker.schedule(topic, id, { id, delay });
  const assertFull = () => assertRejects(() => put("u", "extra"), RangeError, "maxScheduled (3)");
  broker.subscribe("t");
  const other = record(broker, "u");
  await broker.publish("t", "fills it");
  await put("t", "due", 0), await put("t", "waiting"), await put("u", "cancelled");
  await assertFull();
  await put("u", "cancelled", DAY);
  await broker.unschedule("u", "cancelled");
  await put("u", "published", 1000);
  await assertFull();
  await t.pass(1000);
  await untilLeft(broker, 0, "u");
  await put("u", "kept");
  await assertFull();

  await broker.deleteTopic("t");
  assertEquals(await broker.unschedule("t", "waiting"), false);
  const { seen } = record(broker, "t");
  await put("t", "new", 2 * HOUR), await put("t", "newer", 3 * HOUR);
  await assertFull();
  await t.pass(DAY);
  await untilLeft(broker, 0), await untilLeft(broker, 0, "u");
  assertEquals([seen, other.seen], [["new", "newer"], ["published", "kept"]]);
});

test("drain and close wait only for scheduled messages that are due", async (t) => {
  const broker = t.open();
  const { seen } = record(broker, "t", {}, async ({ payload }) => {
    if (payload !== "at close") return;
    await broker.schedule("t", "follows", { delay: 0 });
    await broker.schedule("t", "falls due while closing", { delay: 1000 });
    t.time.tick(1000);
  });
  await broker.schedule("t", "tomorrow", { delay: DAY });
  await broker.schedule("t", "at drain", { delay: 1000 });
  await broker.schedule("t", "at close", { delay: 2000 });
  await broker.drain();
  assertEquals(seen, []);
  t.time.tick(1000);
  await broker.drain();
  assertEquals(seen, ["at drain"]);
  t.time.tick(1000);
  const { abandoned } = await broker.close();
  assertEquals(seen, ["at drain", "at close", "follows"]);
  assertEquals(abandoned, t.is("durable") ? 0 : 2);
  if (t.is("durable")) assertEquals(await scheduled(t.open()), 2);
  else assertEquals(t.events("abandoned").map(({ count }) => count), [2]);
});

test("a schedule outlives its broker, and is taken up on first use", "durable", async (t) => {
  const first = t.open();
  const topics = ["subscribed", "published", "scheduled"];
  for (const topic of topics) await first.schedule(topic, topic, { delay: HOUR, key: "k" });
  for (const id of ["cancelled", "replaced"]) await first.schedule("t", "old", { id, delay: DAY });
  await first.close();
  t.time.tick(2 * HOUR);

  const second = t.open();
  for (const topic of topics) assertEquals(await scheduled(second, topic), 1);
  await t.pass(HOUR);
  for (const topic of topics) assertEquals(await scheduled(second, topic), 1);
  // Whoever subscribes in the turn of the first use gets what fell due while nothing ran.
  const uses = [
    second.subscribe("subscribed").ready,
    second.publish("published", "direct"),
    second.schedule("scheduled", "far", { delay: 9 * DAY }),
  ];
  await Promise.resolve();
  const { seen } = record(second, topics);
  await Promise.all(uses);
  await until(() => seen.length >= 3);
  assertEquals(seen.sort(), topics.toSorted());
  assertEquals(await second.unschedule("t", "cancelled"), true);
  await second.schedule("t", "new", { id: "replaced", delay: DAY });
  await second.close();

  const third = t.open();
  const last = record(third, ["t", ...topics]);
  await t.pass(DAY);
  await untilLeft(third, 0);
  assertEquals(last.seen, ["new"]);
});

test("a pattern takes up the schedules that it matches", ["durable", "owner"], async (t) => {
  const first = t.open();
  for (const topic of ["a.x", "a.y", "b"]) await first.schedule(topic, topic, { delay: HOUR });
  await first.close();
  t.time.tick(HOUR);
  const second = t.open();
  const { seen } = record(second, { match: "a.*" });
  await second.drain();
  assertEquals([seen.sort(), await scheduled(second, "b")], [["a.x", "a.y"], 1]);
});

test("several brokers share a schedule, and publish each message once", "shared", async (t) => {
  const brokers = range(3).map(() => t.open());
  const { seen, subscription } = record(brokers[0], "t");
  await subscription.ready;
  const put = (n, payload, id) => brokers[n % 3].schedule("t", payload, { id, delay: HOUR });
  await Promise.all(range(30).map((n) => put(n, n, `${n}`)));
  await put(1, 30, "0");
  const cancels = await Promise.all([0, 2].map((n) => brokers[n].unschedule("t", "1")));
  assertEquals([cancels.sort(), await scheduled(brokers[2])], [[false, true], 29]);
  await brokers[1].close();
  await t.pass(HOUR);
  await brokers[2].drain();
  await untilLeft(brokers[0], 0);
  assertEquals(seen.sort((a, b) => a - b), range(29, 2));
});

test("one timer serves every schedule, and a fake week is one step", "owner", async (t) => {
  const broker = t.open();
  const topics = range(10).map((n) => `t${n}`);
  const { seen } = record(broker, topics);
  const { setTimeout, clearTimeout } = globalThis;
  const timers = new Set();
  globalThis.setTimeout = (...args) => {
    const timer = setTimeout(...args);
    timers.add(timer);
    return timer;
  };
  globalThis.clearTimeout = (timer) => (timers.delete(timer), clearTimeout(timer));
  try {
    for (const n of range(10).reverse()) {
      await broker.schedule(topics[n], n, { delay: (n + 1) * 7 * DAY });
    }
  } finally {
    Object.assign(globalThis, { setTimeout, clearTimeout });
  }
  assertEquals(timers.size, 1);
  const start = t.time.now;
  for (const weeks of range(10, 1)) {
    t.time.next();
    await t.quiet();
    assertEquals([seen, t.time.now - start], [range(weeks), weeks * 7 * DAY]);
  }
  await broker.schedule("t0", 0, { id: "a", delay: DAY });
  await broker.unschedule("t0", "a");
  await turn();
  assertEquals(t.time.next(), false);
});

test("at maxTopics a topic with a schedule stays", "owner", async (t) => {
  const broker = t.open({ maxTopics: 2 });
  await broker.schedule("t", "kept", { delay: HOUR });
  for (const n of range(3)) await broker.publish(`other${n}`, n), await t.quiet();
  await broker.schedule("u", "cancelled", { id: "a", delay: HOUR });
  await assertRejects(() => broker.publish("v", 0), RangeError, "maxTopics (2)");
  await broker.unschedule("u", "a");
  await broker.publish("v", 0);
  const { seen } = record(broker, "t");
  await t.pass(HOUR);
  await untilLeft(broker, 0);
  assertEquals(seen, ["kept"]);
});

test("due messages keep their turn among the publishes that wait", "owner", async (t) => {
  const broker = t.open({ defaults: { capacity: 1 } });
  const subscription = broker.subscribe("t");
  for (const n of range(3)) await broker.schedule("t", `due ${n}`, { delay: 10 });
  await broker.publish("t", "fills");
  broker.publish("t", "before");
  await t.pass(11);
  for (const n of range(9)) broker.publish("t", n);
  const seen = [];
  while (seen.length < 14) {
    const message = await subscription.receive();
    seen.push(message.payload);
    await t.quiet();
    message.ack();
  }
  assertEquals(seen, ["fills", "before", "due 0", "due 1", "due 2", ...range(9)]);
});

test("a worker that ends at once leaves overdue messages to its group", "durable", async (t) => {
  const first = t.open();
  await first.createGroup("g", "t");
  await first.schedule("t", "overdue", { delay: HOUR });
  await first.close();
  await t.pass(HOUR);
  const seen = [];
  for (const _ of range(2)) {
    const broker = t.open();
    seen.push(...await Array.fromAsync(broker.subscribe("t", { group: "g", until: "end" })));
    await broker.close();
  }
  assertEquals(payloads(seen), ["overdue"]);
});

test("scheduling on one topic keeps no other from being evicted", "owner", async (t) => {
  const broker = t.open({ maxTopics: 2 });
  await broker.publish("idle", 0);
  await Promise.all([broker.schedule("t", 1, { delay: HOUR }), broker.publish("new", 2)]);
  assertEquals((await broker.stats()).topics.map(({ name }) => name).sort(), ["new", "t"]);
});
