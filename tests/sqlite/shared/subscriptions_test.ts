// What one broker's subscriptions mean for another's publishers.

import { assert, assertEquals, assertMatch, assertRejects } from "@std/assert";
import { DatabaseSync } from "node:sqlite";
import { joinInThread } from "../../brokers/shared_file.ts";
import {
  fail,
  HOUR,
  payloads,
  record,
  subscriptionStats,
  take,
} from "../../conformance/harness.ts";
import { range } from "../../support/data.ts";
import { realDelay, track, turn, turns, until } from "../../support/waiting.ts";
import { test } from "./support.ts";

test("a lone subscription holds another broker's publishers back, by name", async (t) => {
  const [reader, writer] = range(2).map(() => t.open({ defaults: { capacity: 200 } }));
  const slow = reader.subscribe("t", { name: "slow" });
  await writer.publishAll("t", range(200));
  await assertRejects(() => writer.publish("t", 0, { wait: false }), Error, 'held by "slow"');
  assertEquals((await subscriptionStats(writer, "slow")).lag, 200);
  const waiting = range(2).map((n) => track(writer.publish("t", n)));
  await take(slow, 1);
  await waiting[0].promise;
  assertEquals(waiting[1].state, "pending");
  slow.unsubscribe();
  await waiting[1].promise;
  await until(() => t.count("messages") + t.count("holds") + t.count("members") === 0);
});

test("one that skips gets the newest of what another broker publishes", async (t) => {
  const [reader, writer] = range(2).map(() => t.open({ defaults: { capacity: 5 } }));
  const subscription = reader.subscribe("t", { slow: "skip" });
  await writer.publishAll("t", range(3));
  await reader.stats();
  await writer.publishAll("t", range(20, 3));
  await turns(2);
  const got = await take(subscription, 5);
  assertEquals([payloads(got), got[0].skipped], [range(5, 18), 18]);
});

test("patterns follow topics that others make, through evictions", async (t) => {
  const [reader, writer] = [t.open({ maxTopics: 2 }), t.open({ maxTopics: 20 })];
  const readers = [{}, { group: "g" }].map((options) => record(reader, { match: "a.*" }, options));
  for (const n of range(18)) {
    await writer.publish(`a.${n % 6}`, n);
    await until(() => readers.every(({ seen }) => seen.length > n));
  }
  for (const { seen } of readers) assertEquals(seen, range(18));
  assertEquals((await reader.stats()).topics.length, 2);
  for (const { subscription } of readers) subscription.unsubscribe();
  await until(() => t.count("holds") + t.count("positions WHERE owner") === 0);
});

test("a flood from the broker that reads a topic keeps no other's publish out", async (t) => {
  const [worker, web] = range(2).map(() => t.open({ defaults: { capacity: 4 } }));
  const { seen } = record(worker, "t", { group: "g" }, turn);
  let published = false;
  const floods = range(12).map(async () => {
    while (!published) await worker.publish("t", "flood");
  });
  await until(() => seen.length > 10);
  await web.publish("t", "web");
  published = true;
  await Promise.all(floods);
  await until(() => seen.includes("web"));
});

test("another broker lists a group's retries, and counts what is unsettled", async (t) => {
  const [worker, operator] = range(2).map(() => t.open());
  const options = { group: "g", order: "key", retry: { minTimeout: HOUR, jitter: 0 } };
  record(worker, "t", options, ({ payload }) => payload === 1 && fail());
  const receipts = await Promise.all(range(4).map((n) => worker.publish("t", n, { key: `${n}` })));
  await until(async () => (await subscriptionStats(operator, "g")).lag === 1);
  const [{ message, attempts, error, retryAt }] = await operator.pending();
  assertEquals([message.payload, attempts, error.message], [1, 1, "boom"]);
  assert(retryAt > Date.now() + HOUR / 2);
  const { held, subscriptions: [{ oldestAt, members }] } = (await operator.stats()).topics[0];
  assertEquals([held, oldestAt, members], [1, receipts[1].timestamp, 1]);
});

test("a subscription fails if another broker makes a group of its name", async (t) => {
  const [one, two] = range(2).map(() => t.open());
  const lone = one.subscribe("t", { name: "g" });
  await two.createGroup("g", "t");
  assertMatch((await assertRejects(() => lone.finished)).message, /the name "g" is in use/);
  await one.publish("t", 1);
  assertEquals((await one.subscribe("t", { group: "g" }).receive()).payload, 1);
});

test("maxScheduled counts what every broker has scheduled", async (t) => {
  const [one, two] = range(2).map(() => t.open({ maxScheduled: 2 }));
  const add = (broker, id) => broker.schedule("t", id, { id, delay: HOUR });
  await add(one, "a"), await add(two, "b");
  await assertRejects(() => add(one, "c"), RangeError, "maxScheduled");
  await two.unschedule("t", "a");
  await add(one, "c");
});

test("a subscription that ends before it hears of a new partition holds nothing", async (t) => {
  const [publisher, reader] = range(2).map(() => t.open({ defaults: { capacity: 3 } }));
  await record(publisher, "t", { group: "g" }).subscription.ready;
  const { subscription } = record(reader, "t");
  await subscription.ready, await turns(2);
  await publisher.publish("t", 0);
  subscription.unsubscribe();
  await publisher.publishAll("t", range(9));
  assertEquals(t.count("holds"), 0);
});

test("news of other topics does not evict one whose publish is being committed", async (t) => {
  const [small, other] = [t.open({ maxTopics: 1 }), t.open()];
  const { seen, subscription } = record(small, { match: "*" }, { group: "g" });
  await subscription.ready, await other.stats(), await turns(5);
  await Promise.all([other.publish("a", 1), small.publish("b", 2)]);
  await until(() => seen.length === 2);
  assertEquals(t.count("partitions WHERE topic NOT IN (SELECT name FROM topics)"), 0);
});

function isLocked(path) {
  try {
    using db = new DatabaseSync(path, { readOnly: true });
    db.exec("PRAGMA schema_version");
    return false;
  } catch (error) {
    return /locked/.test(error.message);
  }
}

test("a broker that dies while all is quiet is found out once there is work", async (t) => {
  await using doomed = await joinInThread({ address: t.path });
  const broker = t.open();
  await broker.createGroup("g", "t");
  await doomed.subscribe({ group: "g" });
  const member = broker.subscribe("t", { group: "g" });
  await member.ready;
  doomed.lose();
  await until(() => !isLocked(`${t.path}-broker-1`)); // The thread takes a moment to end.
  await broker.publish("t", 1);
  assertEquals(payloads(await take(member, 1)), [1]);
  assertEquals(t.count("brokers"), 1);
});

test("workers with more topics than they may keep open come to rest", async (t) => {
  const workers = range(2).map(() => t.open({ maxTopics: 5 }));
  const records = workers.map((worker) => record(worker, { match: "*" }, { group: "g" }));
  const publisher = t.open();
  const handled = () => records.flatMap(({ seen }) => seen).length;
  for (const n of range(40)) {
    await publisher.publish(`t${n % 20}`, n);
    await until(() => handled() === n + 1);
  }
  // This is longer than an assignee has to claim a partition.
  const quiet = async () => {
    const before = t.version();
    await realDelay(600);
    return t.version() === before;
  };
  assert(await quiet() || await quiet() || await quiet());
});

test("a stall does not call a group deserted that another broker reads", async (t) => {
  const [worker, web] = range(2).map(() => t.open({ defaults: { capacity: 1 }, stallTimeout: 20 }));
  const member = worker.subscribe("t", { group: "g" });
  await member.ready, await web.publish("t", 0);
  const waiting = web.publish("t", 1);
  assertMatch(await until(() => t.events("stall")[0]), /"g" \(it is read by another broker/);
  await take(member, 1), await waiting;
});

test("a batch does not linger while another broker's publishers are out of room", async (t) => {
  const [worker, web] = range(2).map(() => t.open({ defaults: { capacity: 10 } }));
  const member = worker.subscribe("t", { group: "g" });
  await member.ready;
  const published = web.publishAll("t", range(30));
  const seen = [];
  for await (const batch of member.batches({ size: 100, linger: HOUR })) {
    if (seen.push(...payloads(batch)) === 30) break;
  }
  assertEquals([seen, await published], [range(30), 30]);
});

test("each handover that waits for a handler raises a stall, which names the message", async (t) => {
  const options = { defaults: { partitions: 2 }, stallTimeout: 100 };
  const [old, next] = [t.open(options), t.open(options)];
  const gate = Promise.withResolvers();
  const handed = [];
  for (const name of ["deleted", "one", "other"]) {
    const first = record(old, name, { group: name, concurrency: 2 }, () => gate.promise);
    const held = await Promise.all(range(2).map((n) => old.publish(name, n)));
    await until(() => first.seen.length === 2);
    await old.publishAll(name, range(2, 2));
    const second = record(next, name, { group: name });
    const stall = await until(() => t.events("stall").find((text) => text.includes(`"${name}"`)));
    assertMatch(stall, /^Handing a partition to another broker is stuck .* \(its handler/);
    assert(held.some(({ id }) => stall.includes(`${id} in hand`)), stall);
    if (name === "deleted") await next.deleteTopic(name);
    else handed.push(second);
  }
  gate.resolve();
  await until(() => handed.every(({ seen }) => seen.length === 1));
});

test("stats count another broker's members before a topic has any message", async (t) => {
  const [worker, web] = [t.open(), t.open()];
  await worker.subscribe("t", { group: "g" }).ready;
  assertEquals((await subscriptionStats(web, "g")).members, 1);
});
