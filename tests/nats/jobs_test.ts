// Groups without order on NATS: fetching ahead, the side stream, and the server's limits.

import { assert, assertEquals } from "@std/assert";
import { runOn } from "../brokers/harness.ts";
import "../brokers/jobs.ts";
import { fail, payloads, record, take } from "../conformance/harness.ts";
import { range } from "../support/data.ts";
import { never, realDelay, until } from "../support/waiting.ts";
import { startLink } from "./link.ts";
import { nats } from "./rig.ts";
import { join, natsTest, startServer } from "./server.ts";
import { foundGroup, test } from "./support.ts";

runOn(nats);

const JOBS = { group: "g", order: "none" };
const PARTITIONED = { defaults: { partitions: 4 } };

const sorted = (numbers) => numbers.toSorted((a, b) => a - b);

test("what a busy worker has fetched goes to another, unspent", {}, async (one, two) => {
  const busy = record(one, "t", { ...JOBS, concurrency: 1 }, (m) => m.payload === 300 && never());
  await one.publishAll("t", range(400));
  await until(() => busy.seen.length === 301);
  const others = await take(two.subscribe("t", JOBS), 99);
  assertEquals(sorted(payloads(others)), range(99, 301));
  assert(others.every(({ attempt }) => attempt === 1));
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

test("a deleted group's jobs leave the side stream", {}, async (one, two, { api }) => {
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

natsTest("closing waits for the acks of jobs that come as the worker leaves", async () => {
  await using server = await startServer();
  await using main = await join(server, PARTITIONED);
  await main.broker.createGroup("g", "t", { order: "none" });
  const consumers = async () => (await main.api("CONSUMER.LIST.sluice_topic_t")).consumers;
  await using link = await startLink(server);
  for (const _ of range(6)) {
    await using leaving = await join(link);
    const { subscription } = record(leaving.broker, "t", JOBS);
    await subscription.drain();
    await until(async () => (await consumers()).every(({ num_waiting }) => num_waiting === 1));
    link.up = "hold"; // The server does not hear that the pulls are withdrawn.
    subscription.unsubscribe();
    const closed = leaving.broker.close().then(() => leaving.connection.close());
    await main.broker.publishAll("t", range(4));
    await until(async () => (await consumers()).every((info) => info.num_ack_pending === 1));
    link.resume();
    await closed;
    assertEquals((await consumers()).map((info) => info.num_ack_pending), [0, 0, 0, 0]);
  }
});
