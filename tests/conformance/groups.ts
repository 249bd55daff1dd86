import { TopicFullError } from "@sluice/broker";
import { assert, assertEquals, assertRejects, assertThrows } from "@std/assert";
import { range } from "../support/data.ts";
import { track, until } from "../support/waiting.ts";
import { AT_ONCE, fail, payloads, record, subscriptionStats, take, test } from "./harness.ts";

test("members share their group's messages, and each group gets them all", async (t) => {
  const broker = t.open({ defaults: { partitions: 4 } });
  const busy = new Set();
  const work = async ({ partition }) => {
    assert(!busy.has(partition));
    busy.add(partition);
    await new Promise(setImmediate);
    busy.delete(partition);
  };
  const members = range(2).map(() => record(broker, "t", { group: "g", concurrency: 1 }, work));
  const other = record(broker, "t", { group: "h" });
  await broker.publishAll("t", range(40));
  await broker.drain();
  const all = members.flatMap(({ seen }) => seen).sort((a, b) => a - b);
  assertEquals([all, other.seen.length, t.events("retry")], [range(40), 40, []]);
  assert(members.every(({ seen }) => seen.length > 0));
  assertEquals((await subscriptionStats(broker, "g")).members, 2);
});

test("a group without members keeps its place and holds publishers back", async (t) => {
  const broker = t.open({ defaults: { capacity: 2, retention: { messages: 1 } } });
  const first = broker.subscribe("t", { group: "g" });
  await broker.publish("t", 0);
  await take(first, 1);
  first.unsubscribe();
  const all = track(broker.publishAll("t", range(4, 1)));
  await until(async () => (await subscriptionStats(broker, "g")).lag === 3), await t.quiet();
  assertEquals([all.state, (await subscriptionStats(broker, "g")).members], ["pending", 0]);
  const second = broker.subscribe("t", { group: "g", from: "earliest" });
  assertEquals(payloads(await take(second, 4)), [1, 2, 3, 4]);
});

test("leaving a loop gives its message back, unless it was acknowledged", async (t) => {
  const broker = t.open();
  const join = () => broker.subscribe("t", { group: "g" });
  join().unsubscribe();
  await broker.publishAll("t", ["a", "b"]);
  const got = [];
  const note = ({ payload, attempt }) => got.push(payload + attempt);
  for await (const message of join()) if (note(message)) break;
  await (async () => {
    for await (const message of join()) return note(message);
  })();
  await assertRejects(async () => {
    for await (const message of join()) note(message), fail();
  });
  for await (const message of join()) if (note(message), message.ack()) break;
  note(await join().receive());
  assertEquals(got, ["a1", "a2", "a3", "a4", "b1"]);
});

test("attempts are counted across members", async (t) => {
  const broker = t.open();
  const options = { group: "g", retry: { maxAttempts: 3 } };
  const handler = ({ payload }) => payload === "bad" && fail();
  const first = record(broker, "t", options, handler);
  await broker.publishAll("t", ["bad", "good"]);
  await until(() => t.events("retry").length === 1);
  first.subscription.unsubscribe();
  const second = record(broker, "t", options, handler);
  await t.fastForward(() => second.seen.includes("good"));
  assertEquals([first.seen, second.seen], [["bad"], ["bad", "bad", "good"]]);
  assertEquals((await broker.deadLetters.list()).map(({ attempts }) => attempts), [3]);
});

test("a message that every loop breaks on ends as a dead letter", async (t) => {
  const broker = t.open();
  const join = () => broker.subscribe("t", { group: "g", retry: { maxAttempts: 2 } });
  join().unsubscribe();
  await broker.publishAll("t", ["bad", "good"]);
  for (const _ of range(2)) for await (const _ of join()) break;
  assertEquals((await join().receive()).payload, "good");
  assertEquals((await broker.deadLetters.list()).length, 1);
});

test("a member that leaves finishes its message before another gets the next", async (t) => {
  const broker = t.open();
  const gate = Promise.withResolvers();
  const first = record(broker, "t", { group: "g" }, () => gate.promise);
  await broker.publishAll("t", [1, 2]);
  await until(() => first.seen.length === 1);
  first.subscription.unsubscribe();
  const second = record(broker, "t", { group: "g", retry: AT_ONCE });
  await t.quiet();
  assertEquals(second.seen, []);
  gate.resolve();
  await broker.drain();
  assertEquals([first.seen, second.seen], [[1], [2]]);
});

test("deleteGroup ends the members and frees the publishers", async (t) => {
  const broker = t.open({ defaults: { capacity: 1 } });
  const member = broker.subscribe("t", { group: "g" });
  const all = broker.publishAll("t", range(3));
  await t.quiet();
  await broker.deleteGroup("g");
  assertEquals([await all, await member.receive()], [3, undefined]);
  await broker.deleteGroup("never made");
  const anew = broker.subscribe(["t", "u"], { group: "g" });
  await broker.publish("t", "fresh");
  assertEquals((await anew.receive()).payload, "fresh");
});

test("members must agree, and a name in use is refused", async (t) => {
  const broker = t.open();
  broker.subscribe(["a", "b"], { group: "g", name: "one" });
  broker.subscribe(["b", "a"], { group: "g", name: "one" });
  const named = broker.subscribe("a", { name: "s" });
  assertThrows(() => broker.subscribe("a", { group: "g" }), TypeError, "must agree");
  for (const options of [{ name: "g" }, { name: "one" }, { name: "s" }, { group: "s" }]) {
    assertThrows(() => broker.subscribe("a", options), TypeError, "is in use");
  }
  named.unsubscribe();
  await broker.subscribe("b", { name: "s" }).ready;
});

test("a member that leaves just as it is woken passes the message on", async (t) => {
  const broker = t.open();
  const [leaver, stayer] = range(2).map(() => broker.subscribe("t", { group: "g" }));
  const reads = [leaver.receive(), stayer.receive()];
  await t.quiet();
  broker.publish("t", 1);
  leaver.unsubscribe();
  assertEquals((await Promise.all(reads)).map((message) => message?.payload), [undefined, 1]);
});

test("a group without members goes by its own name in stats", async (t) => {
  const broker = t.open();
  const names = async () => {
    const { topics } = await broker.stats();
    return topics[0].subscriptions.map(({ name }) => name).sort();
  };
  for (const group of ["audit", "billing"]) {
    const member = broker.subscribe("t", { group, name: "worker" });
    await member.ready;
    assert((await names()).includes("worker"));
    member.unsubscribe();
  }
  assertEquals(await names(), ["audit", "billing"]);
});

test("a full topic names a group without members, not who left it", async (t) => {
  const broker = t.open({ defaults: { capacity: 1 } });
  for (const group of ["audit", "billing"]) {
    const member = broker.subscribe("t", { group, name: "worker" });
    await member.ready;
    member.unsubscribe();
  }
  await broker.publish("t", 0);
  const error = await assertRejects(() => broker.publish("t", 1, { wait: false }), TopicFullError);
  assertEquals(error.subscriptions.toSorted(), ["audit", "billing"]);
});
