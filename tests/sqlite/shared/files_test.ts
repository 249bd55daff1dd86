// The file, its modes, and what lies beside it.

import { assert, assertEquals, assertMatch, assertRejects, assertThrows } from "@std/assert";
import { payloads, record, take } from "../../conformance/harness.ts";
import { range } from "../../support/data.ts";
import { until } from "../../support/waiting.ts";
import { open as openOwned } from "../support.ts";
import { test } from "./support.ts";

const filesIn = (folder) => [...Deno.readDirSync(folder)].map(({ name }) => name).sort();

test("a file goes from one mode to the other, and a mix is refused", async (t) => {
  const jobs = { group: "g", order: "none", ack: "manual" };
  const owner = openOwned(t.path);
  const first = owner.subscribe("t", jobs);
  await owner.publishAll("t", range(3));
  (await first.receive()).nack("no", { delay: 0 });
  await first.receive(), (await first.receive()).ack();
  await owner.schedule("t", 3, { delay: 60_000 });
  assertThrows(() => t.open(), Error, "give every broker on the file { shared: true }");
  await owner.close({ timeout: 0 });

  const shared = t.open();
  assertThrows(() => openOwned(t.path), Error, "give every broker on the file { shared: true }");
  assertEquals((await shared.stats()).topics[0].subscriptions[0].lag, 2);
  await shared.createGroup("h", "u");
  await shared.publish("u", 4), await shared.schedule("t", 5, { delay: 60_000 });
  const again = await shared.subscribe("t", jobs).receive();
  assertEquals([again.payload, again.attempt, again.ack()], [0, 2, true]);
  await shared.close();
  assertEquals(filesIn(t.folder), ["store.db"]);

  await using last = openOwned(t.path);
  const { topics } = await last.stats();
  assertEquals(topics.map((one) => [one.subscriptions[0].lag, one.scheduled]), [[1, 2], [1, 0]]);
});

test("a broker that comes through a link sees the same brokers", async (t) => {
  const one = t.open();
  Deno.symlinkSync(t.path, `${t.folder}/link.db`);
  t.open({}, `${t.folder}/link.db`);
  assertEquals([t.count("brokers"), (await one.publish("t", 1)).offset], [2, 0]);
  assertEquals(filesIn(t.folder).filter((name) => name.includes("broker")), [
    "store.db-broker-1",
    "store.db-broker-2",
  ]);
});

test("a broker whose side file is deleted says so, and its group goes on", async (t) => {
  const one = t.open();
  const [lone, member] = [one.subscribe("t"), one.subscribe("t", { group: "g" })];
  await one.publish("t", 0);
  const held = await member.receive();
  Deno.removeSync(`${t.path}-broker-1`);
  await t.open().publish("t", 1);
  await assertRejects(() => lone.finished, Error, "took this one for dead");
  assertEquals([payloads(await take(member, 2)), held.signal.aborted], [[0, 1], true]);
  assertMatch(t.events("error").join(), /its file beside .* was deleted/);
});

test("a broker that has missed more commits than the file lists reads everything again", async (t) => {
  const [late, busy] = range(2).map(() => t.open({ defaults: { retention: {} } }));
  const { seen } = record(late, { match: "a.*" });
  await late.createGroup("old", "b");
  // None of these lets the event loop turn, so the other broker cannot look in between.
  busy.publish("a.new", 1);
  busy.deleteGroup("old"), busy.createGroup("new", "b");
  for (const n of range(4400)) busy.createTopic("b", { capacity: 1 + n });
  await late.drain();
  const { subscriptions } = (await late.stats()).topics.find(({ name }) => name === "b");
  assertEquals([seen, subscriptions.map(({ name }) => name)], [[1], ["new"]]);
  assert(t.count("changes") < 4400);
});

test("a broker that is far behind keeps the backlog of a group that it has missed", async (t) => {
  const [late, busy] = range(2).map(() => t.open());
  await late.publish("t", "before");
  // From here the event loop does not turn, since `createTopic` commits the publish at once.
  busy.createGroup("g", "t");
  const published = busy.publish("t", 1);
  for (const n of range(4400)) busy.createTopic("b", { capacity: 1 + n });
  await late.createTopic("c"), await published, await late.close();
  assertEquals(t.count("messages"), 1);
  assertEquals(payloads(await take(busy.subscribe("t", { group: "g" }), 1)), [1]);
});

test("the WAL stops growing while brokers write in turns", async (t) => {
  const brokers = range(3).map(() => t.open());
  const { seen } = record(brokers[0], "t", { group: "g" }, (message) => message.ack());
  let largest = 0;
  await Promise.all(brokers.map(async (broker) => {
    for (const _ of range(150)) {
      await broker.publish("t", "x".repeat(100_000));
      largest = Math.max(largest, Deno.statSync(`${t.path}-wal`).size);
    }
  }));
  await until(() => seen.length === 450);
  assert(largest < 16e6, `45 MB of messages made the WAL ${largest} bytes long`);
});

test("a link to the folder may go, once a broker has come by it", async (t) => {
  Deno.mkdirSync(`${t.folder}/data`);
  Deno.symlinkSync("data", `${t.folder}/link`);
  const linked = t.open({}, `${t.folder}/link/store.db`);
  const { seen } = record(t.open({}, `${t.folder}/data/store.db`), "t");
  Deno.removeSync(`${t.folder}/link`);
  // A refusal goes by whether the other broker is alive.
  await t.open({}, `${t.folder}/data/store.db`).subscribe("t", { group: "g" }).ready;
  await assertRejects(() => linked.createGroup("g", "t", { order: "none" }), Error, "has members");
  await linked.publish("t", 1);
  await until(() => seen.length === 1);
});

test("a store in memory cannot be shared", (t) => {
  assertThrows(() => t.open({}, ":memory:"), TypeError, "a shared store needs a file");
});
