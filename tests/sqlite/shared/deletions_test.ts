// Calls of a broker that has yet to hear that another has deleted their topic.

import { assertEquals } from "@std/assert";
import { FakeTime } from "@std/testing/time";
import { HOUR, payloads, take, topicStats } from "../../conformance/harness.ts";
import { range } from "../../support/data.ts";
import { turns, until } from "../../support/waiting.ts";
import { test } from "./support.ts";

test("calls on a schedule keep their order after another broker deletes the topic", async (t) => {
  const [one, two] = range(2).map(() => t.open());
  await one.publish("t", 0);
  await two.deleteTopic("t");
  const add = (id, payload) => one.schedule("t", payload, { id, delay: HOUR });
  const calls = [add("a", "cancelled"), one.unschedule("t", "a"), add("b", "replaced")];
  calls.push(one.stats(), add("b", "kept")); // The first of these learns of the deletion.
  assertEquals((await Promise.all(calls))[1], true);
  assertEquals(["scheduled", "scheduled WHERE payload LIKE '%kept%'"].map(t.count), [1, 1]);
  assertEquals((await topicStats(two)).scheduled, 1);
});

test("publishes keep their order when the topic comes back with fewer partitions", async (t) => {
  const [web, admin] = range(2).map(() => t.open());
  await admin.createTopic("t", { partitions: 4 });
  await web.publish("t", "old");
  await admin.deleteTopic("t");
  const member = admin.subscribe("t");
  await web.publishAll("t", range(12));
  assertEquals(payloads(await take(member, 12)), range(12));
});

test("createTopic may give the new topic more partitions", async (t) => {
  const [web, admin] = range(2).map(() => t.open());
  await web.publish("t", 1);
  await admin.deleteTopic("t");
  await web.createTopic("t", { partitions: 4 });
  assertEquals((await topicStats(web)).partitions.length, 4);
});

test("news of its schedule does not bring a deleted topic back", async (t) => {
  const [web, other] = range(2).map(() => t.open());
  await other.createGroup("g", { match: "*" });
  await web.schedule("t", 1, { delay: HOUR });
  await web.deleteTopic("t");
  assertEquals((await other.stats()).topics, []);
});

test("a due message of the new topic is published once", async (t) => {
  using time = new FakeTime();
  const [late, admin] = range(2).map(() => t.open({ defaults: { retention: {} } }));
  await late.schedule("t", "old", { delay: HOUR });
  await admin.deleteTopic("t");
  await admin.schedule("t", "new", { delay: HOUR });
  await admin.close();
  {
    using _ = t.lock();
    time.tick(HOUR); // The old topic's timer finds the new one's row.
    await turns(2), await late.stats(), await turns(3);
  }
  await late.schedule("t", "last", { delay: 0 });
  await until(() => t.count("scheduled") === 0);
  const replay = late.subscribe("t", { from: "earliest", until: "end" });
  assertEquals(payloads(await Array.fromAsync(replay)), ["new", "last"]);
});
