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
import { assertDisagrees, scenario, test } from "./harness.ts";

const JOBS = { group: "g", order: "none" };
const SMALL = { defaults: { capacity: 5 } };
const PARTITIONED = { defaults: { partitions: 4 } };

const sorted = (numbers) => numbers.toSorted((a, b) => a - b);
/** What a topic holds if all but that many jobs are settled. */
const heldFor = (site, jobs) => site.is("aside") ? 0 : jobs;

test("workers in two brokers share one partition", { needs: "pulled" }, async (one, two) => {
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

test("one worker gets the jobs oldest first", {}, async (one, _, site) => {
  // A worker that pulls hands jobs back if the machine stalls it, and later ones may pass them.
  for (const topic of ["a", "b", "c", "d"]) {
    const member = one.subscribe(topic, { ...JOBS, group: topic });
    await one.publishAll(topic, range(3000));
    const seen = payloads(await take(member, 3000));
    if (!await site.handedBack?.(topic)) return assertEquals(seen, range(3000));
    assertEquals(sorted(seen), range(3000));
  }
  throw new Error("The worker handed jobs back every time");
});

test("a broker that subscribes again gets the backlog", {}, async (one, two, site) => {
  const first = record(one, "t", JOBS);
  await one.publishAll("t", range(20));
  await until(() => first.seen.length === 20);
  if (site.is("pulled")) await realDelay(200); // It waits on its pulls by now.
  await first.subscription[Symbol.asyncDispose]();
  await two.publishAll("t", range(300));
  const { seen } = record(one, "t", JOBS);
  await until(() => seen.length === 300);
});

for (
  const [what, hold] of [["in backoff", (m) => m.nack("no", { delay: HOUR })], ["in hand", never]]
) {
  test(`a job ${what} takes one place, and holds no one up`, SMALL, async (one, two, site) => {
    const { seen } = record(one, "t", JOBS, (message) => message.payload < 0 && hold(message));
    await one.publish("t", -1);
    await two.publishAll("t", range(100));
    await until(async () => (await subscriptionStats(two, "g")).lag === 1);
    assertEquals([seen, (await topicStats(two)).held], [range(101, -1), heldFor(site, 1)]);

    await two.publishAll("t", [-2, -3, -4, -5]);
    await until(async () => (await topicStats(two)).held === heldFor(site, 5));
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

test("a retry that is due goes before the backlog of a busy worker", {}, async (one, _, site) => {
  const worker = one.subscribe("t", JOBS);
  await one.publishAll("t", range(50));
  (await worker.receive()).nack("no", { delay: 1 });
  const attempts = [];
  while (attempts.length < 3) {
    attempts.push((await worker.receive()).attempt);
    await realDelay(site.is("remote") ? 400 : 20);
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

test(
  "a deleted group's jobs do not come back in its successor",
  { needs: "assigned" },
  async (one, two) => {
    const member = one.subscribe("t", { ...JOBS, ack: "manual" });
    await one.publishAll("t", range(3));
    const [waiting, late] = await take(member, 3);
    waiting.nack("no", { delay: 1 });
    await two.deleteGroup("g");
    const { seen, subscription } = record(two, "t", JOBS);
    await subscription.ready;
    late.nack("no", { delay: 1 });
    await member.finished;
    await two.publish("t", 3);
    await two.drain();
    assertEquals(seen, [3]);
  },
);

test("the order changes only without members in any broker", {}, async (one, two, site) => {
  // A remote broker asks the others. Any other goes by what they have written down.
  const left = () => site.is("remote") || site.flush();
  const ordered = one.subscribe("t", { group: "g" });
  await one.publishAll("t", range(3));
  await assertDisagrees(site, () => two.subscribe("t", JOBS).ready);
  await assertRejects(() => two.createGroup("g", "t", { order: "none" }), Error, "it has members");
  (await ordered.receive()).nack("no", { delay: 0 });
  ordered.unsubscribe();
  await left();
  await two.createGroup("g", "t", { order: "none" });
  await two.createGroup("g", "t");

  const worker = one.subscribe("t", { ...JOBS, ack: "manual" });
  const jobs = await Array.fromAsync(range(3), () => worker.receive());
  assertEquals(jobs.map((m) => [m.payload, m.attempt]).sort(), [[0, 2], [1, 1], [2, 1]]);
  jobs.forEach((job) => job.payload ? job.ack() : job.nack("no", { delay: 0 }));
  worker.unsubscribe();
  await left();
  const change = () => two.createGroup("g", "t", { order: "partition" });
  if (site.is("aside")) {
    // A job that has left the topic cannot be put back in order.
    await assertRejects(change, Error, "1 of its messages");
    await Array.fromAsync(one.subscribe("t", { ...JOBS, until: "end" }));
    await change();
  } else {
    await change();
    const rest = await Array.fromAsync(one.subscribe("t", { group: "g", until: "end" }));
    assertEquals(rest.map((m) => [m.payload, m.attempt]), [[0, 3]]);
  }
  await assertDisagrees(site, () => one.subscribe("t", JOBS).receive());
  await one.publish("t", 3);
  assertEquals((await one.subscribe("t", { group: "g" }).receive()).payload, 3);
});

scenario("a long job stays with its worker, until that is lost", async (site) => {
  await using main = await site.join();
  await using doomed = await site.joinDoomed();
  await site.foundGroup("none");
  await main.broker.publish("t", "long");
  await doomed.subscribe(JOBS);
  await doomed.receive();
  const next = track(main.broker.subscribe("t", JOBS).receive());
  await realDelay(2 * site.noticesIn);
  assertEquals(next.state, "pending");
  await doomed.lose();
  const { payload, attempt, ack } = await next.promise;
  assertEquals([payload, attempt, ack()], ["long", 1, true]);
  assertEquals((await subscriptionStats(main.broker, "g")).lag, 0);
});

scenario("the jobs of a lost worker are begun again all at once", async (site) => {
  await using main = await site.join();
  await using doomed = await site.joinDoomed();
  await site.foundGroup("none");
  await main.broker.publishAll("t", range(100));
  const options = { ...JOBS, concurrency: 100 };
  await doomed.hold(100, options);
  await doomed.lose();
  const { seen } = record(main.broker, "t", options, never);
  await until(() => seen.length === 100);
});

scenario("only the job that kills every worker ends as a dead letter", async (site) => {
  await using main = await site.join();
  await site.foundGroup("none");
  await main.broker.publishAll("t", ["a", "killer", "b", "c"]);
  const options = { ...JOBS, retry: { maxAttempts: 1 } };
  const done = new Set();
  for (const _ of range(3)) {
    await using doomed = await site.joinDoomed();
    for (const payload of await doomed.workUntilKilled(options)) done.add(payload);
  }
  record(main.broker, "t", options, ({ payload }) => done.add(payload));
  await main.broker.drain();
  const letters = await main.broker.deadLetters.list();
  assertEquals([letters.map(({ message }) => message.payload), done], [["killer"], new Set("abc")]);
});

test(
  "a drain waits for a job whose partition has been purged",
  PARTITIONED,
  async (one, two, site) => {
    const first = one.subscribe("t", JOBS);
    await one.publish("t", 1);
    (await first.receive()).nack("no", { delay: 500 });
    first.unsubscribe();
    await until(async () => (await topicStats(one)).held === heldFor(site, 1));
    const { seen } = record(two, "t", JOBS);
    await two.close();
    assertEquals(seen, [1]);
  },
);

scenario("a drain gets a lost worker's job, though a later one is in the way", async (site) => {
  await using main = await site.join();
  await using doomed = await site.joinDoomed();
  await site.foundGroup("none");
  await main.broker.publish("t", "lost");
  await doomed.subscribe(JOBS);
  await doomed.receive();
  await doomed.lose();
  const { seen, subscription } = record(main.broker, "t", { ...JOBS, until: "end" });
  await subscription.ready;
  await main.broker.publish("t", "later");
  await withinPatience(subscription.finished);
  assertEquals(seen, ["lost"]);
});
