// While another connection has the write lock.

import { TopicFullError } from "@sluice/broker";
import { assertEquals, assertMatch, assertRejects } from "@std/assert";
import { FakeTime } from "@std/testing/time";
import { HOUR, payloads, record, take, topicStats } from "../../conformance/harness.ts";
import { range } from "../../support/data.ts";
import { track, turns, until } from "../../support/waiting.ts";
import { test } from "./support.ts";

test("every call waits for another writer, in order, and a long wait is a stall", async (t) => {
  await t.open().close();
  let calls, seen;
  {
    using _ = t.lock();
    const broker = t.open({ stallTimeout: 20 });
    const created = [broker.createTopic("t", { partitions: 2 }), broker.createGroup("g", "t")];
    const lone = record(broker, "t");
    seen = lone.seen;
    calls = [
      ...created,
      lone.subscription.ready,
      broker.publishAll("t", range(4)),
      broker.schedule("t", 4, { delay: 0 }),
      broker.pause("g"),
    ].map(track);
    assertMatch(await until(() => t.events("stall")[0]), /"t".*another writer.*store.db" locked/);
    assertEquals(calls.filter(({ state }) => state !== "pending"), []);
  }
  await Promise.all(calls.map(({ promise }) => promise));
  await until(() => seen.length === 5);
  const { subscriptions: [group], partitions } = await topicStats(t.open());
  assertEquals([group.lag, group.paused, partitions.length], [5, true, 2]);
});

test("a publish that waits for the lock can be aborted, and only so many wait", async (t) => {
  const broker = t.open({ defaults: { capacity: 2, maxWaiting: 1, retention: {} } });
  const stop = new AbortController();
  let kept;
  {
    using _ = t.lock();
    const aborted = broker.publish("t", 0, { signal: stop.signal });
    kept = [1, 2].map((n) => broker.publish("t", n));
    await turns(2);
    await assertRejects(() => broker.publish("t", 3), TopicFullError, "maxWaiting");
    stop.abort(new Error("too slow"));
    await assertRejects(() => aborted, Error, "too slow");
  }
  assertEquals((await Promise.all(kept)).map(({ offset }) => offset), [0, 1]);
});

test("a short wait for the lock does not refuse a publishAll", async (t) => {
  const broker = t.open({ defaults: { capacity: 2, maxWaiting: 1, retention: {} } });
  let calls;
  {
    using _ = t.lock();
    calls = [broker.createTopic("t"), broker.publishAll("t", range(50))];
    await turns(2);
  }
  assertEquals(await Promise.all(calls), [undefined, 50]);
});

test("delivery goes on, and close gives up soon after its timeout", async (t) => {
  const broker = t.open();
  const member = broker.subscribe("t", { group: "g" });
  await broker.publishAll("t", range(3));
  {
    using _ = t.lock();
    assertEquals(payloads(await take(member, 2)), [0, 1]);
    const scheduled = track(broker.schedule("t", 3, { delay: 0 }));
    await broker.close({ timeout: 0 });
    assertMatch(scheduled.value.message, /closing cannot wait for another writer/);
    const causes = t.events("error").map((text) => /closing cannot wait/.test(text));
    assertEquals(new Set(causes), new Set([true]));
  }
  assertEquals(payloads(await take(t.open().subscribe("t", { group: "g" }), 3)), range(3));
  assertEquals(t.count("brokers"), 1);
});

test("brokers that start on a topic at once end up with the same one", async (t) => {
  const [first, plain, other] = [{ partitions: 4 }, {}, { partitions: 2 }]
    .map((defaults) => t.open({ defaults }));
  const { seen } = record(plain, { match: "*" });
  // These are routed by a guess, and the first broker commits before them.
  const guessed = range(8).map((n) => plain.publish("t", n, { key: `k${n}` }));
  const refused = assertRejects(() => other.publish("t", "no"), RangeError, "it has 4");
  first.createGroup("g", "t");
  const theirs = await Promise.all(guessed);
  const own = await Promise.all(range(8).map((n) => first.publish("t", n, { key: `k${n}` })));
  const placeOf = ({ id }) => id.replace(/-\d+$/, "");
  assertEquals(theirs.map(placeOf), own.map(placeOf));
  await refused, await plain.drain();
  assertEquals([seen.length, (await topicStats(first)).subscriptions[0].lag], [16, 16]);
});

test("of brokers that make one group at once, those that disagree fail", async (t) => {
  const brokers = range(3).map(() => t.open());
  let members;
  {
    using _ = t.lock();
    members = ["a", "a", "b"].map((topic, n) => brokers[n].subscribe(topic, { group: "g" }));
  }
  const outcomes = await Promise.allSettled(members.map(({ ready }) => ready));
  const failed = outcomes.map(({ reason }) => /must agree/.test(reason?.message));
  // Either may come first.
  const topic = failed[2] ? "a" : "b";
  assertEquals(failed, ["a", "a", "b"].map((wanted) => wanted !== topic));
  await brokers[2].publish(topic, 1);
  const [{ lag }] = (await topicStats(t.open(), topic)).subscriptions;
  assertEquals([t.count("groups"), lag], [1, 1]);
});

test("calls that wait do not see the group of a later subscribe", async (t) => {
  const broker = t.open({ defaults: { retention: { messages: 9 } } });
  await broker.publishAll("t", range(2));
  let calls, member;
  {
    using _ = t.lock();
    calls = [
      assertRejects(() => broker.seek("g", "earliest"), Error, "no such group"),
      broker.deleteGroup("g"),
      broker.createGroup("g", "t", { from: "earliest" }),
    ];
    member = broker.subscribe("t", { group: "g" });
  }
  await Promise.all(calls);
  assertEquals(payloads(await take(member, 2)), [0, 1]);
});

for (const [options, defaults] of [[{ wait: false }, {}], [{}, { maxWaiting: 0 }]]) {
  const name = Object.keys({ ...options, ...defaults });
  test(`room that two brokers both see is given out once, and ${name} refuses the rest`, async (t) => {
    const [one, two] = range(2).map(() => t.open({ defaults: { capacity: 3, ...defaults } }));
    await one.createGroup("g", "t");
    const outcomes = await Promise.allSettled(
      [one, two].flatMap((broker) => range(2).map((n) => broker.publish("t", n, options))),
    );
    const refusals = outcomes.filter(({ reason }) => reason instanceof TopicFullError);
    assertEquals([refusals.length, t.count("messages")], [1, 3]);
  });
}

test("publishAll stores all that it counts, though another broker has taken the room", async (t) => {
  const [one, two] = range(2).map(() => t.open({ defaults: { partitions: 2, capacity: 2 } }));
  await one.createGroup("g", "t");
  await two.publishAll("t", range(3));
  // It has yet to hear that the first partition is full.
  assertEquals(await one.publishAll("t", range(2)), 2);
  assertEquals(t.count("messages"), 5);
});

test("a broker's last commit keeps the backlog of a group that it has not heard of", async (t) => {
  const [leaving, other] = range(2).map(() => t.open());
  await leaving.publish("t", "before");
  let closed;
  {
    using _ = t.lock();
    closed = leaving.close();
    await turns(3);
  }
  // These commit at once, ahead of the broker that is waiting for the lock.
  await Promise.all([other.createGroup("g", "t"), other.publish("t", 1), other.createTopic("u")]);
  await closed;
  assertEquals(t.count("messages"), 1);
  assertEquals(payloads(await take(other.subscribe("t", { group: "g" }), 1)), [1]);
});

test("a letter that is settled while calls wait is not redriven again", async (t) => {
  const broker = t.open();
  const member = broker.subscribe("t", { group: "g", ack: "manual" });
  await broker.publish("t", 1);
  (await member.receive()).deadLetter("no");
  await until(() => t.count("letters"));
  let own;
  {
    using _ = t.lock();
    own = broker.deadLetters.redrive();
    await turns(3);
  }
  // Another broker asks for the same letter, before the call above has had its next try.
  const other = t.open().deadLetters.redrive();
  for (const _ of range(100)) await Promise.resolve();
  {
    using _ = t.lock();
    (await member.receive()).ack();
    await turns(3);
  }
  assertEquals(await Promise.all([own, other]), [0, 1]);
});

test("due messages keep their order when another broker takes their room", async (t) => {
  using time = new FakeTime();
  const [broker, other] = range(2).map(() => t.open({ defaults: { capacity: 2 } }));
  await broker.createGroup("g", "t");
  await Promise.all(range(4).map((n) => broker.schedule("t", n, { delay: HOUR })));
  {
    using _ = t.lock();
    time.tick(HOUR);
    await until(async () => (await topicStats(broker)).waitingPublishers === 1);
  }
  // These commit at once, ahead of the broker that is waiting for the lock.
  await Promise.all([other.publish("t", "other"), other.createTopic("u"), other.close()]);
  const member = broker.subscribe("t", { group: "g" });
  assertEquals(payloads(await take(member, 5)), ["other", ...range(4)]);
});
