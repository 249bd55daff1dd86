// A stall is timed on the real clock, so these wait a few real milliseconds.

import { assertEquals, assertMatch } from "@std/assert";
import { range } from "../support/data.ts";
import { never, realDelay, track, turn, until } from "../support/waiting.ts";
import { fail, record, test } from "./harness.ts";

const OPTIONS = { stallTimeout: 20, defaults: { capacity: 1 }, deadLetters: { capacity: 1 } };

const CAUSES = {
  "nobody reads it": (broker) => {
    broker.subscribe("t", { name: "s" });
    return broker.publishAll("t", range(2));
  },
  "the group has no members": (broker) => {
    broker.subscribe("t", { group: "s" }).unsubscribe();
    return broker.publishAll("t", range(2));
  },
  "awaiting a publish to this topic": (broker) => {
    broker.subscribe("t", () => broker.publish("t", 1), { name: "s" });
    return broker.publish("t", 0);
  },
  "Closing is stuck .*its handler .* close": (broker) => {
    broker.subscribe("t", () => broker.close(), { name: "s" });
    return broker.publish("t", 0);
  },
  "A drain is stuck .*its loop has not come round": async (broker) => {
    const loop = broker.subscribe("t", { name: "s" })[Symbol.asyncIterator]();
    await broker.publish("t", 0), await loop.next(), await broker.drain();
  },
  "A drain is stuck .* not acknowledged": async (broker) => {
    const subscription = broker.subscribe("t", { name: "s" });
    await broker.publish("t", 0), await subscription.receive(), await subscription.drain();
  },
  "Disposal is stuck .* retrying": async (broker) => {
    await using _ = broker.subscribe("t", () => fail(), { name: "s" });
    await broker.publish("t", 0);
  },
  "the dead-letter store is full": async (broker) => {
    await broker.createTopic("t", { capacity: 2 });
    broker.subscribe("t", ({ deadLetter }) => deadLetter(), { name: "s" });
    await broker.publishAll("t", range(2));
  },
};

for (const [cause, provoke] of Object.entries(CAUSES)) {
  test(`a stall says: ${cause}`, async (t) => {
    const broker = t.open({ ...OPTIONS, stallTimeout: t.is("owner") ? 20 : 300 });
    track(provoke(broker));
    const { topic, subscriptions, description } = await until(() => t.events("stall")[0]);
    assertEquals([topic, subscriptions], ["t", ["s"]]);
    assertMatch(description, new RegExp(cause));
  });
}

test("a stall names only who is in the way, and only once", "owner", async (t) => {
  const broker = t.open(OPTIONS);
  record(broker, "t", { name: "stuck" }, never);
  record(broker, "t", { name: "healthy" });
  track(broker.publishAll("t", range(3)));
  await until(() => t.events("stall")[0]);
  track(broker.drain());
  await realDelay(80);
  assertEquals(t.events("stall").map(({ subscriptions }) => subscriptions), [["stuck"]]);
});

test("a stall blames a publisher that keeps going during close", "memory", async (t) => {
  const broker = t.open({ stallTimeout: 40 });
  broker.subscribe("t", () => turn().then(() => broker.publish("t", 0)));
  await broker.publish("t", 0);
  broker.close();
  assertMatch((await until(() => t.events("stall")[0])).description, /a publisher keeps going/);
});

test("a stall names a group without members, not who left it", async (t) => {
  const broker = t.open({ ...OPTIONS, stallTimeout: t.is("owner") ? 20 : 300 });
  for (const group of ["audit", "billing"]) {
    const member = broker.subscribe("t", { group, name: "worker" });
    await member.ready;
    member.unsubscribe();
  }
  track(broker.publishAll("t", range(2)));
  const { subscriptions, description } = await until(() => t.events("stall")[0]);
  assertEquals(subscriptions.toSorted(), ["audit", "billing"]);
  assertMatch(description, /"billing" \(the group has no members/);
});
