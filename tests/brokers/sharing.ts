// Publishing, reading, dead letters and deletions across brokers.

import { assert, assertEquals, assertRejects } from "@std/assert";
import { fail, payloads, record, take, topicStats } from "../conformance/harness.ts";
import { range } from "../support/data.ts";
import { until, withinPatience } from "../support/waiting.ts";
import { assertDisagrees, test } from "./harness.ts";

test("un-awaited publishes keep their order while rivals fill the topic", {
  defaults: { capacity: 7, partitions: 2 },
}, async (one, two) => {
  const { seen, subscription } = record(two, "t", { group: "g" });
  await subscription.ready;
  await Promise.all(
    [one, two].flatMap((broker, who) =>
      range(200).map((n) => broker.publish("t", [who, n], { key: `${who}` + n % 4 }))
    ),
  );
  await two.drain();
  const byKey = Object.values(Object.groupBy(seen, ([who, n]) => `${who}` + n % 4));
  assertEquals(byKey.map((run) => run.map(([, n]) => n >> 2)), range(8).map(() => range(50)));
});

test("another broker lists and redrives dead letters, of any size", {}, async (one, two) => {
  let broken = true;
  const { seen } = record(
    one,
    "t",
    { name: "s", retry: { maxAttempts: 1 } },
    () => broken && fail(),
  );
  await one.publish("t", "x".repeat(2 ** 20 - 300));
  await one.drain();
  const [{ subscription, error }] = await two.deadLetters.list({ topic: "t" });
  assertEquals([subscription, error.message, (await two.stats()).deadLetters], ["s", "boom", 1]);
  broken = false;
  assertEquals(await two.deadLetters.redrive(), 1);
  await one.drain();
  assertEquals([seen.length, await two.deadLetters.list()], [2, []]);
});

test("two brokers that redrive at once have each letter handled once", {}, async (one, two) => {
  let broken = true;
  const options = { group: "g", retry: { maxAttempts: 1 } };
  const members = [one, two].map((broker) => record(broker, "t", options, () => broken && fail()));
  await one.publishAll("t", range(20));
  for (const stillBroken of [true, false]) {
    await Promise.all([one.drain(), two.drain()]);
    for (const { seen } of members) seen.length = 0;
    broken = stillBroken;
    const counts = await Promise.all([one, two].map((broker) => broker.deadLetters.redrive()));
    await Promise.all([one.drain(), two.drain()]);
    const seen = members.flatMap(({ seen }) => seen).sort((a, b) => a - b);
    assertEquals([counts[0] + counts[1], seen], [20, range(20)]);
  }
  assertEquals(await one.deadLetters.list(), []);
});

test(
  "a letter is redriven again once the broker that had it is gone",
  {},
  async (one, two, site) => {
    const [first, second] = [one, two].map((broker) => broker.subscribe("t", { group: "g" }));
    await one.publish("t", 1);
    (await first.receive()).deadLetter();
    await until(() => one.deadLetters.redrive());
    await first.receive();
    assertEquals(await two.deadLetters.redrive(), 0);
    await one.close({ timeout: 0 }), await site.flush();
    assertEquals([await two.deadLetters.redrive(), (await second.receive()).payload], [1, 1]);
  },
);

test("a group's backoff and attempts follow it to another broker", {}, async (one, two) => {
  const first = one.subscribe("t", { group: "g" });
  await one.publish("t", 1);
  const start = Date.now();
  (await first.receive()).nack("later", { delay: 400 });
  await one.close();
  assertEquals((await two.subscribe("t", { group: "g" }).receive()).attempt, 2);
  assert(Date.now() - start >= 390);
});

test(
  "a busy member leaves other partitions to another broker",
  { needs: "pulled", defaults: { partitions: 3 } },
  async (one, two) => {
    const busy = one.subscribe("t", { group: "g" });
    await one.publishAll("t", range(3));
    const first = await busy.receive();
    const others = await take(two.subscribe("t", { group: "g" }), 2);
    assertEquals(payloads([first, ...others]).sort(), range(3));
    assertEquals(others.map(({ attempt }) => attempt), [1, 1]);
    first.ack();
    await busy.drain();
  },
);

test("close does not chase what others go on publishing", {}, async (one, two) => {
  const members = [{}, { group: "g" }].map((options) => record(one, "t", options));
  await Promise.all(members.map(({ subscription }) => subscription.ready));
  const stop = new AbortController();
  const flood = (async () => {
    for (let n = 0; !stop.signal.aborted; n++) await two.publish("t", n);
  })();
  await until(() => members[1].seen.length > 20);
  const { published } = await topicStats(two);
  await one.close();
  stop.abort();
  await flood;
  for (const { seen } of members) assertEquals(seen.slice(0, published), range(published));
});

test(
  "members in different brokers must agree, and deletions reach them",
  {},
  async (one, two, site) => {
    const [member, reader] = [one.subscribe("a", { group: "g" }), one.subscribe("b")];
    await Promise.all([member.ready, reader.ready]);
    await assertDisagrees(site, () => two.subscribe("c", { group: "g" }).ready);
    const ends = Promise.all([member.receive(), reader.receive()]);
    await two.deleteGroup("g");
    await two.deleteTopic("b");
    assertEquals(await ends, [undefined, undefined]);
    assertEquals((await one.publish("b", 1)).offset, 0);
  },
);

test(
  "a publisher carries on after another broker has deleted its topic",
  {},
  async (one, two, site) => {
    await one.publishAll("t", range(3));
    await two.deleteTopic("t");
    if (site.is("remote")) {
      await assertRejects(() => one.publish("t", 3), Error, "the topic was deleted");
    }
    assertEquals((await one.publish("t", 4)).offset, 0);
  },
);

test("lowering capacity discards nothing that is unread", {}, async (one, two) => {
  const member = one.subscribe("t", { group: "g" });
  await one.publishAll("t", range(10));
  await two.createTopic("t", { capacity: 2 });
  await assertRejects(() => two.publish("t", 10, { wait: false }), Error, "is full");
  assertEquals(payloads(await take(member, 10)), range(10));
});

test(
  "history is kept for each partition, by count and by age, and found by date",
  {},
  async (one) => {
    const replay = async (from) =>
      payloads(await Array.fromAsync(one.subscribe("t", { from, until: "end" }))).sort();
    await one.createTopic("t", { partitions: 2, retention: { messages: 2 } });
    await one.publishAll("t", range(8));
    const between = new Date(Date.now() + 2);
    await until(() => Date.now() > +between + 2);
    assertEquals(await replay("earliest"), [4, 5, 6, 7]);
    await one.publish("t", 8);
    assertEquals([await replay(between), await replay(new Date(8.64e15))], [[8], []]);
    await one.createTopic("t", { retention: { age: 1 } });
    await until(async () => (await topicStats(one)).held === 0);
  },
);

test(
  "a group holds its messages on every partition of a wide topic",
  {},
  async (one, two) => {
    // On NATS its consumers are listed over several pages.
    await one.createTopic("t", { partitions: 300 });
    const member = one.subscribe("t", { group: "g" });
    await one.publishAll("t", range(300));
    const { held, subscriptions } = await topicStats(two);
    assertEquals([held, subscriptions[0].lag], [300, 300]);
    member.unsubscribe();
  },
);

test("two brokers that feed each other's full topics can drain together", {
  defaults: { capacity: 2 },
}, async (one, two) => {
  const readers = [[one, "u", "v"], [two, "v", "u"]].map(([broker, reads, feeds]) => {
    broker.subscribe(`start.${reads}`, () => broker.publishAll(feeds, range(10)));
    return record(broker, reads, { group: reads });
  });
  await Promise.all(readers.map(({ subscription }) => subscription.ready));
  await Promise.all([one.publish("start.u", 0), two.publish("start.v", 0)]);
  await Promise.all([one.drain(), two.drain()]);
  await until(() => readers.every(({ seen }) => seen.length === 10));
});

test("members that come and go in mid-stream spend no attempts", {}, async (one, two) => {
  const options = { group: "g", retry: { maxAttempts: 1 } };
  one.subscribe("t", options).unsubscribe();
  await one.publishAll("t", range(120));
  const seen = [];
  for (const round of range(40)) {
    const member = [one, two][round % 2].subscribe("t", options);
    seen.push(...payloads(await take(member, 3)));
    member.unsubscribe();
  }
  assertEquals([seen, await one.deadLetters.list()], [range(120), []]);
});

test("a replay ends although one partition has lost all its history", {}, async (one) => {
  await one.createTopic("t", { partitions: 2 });
  const holder = one.subscribe("t", { ack: "manual" });
  await one.publishAll("t", range(2));
  for (const _ of range(2)) {
    await holder.receive().then(({ partition, ack }) => partition === 1 && ack());
  }
  await one.stats();
  await one.createTopic("t", { retention: {} });
  const replay = one.subscribe("t", { from: "earliest", until: "end" });
  assertEquals(payloads(await Array.fromAsync(replay)), [0]);
});

test("stats do not wait for publishers that are queued behind a subscriber", {
  defaults: { capacity: 2 },
}, async (one) => {
  record(one, "t");
  const all = Promise.all(range(300).map((n) => one.publish("t", n)));
  assert((await topicStats(one)).waitingPublishers > 0);
  await all;
});

test("a member of a deleted topic leaves its successor's group alone", {}, async (one, two) => {
  const old = record(one, "t", { group: "g" });
  await old.subscription.ready;
  await two.deleteTopic("t");
  const member = two.subscribe("t", { group: "g" });
  await two.publishAll("t", range(2));
  await old.subscription.finished, await one.close();
  assertEquals([old.seen, payloads(await take(member, 2))], [[], range(2)]);
});

test("a message that a stopped member had goes to the one beside it", {}, async (one) => {
  const stop = new AbortController();
  const first = one.subscribe("t", { group: "g", signal: stop.signal });
  await one.publish("t", 1);
  await first.receive();
  const second = one.subscribe("t", { group: "g" });
  await second.ready;
  stop.abort();
  assertEquals((await withinPatience(second.receive())).attempt, 1);
});
