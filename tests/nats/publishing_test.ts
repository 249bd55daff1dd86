// Publishing over links that lose replies or are slow, and to servers that crash.

import { assert, assertEquals, assertRejects, assertStringIncludes } from "@std/assert";
import { payloads, record, take, topicStats } from "../conformance/harness.ts";
import { range } from "../support/data.ts";
import { realDelay, until } from "../support/waiting.ts";
import { startLink } from "./link.ts";
import { headers, join, natsTest, serverIsAtLeast, startServer } from "./server.ts";
import { errorsOf, replay, test } from "./support.ts";

const HISTORY = { defaults: { retention: {} } };

const lastSequence = async ({ api }) => (await api("STREAM.INFO.sluice_topic_t")).state.last_seq;

/** Publishes `values`, and has the server store them while its replies are lost. */
async function publishUnanswered({ broker }, link, witness, values) {
  const before = await lastSequence(witness);
  link.down = "drop";
  const outcomes = Promise.allSettled(values.map((value) => broker.publish("t", value)));
  await until(async () => await lastSequence(witness) === before + values.length);
  return { outcomes };
}

for (const capacity of [50, 1000]) {
  natsTest(`a round whose reply is lost is stored once, at capacity ${capacity}`, async () => {
    await using server = await startServer();
    await using link = await startLink(server);
    await using main = await join(server);
    await using remote = await join(link, { defaults: { capacity } });
    await remote.broker.createGroup("g", "t");
    const { outcomes } = await publishUnanswered(remote, link, main, range(50));
    link.resume();
    assertEquals((await outcomes).map(({ value }) => value?.offset), range(50));
    assertEquals(await lastSequence(main), 50);
  });
}

natsTest("a lost reply, a purge and a restart together store nothing twice", async () => {
  await using server = await startServer();
  await using link = await startLink(server);
  await using main = await join(server);
  await using remote = await join(link);
  await remote.broker.publish("t", "first");
  const { outcomes } = await publishUnanswered(remote, link, main, range(3));
  await until(async () => (await topicStats(main.broker)).held === 0);
  await server.kill("SIGTERM"), await server.start();
  link.resume();
  for (const { reason } of await outcomes) assertStringIncludes(reason.message, "may still have");
  assertEquals((await remote.broker.publish("t", "last")).offset, 4);
});

natsTest(
  "a publish that was lost is repeated, though others publish and purge meanwhile",
  async () => {
    await using server = await startServer();
    await using link = await startLink(server);
    await using main = await join(server);
    await using remote = await join(link);
    await remote.broker.publish("t", "first");
    link.up = "drop";
    const receipt = remote.broker.publish("t", "lost");
    await main.broker.publishAll("t", range(5));
    await until(async () => (await topicStats(main.broker)).held === 0);
    link.resume();
    assertEquals((await receipt).offset, 6);
  },
);

natsTest("a publish that was lost with its link is repeated to an empty partition", async () => {
  await using server = await startServer();
  await using link = await startLink(server);
  const options = { defaults: { partitions: 2, retention: {} } };
  await using main = await join(server, options);
  await using remote = await join(link, options);
  await remote.broker.createTopic("t");
  link.up = "drop";
  const receipt = remote.broker.publish("t", "lost", { key: "a" });
  await realDelay(50);
  link.cut();
  const other = await main.broker.publish("t", "other", { key: "d" });
  link.resume();
  const { partition, offset } = await receipt;
  assertEquals([partition, offset], [1 - other.partition, 1]);
});

natsTest("a publish is not repeated past the server's duplicate window", async () => {
  await using server = await startServer([], "jetstream { limits { duplicate_window: 1s } }");
  await using link = await startLink(server);
  await using main = await join(server);
  await using remote = await join(link, HISTORY);
  await remote.broker.createTopic("t");
  const { outcomes } = await publishUnanswered(remote, link, main, [1]);
  link.resume();
  assertStringIncludes((await outcomes)[0].reason.message, "may still have been stored");
  assertEquals(payloads(await replay(main.broker)), [1]);
});

test("the server answers a probe for an id, and stores nothing", HISTORY, async (one, _, main) => {
  await one.createTopic("t");
  const send = async (fields) => {
    const own = headers();
    for (const name in fields) own.set(name, fields[name]);
    return (await main.connection.request("sluice.topic.t.0", "1", { headers: own })).json();
  };
  await send({ "Nats-Msg-Id": "known" });
  const probe = (id) => send({ "Nats-Msg-Id": id, "Nats-Rollup": "probe" });
  const [known, unknown] = [await probe("known"), await probe("unknown")];
  assertEquals([known.seq, unknown.error.err_code, await lastSequence(main)], [1, 10111, 1]);
});

test("a key or header that looks like the server's own stays text", HISTORY, async (one) => {
  const key = "Nats-Expected-Last-Sequence: 99";
  const given = { "Nats-Msg-Id": "same", "Nats-Rollup": "all", note: "Nats-Expected-Stream: x" };
  await Promise.all(range(3).map((n) => one.publish("t", n, { key, headers: given })));
  const stored = (await replay(one)).map(({ payload, key, headers }) => [payload, key, headers]);
  assertEquals(stored, range(3).map((n) => [n, key, given]));
});

for (const partitions of [1, 3]) {
  natsTest(`offsets go on after a purge of ${partitions} partitions and a crash`, async () => {
    await using server = await startServer();
    await using main = await join(server, { defaults: { partitions } });
    const { broker } = main;
    const { seen } = record(broker, "t", { group: "g" });
    await broker.publishAll("t", range(6));
    await broker.drain();
    assertEquals((await topicStats(broker)).held, 0);
    await realDelay(300); // The server writes down what it has delivered.
    await server.kill(), await server.start();
    assertEquals((await broker.publish("t", 6)).offset, 6);
    await until(() => seen.includes(6));
  });
}

natsTest("a link too slow for the timeout carries everything, and once", async () => {
  await using server = await startServer();
  await using link = await startLink(server, { rate: 250_000 });
  await using main = await join(link, HISTORY);
  await Promise.all(range(10).map((n) => main.broker.publish("t", `${n}`.repeat(100_000))));
  assertEquals(await lastSequence(main), 10);
  assert(main.connection.stats().outBytes < 1_100_000, "Something was sent twice");
});

natsTest("a publish that may not wait gets its room from a distant server", async () => {
  await using server = await startServer();
  await using link = await startLink(server);
  await using main = await join(link, { defaults: { capacity: 1 } });
  await main.broker.createTopic("t");
  await main.broker.publish("t", 0);
  link.delay = 350;
  assertEquals((await main.broker.publish("t", 1, { wait: false })).offset, 1);
});

natsTest("subscribes that follow one another share their round trips", async () => {
  await using server = await startServer();
  await using link = await startLink(server);
  await using main = await join(link);
  await main.broker.createTopic("t");
  link.down = "hold";
  const sent = main.connection.stats().outMsgs;
  const subscriptions = range(50).map(() => main.broker.subscribe("t"));
  const receipt = main.broker.publish("t", 1);
  await realDelay(100);
  assert(main.connection.stats().outMsgs >= sent + 50, "They wait for one another");
  link.resume();
  await receipt;
  for (const subscription of subscriptions) {
    assertEquals(payloads(await take(subscription, 1)), [1]);
  }
});

natsTest("the server's limit on payloads holds while the client reconnects", async () => {
  await using server = await startServer(["-js"], "max_payload: 8MB");
  await using main = await join(server);
  await server.kill();
  await until(() => main.connection.info === undefined);
  await assertRejects(() => main.broker.publish("t", "x".repeat(9 << 20)), Error, "the limit of");
  const receipt = main.broker.publish("t", "x".repeat(2 << 20));
  await server.start();
  assertEquals((await receipt).offset, 0);
});

if (serverIsAtLeast("2.12.1")) {
  natsTest("batches shrink to the size that the server allows", async () => {
    await using server = await startServer([], "jetstream { limits { batch { max_msgs: 7 } } }");
    await using main = await join(server, HISTORY);
    await main.broker.publishAll("t", range(300));
    assertEquals([payloads(await replay(main.broker)), errorsOf(main)], [range(300), []]);
  });
}
