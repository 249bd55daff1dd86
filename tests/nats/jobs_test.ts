// Groups without order.

import { TopicFullError } from "@sluice/broker";
import { assert, assertEquals, assertRejects } from "@std/assert";
import {
  fail,
  HOUR,
  payloads,
  record,
  subscriptionStats,
  take,
  topicStats,
} from "../conformance/harness.ts";
import { range } from "../support/data.ts";
import { never, realDelay, track, until, withinPatience } from "../support/waiting.ts";
import { join, natsTest, startServer } from "./server.ts";
import { foundGroup, test } from "./support.ts";

const JOBS = { group: "g", order: "none" };
const SMALL = { defaults: { capacity: 5 } };
const PARTITIONED = { defaults: { partitions: 4 } };

const sorted = (numbers) => numbers.toSorted((a, b) => a - b);

test("workers in two brokers share one partition", {}, async (one, two) => {
  await one.createGroup("g", "t", { order: "none" });
  await one.publishAll("t", range(500));
  const gate = Promise.withResolvers();
  const workers = [one, two].map((broker) =>
    record(broker, "t", { ...JOBS, concurrency: 10 }, () => gate.promise)
  );
  await until(() => workers.every(({ seen }) => seen.length === 10));
  gate.resolve();
  await Promise.all([one.drain(), two.drain()]);
  assertEquals(sorted(workers.flatMap(({ seen }) => seen)), range(500));
  assertEquals((await topicStats(one)).held, 0);
});

test("one worker gets the jobs oldest first", {}, async (one, _, { api }) => {
  // If the machine stalls the worker for 200 ms, it hands jobs back and later ones may pass them.
  for (const topic of ["a", "b", "c", "d"]) {
    const member = one.subscribe(topic, { ...JOBS, group: topic });
    await one.publishAll(topic, range(3000));
    const seen = payloads(await take(member, 3000));
    const { state } = await api(`STREAM.INFO.sluice_waiting_${topic}`);
    if (state.last_seq === 0) return assertEquals(seen, range(3000));
    assertEquals(sorted(seen), range(3000));
  }
  throw new Error("The worker handed jobs back every time");
});

test("a broker that subscribes again gets the backlog", {}, async (one, two) => {
  const first = record(one, "t", JOBS);
  await one.publishAll("t", range(20));
  await until(() => first.seen.length === 20);
  await realDelay(200); // It waits on its pulls by now.
  await first.subscription[Symbol.asyncDispose]();
  await two.publishAll("t", range(300));
  const { seen } = record(one, "t", JOBS);
  await until(() => seen.length === 300);
});

test("what a busy worker has fetched goes to another, unspent", {}, async (one, two) => {
  const busy = record(one, "t", { ...JOBS, concurrency: 1 }, (m) => m.payload === 300 && never());
  await one.publishAll("t", range(400));
  await until(() => busy.seen.length === 301);
  const others = await take(two.subscribe("t", JOBS), 99);
  assertEquals(sorted(payloads(others)), range(99, 301));
  assert(others.every(({ attempt }) => attempt === 1));
});

for (
  const [what, hold] of [["in backoff", (m) => m.nack("no", { delay: HOUR })], ["in hand", never]]
) {
  test(`a job ${what} takes one place, and holds no one up`, SMALL, async (one, two) => {
    const { seen } = record(one, "t", JOBS, (message) => message.payload < 0 && hold(message));
    await one.publish("t", -1);
    await two.publishAll("t", range(100));
    await until(async () => (await subscriptionStats(two, "g")).lag === 1);
    assertEquals([seen, (await topicStats(two)).held], [range(101, -1), 0]);

    await two.publishAll("t", [-2, -3, -4, -5]);
    await until(async () => (await topicStats(two)).held === 0);
    await assertRejects(() => two.publish("t", 0, { wait: false }), TopicFullError, '"g"');
    await one.deleteGroup("g");
    await two.publish("t", 0);
  });
}

test("a job comes back as it was, to any broker, and not early", {}, async (one, two) => {
  const first = one.subscribe("t", JOBS);
  await one.publish("t", new Map([[1, "é"]]), { key: "k\n", headers: { a: "b" } });
  const before = await first.receive();
  const start = Date.now();
  before.nack(new Error("down", { cause: "dns" }), { delay: 400 });
  await one.close({ drain: false });
  const second = two.subscribe("t", JOBS);
  const after = await second.receive();
  assert(Date.now() - start >= 400);
  assertEquals({ ...after }, { ...before, attempt: 2 });
  after.nack(new Error("still down", { cause: "dns" }), { delay: 0, countAttempt: false });
  second.unsubscribe();
  record(two, "t", { ...JOBS, retry: { maxAttempts: 1 } });
  await two.drain();
  const [{ message, error, attempts }] = await two.deadLetters.list();
  assertEquals([message.id, error.cause, attempts], [before.id, "dns", 1]);
});

test("jobs of the largest size run out of attempts too", {}, async (one, _two, { connection }) => {
  const retry = { maxAttempts: 3, minTimeout: 1 };
  const { subscription } = record(one, "t", { ...JOBS, retry }, () => fail("é".repeat(9000)));
  await subscription.ready;
  await one.publish("t", "x".repeat(2 ** 20 - 258));
  await connection.request("sluice.topic.t.0", JSON.stringify("x".repeat(2 ** 20 - 2)));
  await one.drain();
  assertEquals((await one.deadLetters.list()).map(({ attempts }) => attempts), [3, 3]);
});

test("a retry that is due goes before the backlog of a busy worker", {}, async (one) => {
  const worker = one.subscribe("t", JOBS);
  await one.publishAll("t", range(50));
  (await worker.receive()).nack("no", { delay: 1 });
  const attempts = [];
  while (attempts.length < 3) {
    attempts.push((await worker.receive()).attempt);
    await realDelay(400);
  }
  assert(attempts.includes(2));
});

test("a drain waits for a backoff, and not for what is published later", {}, async (one, two) => {
  await one.createGroup("g", "t", { order: "none" });
  await one.publishAll("t", range(3));
  const retry = { minTimeout: 500, jitter: 0 };
  const { seen, subscription } = record(one, "t", { ...JOBS, retry, until: "end" }, (m) => {
    if (m.payload === 0 && m.attempt === 1) fail();
  });
  await subscription.ready;
  await two.publishAll("t", range(3, 3));
  await subscription.finished;
  assertEquals(seen, [0, 1, 2, 0]);
  assertEquals(sorted(payloads(await take(two.subscribe("t", JOBS), 3))), [3, 4, 5]);
});

test("a clean stop repeats nothing that was settled, and spends nothing", {}, async (one, two) => {
  const first = record(one, "t", JOBS, ({ payload }) => payload % 100 === 0 && never());
  await one.publishAll("t", range(1000));
  await until(() => first.seen.length === 1000);
  await one.close({ timeout: 0 });
  const attempts = [];
  const { seen } = record(two, "t", JOBS, ({ attempt }) => attempts.push(attempt));
  await two.drain();
  assertEquals([sorted(seen), new Set(attempts)], [range(10).map((n) => n * 100), new Set([1])]);
});

test("a deleted group's jobs do not come back in its successor", {}, async (one, two, { api }) => {
  const member = one.subscribe("t", { ...JOBS, ack: "manual" });
  await one.publishAll("t", range(3));
  const [waiting, late] = await take(member, 3);
  waiting.nack("no", { delay: 1 });
  const ended = member.receive().then(() => member.receive());
  await until(async () => (await api("STREAM.INFO.sluice_waiting_t")).state.messages > 0);
  await two.deleteGroup("g");
  late.nack("no", { delay: 1 });
  await ended;
  await until(async () => (await api("STREAM.INFO.sluice_waiting_t")).state.messages === 0);
  await two.deleteTopic("t");
  assertEquals((await api("STREAM.NAMES")).streams, ["sluice_records"]);
});

test("the order changes only without members in any broker", {}, async (one, two) => {
  const ordered = one.subscribe("t", { group: "g" });
  await one.publishAll("t", range(3));
  await assertRejects(() => two.subscribe("t", JOBS).ready, TypeError, "must agree");
  await assertRejects(() => two.createGroup("g", "t", { order: "none" }), Error, "it has members");
  (await ordered.receive()).nack("no", { delay: 0 });
  ordered.unsubscribe();
  await two.createGroup("g", "t", { order: "none" });
  await two.createGroup("g", "t");

  const worker = one.subscribe("t", { ...JOBS, ack: "manual" });
  const jobs = await Array.fromAsync(range(3), () => worker.receive());
  assertEquals(jobs.map((m) => [m.payload, m.attempt]).sort(), [[0, 2], [1, 1], [2, 1]]);
  jobs.forEach((job) => job.payload ? job.ack() : job.nack("no", { delay: 0 }));
  worker.unsubscribe();
  const change = () => two.createGroup("g", "t", { order: "partition" });
  await assertRejects(change, Error, "1 of its messages");
  await Array.fromAsync(one.subscribe("t", { ...JOBS, until: "end" }));
  await change();
  await assertRejects(() => one.subscribe("t", JOBS).receive(), TypeError, "must agree");
  await one.publish("t", 3);
  assertEquals((await one.subscribe("t", { group: "g" }).receive()).payload, 3);
});

natsTest("a job that outlasts the ack wait stays with its worker, until that is lost", async () => {
  await using server = await startServer();
  await using main = await join(server);
  await using doomed = await join(server);
  await foundGroup(main, "none");
  await main.broker.publish("t", "long");
  await doomed.broker.subscribe("t", JOBS).receive();
  const next = track(main.broker.subscribe("t", JOBS).receive());
  await realDelay(3000);
  assertEquals(next.state, "pending");
  await doomed.connection.close();
  const { payload, attempt, ack } = await next.promise;
  assertEquals([payload, attempt, ack()], ["long", 1, true]);
  assertEquals((await subscriptionStats(main.broker, "g")).lag, 0);
});

natsTest("the jobs of a lost worker are begun again all at once", async () => {
  await using server = await startServer();
  await using main = await join(server);
  await using doomed = await join(server);
  await foundGroup(main, "none");
  await main.broker.publishAll("t", range(100));
  const options = { ...JOBS, concurrency: 100 };
  const lost = record(doomed.broker, "t", options, never);
  await until(() => lost.seen.length === 100);
  await doomed.connection.close();
  const { seen } = record(main.broker, "t", options, never);
  await until(() => seen.length === 100);
});

natsTest("only the job that kills every worker ends as a dead letter", async () => {
  await using server = await startServer();
  await using main = await join(server);
  await foundGroup(main, "none");
  await main.broker.publishAll("t", ["a", "killer", "b", "c"]);
  const options = { ...JOBS, retry: { maxAttempts: 1 } };
  const done = new Set();
  for (const _ of range(3)) {
    await using doomed = await join(server);
    const died = Promise.withResolvers();
    doomed.broker.subscribe("t", async ({ payload }) => {
      await realDelay(50);
      if (payload === "killer") died.resolve(doomed.connection.close());
      await realDelay(50);
      if (!doomed.connection.isClosed()) done.add(payload);
    }, options);
    await died.promise;
  }
  record(main.broker, "t", options, ({ payload }) => done.add(payload));
  await main.broker.drain();
  const letters = await main.broker.deadLetters.list();
  assertEquals([letters.map(({ message }) => message.payload), done], [["killer"], new Set("abc")]);
});

natsTest("a backoff outlives a crash of the server", async () => {
  await using server = await startServer();
  await using main = await join(server);
  await foundGroup(main, "none");
  const member = main.broker.subscribe("t", JOBS);
  await main.broker.publish("t", 1);
  const start = Date.now();
  (await member.receive()).nack("no", { delay: 2500 });
  const again = member.receive();
  await realDelay(500); // The server writes down what it has delivered.
  await server.kill(), await server.start();
  assertEquals([(await again).attempt, Date.now() - start >= 2500], [2, true]);
});

test("a job that is sent too early waits on, and counts no loss", {}, async (one, _two, main) => {
  const verdicts = main.connection.subscribe("$JS.ACK.sluice_waiting_t.>", { max: 1 });
  const member = one.subscribe("t", JOBS);
  await one.publish("t", 1);
  const start = Date.now();
  (await member.receive()).nack("no", { delay: 600 });
  const again = member.receive();
  await until(() => verdicts.getReceived() === 1);
  for await (const { subject } of verdicts) main.connection.publish(subject, "-NAK");
  await again;
  assert(Date.now() - start >= 600);
  const { delivered } = (await main.api("CONSUMER.LIST.sluice_waiting_t")).consumers[0];
  // It came twice as the first copy, and twice as the one that took its place.
  assertEquals([delivered.stream_seq, delivered.consumer_seq], [2, 4]);
});

test("a drain waits for a job whose partition has been purged", PARTITIONED, async (one, two) => {
  const first = one.subscribe("t", JOBS);
  await one.publish("t", 1);
  (await first.receive()).nack("no", { delay: 500 });
  first.unsubscribe();
  await until(async () => (await topicStats(one)).held === 0);
  const { seen } = record(two, "t", JOBS);
  await two.close();
  assertEquals(seen, [1]);
});

natsTest("a drain gets a lost worker's job, though a later one is in the way", async () => {
  await using server = await startServer();
  await using main = await join(server);
  await using doomed = await join(server);
  await foundGroup(main, "none");
  await main.broker.publish("t", "lost");
  await doomed.broker.subscribe("t", JOBS).receive();
  await doomed.connection.close();
  const { seen, subscription } = record(main.broker, "t", { ...JOBS, until: "end" });
  await subscription.ready;
  await main.broker.publish("t", "later");
  await withinPatience(subscription.finished);
  assertEquals(seen, ["lost"]);
});

natsTest("closing waits for the acks of jobs that come as the worker leaves", async () => {
  await using server = await startServer();
  await using main = await join(server, PARTITIONED);
  await main.broker.createGroup("g", "t", { order: "none" });
  const consumers = async () => (await main.api("CONSUMER.LIST.sluice_topic_t")).consumers;
  for (const round of range(6)) {
    await using leaving = await join(server);
    const { subscription } = record(leaving.broker, "t", JOBS);
    await subscription.drain();
    await until(async () => (await consumers()).every(({ num_waiting }) => num_waiting === 1));
    subscription.unsubscribe();
    const closed = leaving.broker.close().then(() => leaving.connection.close());
    await realDelay(5 + round * 7); // Within the time for which a withdrawn pull stays open.
    await main.broker.publishAll("t", range(4));
    await closed;
    assertEquals((await consumers()).map((info) => info.num_ack_pending), [0, 0, 0, 0]);
  }
});
