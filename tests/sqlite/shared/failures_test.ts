// Commits that fail, while other brokers carry on.

import { assertEquals, assertMatch, assertRejects } from "@std/assert";
import { payloads, record, take } from "../../conformance/harness.ts";
import { range } from "../../support/data.ts";
import { until } from "../../support/waiting.ts";
import { test } from "./support.ts";

test("a redriven letter whose removal fails is listed by the other brokers again", async (t) => {
  const [worker, other] = range(2).map(() => t.open());
  const member = worker.subscribe("t", { group: "g", ack: "manual" });
  await worker.publish("t", 1);
  (await member.receive()).deadLetter("no");
  await until(() => t.count("letters"));
  using _ = t.fail("DELETE ON letters");
  await other.deadLetters.redrive();
  (await member.receive()).ack();
  assertMatch(await until(() => t.events("error")[0]), /fault/);
  await until(async () => (await other.deadLetters.list()).length === 1);
});

test("a deleteTopic that fails leaves the topic whole, and what others publish to it", async (t) => {
  const [admin, web] = range(2).map(() => t.open({ defaults: { partitions: 2 } }));
  await admin.createGroup("g", { match: "t" });
  await web.publish("t", 0);
  {
    using _ = t.fail("DELETE ON topics");
    await assertRejects(() => admin.deleteTopic("t"), Error, "fault");
  }
  await Promise.all([web.publish("t", 1), web.publish("t", 2), web.createTopic("u")]);
  await admin.publish("t", 3);
  await Promise.all([admin.close(), web.close()]);
  const restarted = t.open();
  const { seen } = record(restarted, { match: "t" }, { group: "g" });
  await restarted.publishAll("t", [4, 5]);
  await restarted.drain();
  assertEquals(seen.sort(), range(6));
});

test("a deleteGroup that fails does not remove a group that another has changed since", async (t) => {
  const [admin, web] = range(2).map(() => t.open());
  await web.createGroup("g", "t");
  await web.publish("t", 0);
  let failed;
  {
    using _ = t.fail("DELETE ON groups");
    failed = assertRejects(() => admin.deleteGroup("g"), Error, "fault");
  }
  await Promise.all([web.createGroup("g", ["t", "u"]), failed]);
  const member = admin.subscribe(["t", "u"], { group: "g" });
  assertEquals([payloads(await take(member, 1)), t.count("groups")], [[0], 1]);
});

test("publishes that lose their room keep their order, though the commit fails", async (t) => {
  const [broker, other] = range(2).map(() => t.open({ defaults: { capacity: 4 } }));
  await broker.createGroup("g", "t");
  await broker.publish("t", "first");
  await Promise.all([other.publish("t", "other"), other.createTopic("u")]);
  const publishes = range(5).map((n) => broker.publish("t", n));
  {
    using _ = t.fail("INSERT ON messages");
    await Promise.all(publishes.slice(0, 2).map((publish) => assertRejects(() => publish)));
  }
  const member = other.subscribe("t", { group: "g" });
  assertEquals(payloads(await take(member, 5)), ["first", "other", 2, 3, 4]);
});
