// Groups that several brokers make, change and lose members of.

import { assert, assertEquals, assertRejects } from "@std/assert";
import { HOUR, payloads, record, take } from "../conformance/harness.ts";
import { range } from "../support/data.ts";
import { realDelay, shiftClock, until } from "../support/waiting.ts";
import { scenario, test } from "./harness.ts";

test("brokers that create or change one group at once agree", {}, async (one, two) => {
  for (const topics of [["a", "b"], ["b", "c"]]) {
    await Promise.all([one, two, one, two].map((broker) => broker.createGroup("g", topics)));
    await one.publish("b", topics.join());
  }
  await two.publish("c", "c");
  const got = await take(two.subscribe(["b", "c"], { group: "g" }), 3);
  assertEquals(payloads(got).sort(), ["a,b", "b,c", "c"]);
});

test(
  "calls that race from two brokers leave a group whole or gone",
  {},
  async (one, two, site) => {
    for (const round of range(24)) {
      await one.createGroup("g", ["a", "b"]);
      const rival = round % 2 ? one.deleteGroup("g") : one.createGroup("g", "a");
      await realDelay(round >> 2);
      await Promise.all([rival, two.createGroup("g", ["a", "b"])]);
      await site.checkGroup?.(["a", "b"]);
      const { topics } = await two.stats();
      const read = topics.filter(({ subscriptions }) => subscriptions.length > 0);
      const names = read.map(({ name }) => name).sort().join();
      assert(["a,b", round % 2 ? "" : "a"].includes(names), `The group reads "${names}"`);
    }
  },
);

test("a member in another broker goes on with the topics that stay", {}, async (one, two) => {
  const { seen, subscription } = record(one, ["a", "b"], { group: "g" });
  await subscription.ready;
  await two.createGroup("g", ["b", "c"]);
  await until(async () => {
    const { topics } = await one.stats();
    return topics.find(({ name }) => name === "a").subscriptions.length === 0;
  });
  for (const topic of "acb") await two.publish(topic, topic);
  await one.drain();
  assertEquals(seen, ["b"]);
  subscription.unsubscribe();
  assertEquals((await one.subscribe(["b", "c"], { group: "g" }).receive()).payload, "c");
});

test("a message that another broker has in hand keeps its topic in", {}, async (one, two) => {
  const member = one.subscribe(["a", "b"], { group: "g" });
  await one.publish("a", 1);
  await member.receive();
  await assertRejects(() => two.createGroup("g", "b"), Error, '"a" would discard 1');
});

scenario("a backoff and its attempts outlive a member that is lost", async (site) => {
  await using main = await site.join();
  await site.foundGroup();
  await main.broker.publish("t", 1);
  const delay = site.is("remote") ? 2500 : 700;
  const start = Date.now();
  {
    await using doomed = await site.joinDoomed();
    await doomed.subscribe({ group: "g" });
    await doomed.receive();
    await doomed.nack({ delay });
    await site.attemptIsRecorded();
    await doomed.lose();
  }
  assertEquals((await main.broker.subscribe("t", { group: "g" }).receive()).attempt, 2);
  assert(Date.now() - start >= delay - 10);
});

scenario("the messages beside one that kills every member spend no attempt", async (site) => {
  await using main = await site.join({ defaults: { partitions: 4 } });
  await site.foundGroup();
  await main.broker.publishAll("t", ["a", "killer", "b", "c"]);
  const options = { group: "g", retry: { maxAttempts: 1 } };
  // A broker that is not remote writes down what it has in hand only after a first loss.
  for (const _ of range(site.is("remote") ? 2 : 3)) {
    await using doomed = await site.joinDoomed();
    await doomed.workUntilKilled(options);
  }
  record(main.broker, "t", options);
  await main.broker.drain();
  const letters = await main.broker.deadLetters.list();
  assertEquals(letters.map(({ message }) => message.payload), ["killer"]);
});

scenario("a topic past its age is purged by a broker that never uses it", async (site) => {
  const extended = (age) => ({ topics: { extended: { retention: { age } } } });
  await using first = await site.join(extended(HOUR));
  await first.broker.createTopic("old", { retention: { age: HOUR } });
  await first.broker.createTopic("young", { retention: { age: 3 * HOUR } });
  await first.broker.publish("extended", 1);
  for (const topic of ["old", "young"]) await first.broker.publish(topic, 1);
  await first.broker.close();
  using _ = shiftClock(2 * HOUR);
  await using second = await site.join(extended(3 * HOUR));
  await second.broker.publish("another", 1);
  await second.broker.close();
  assertEquals(await Promise.all(["old", "young", "extended"].map(site.stored)), [0, 1, 1]);
});
