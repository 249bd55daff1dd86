// Servers with limits, permissions and domains.

import { assertEquals, assertRejects, assertStringIncludes } from "@std/assert";
import { fail, record, topicStats } from "../conformance/harness.ts";
import { range } from "../support/data.ts";
import { turns, until } from "../support/waiting.ts";
import { startLink } from "./link.ts";
import { join, natsTest, serverIsAtLeast, startServer } from "./server.ts";
import { errorsOf, replay, test } from "./support.ts";

const KINDS = [{}, { order: "key" }, { group: "g" }, { group: "jobs", order: "none" }];

/** Puts every kind of subscription through retries, dead letters, redrive, stats and deletion. */
async function exercise(main) {
  const { broker } = main;
  await broker.createTopic("t", { partitions: 2, retention: { messages: 150 } });
  let broken = true;
  const retry = { maxAttempts: 2, minTimeout: 1 };
  const readers = KINDS.map((kind) =>
    record(broker, "t", { ...kind, retry }, ({ payload }) => broken && payload === 7 && fail())
  );
  await broker.publishAll("t", range(600));
  await broker.drain();
  broken = false;
  assertEquals(await broker.deadLetters.redrive(), 4);
  await broker.drain();
  assertEquals(readers.map(({ seen }) => seen.length), [602, 602, 602, 602]);
  assertEquals((await replay(broker)).length, 300);
  await broker.deleteGroup("jobs");
  await broker.deleteTopic("t");
  assertEquals(errorsOf(main), []);
}

const account = (jetstream) =>
  `no_auth_user: u, accounts { A { jetstream { ${jetstream} }, users [{ user: u, password: p }] } }`;

natsTest("it keeps to a server's limits on pulls, acks and duplicates", async () => {
  const limits = "max_request_batch: 20, max_ack_pending: 50, duplicate_window: 10s";
  await using server = await startServer([], `jetstream { limits { ${limits} } }`);
  await using main = await join(server);
  await exercise(main);
});

natsTest("an account that requires max_bytes is named", async () => {
  await using server = await startServer(["-js"], account("max_bytes_required: true"));
  await using main = await join(server);
  await assertRejects(() => main.broker.publish("t", 1), Error, "max bytes");
});

for (const count of [60, 300]) {
  natsTest(`${count} publishes that overflow an account leave a prefix, stored once`, async () => {
    await using server = await startServer(["-js"], account("max_file: 600KB"));
    await using main = await join(server, { defaults: { retention: {} } });
    const { broker, api } = main;
    await broker.createTopic("t");
    const values = range(count).map((n) => [n, "x".repeat(900_000 / count)]);
    await assertRejects(() => broker.publishAll("t", values), Error, "resource limits exceeded");
    const stored = (await replay(broker)).map(({ payload }) => payload[0]);
    assertEquals(stored, range((await api("STREAM.INFO.sluice_topic_t")).state.messages));
  });
}

// A 2.9 server does this itself, to a message that overflows an account.
for (const count of [1, 30]) {
  const name = `a drain does not wait for the last of ${count}, if it was removed`;
  test(name, { defaults: { retention: {} } }, async (broker, other, { api }) => {
    await broker.createGroup("g", "t");
    await broker.createGroup("jobs", "t", { order: "none" });
    await other.publishAll("t", range(count));
    await api("STREAM.MSG.DELETE.sluice_topic_t", { seq: count });
    const readers = KINDS.map((kind) => record(broker, "t", { ...kind, from: "earliest" }));
    await broker.drain({ signal: AbortSignal.timeout(10_000) });
    assertEquals(readers.map(({ seen }) => seen.length), KINDS.map(() => count - 1));
  });
}

natsTest("a batch that overflows an account is not repeated once there is room", async () => {
  await using server = await startServer(["-js"], account("max_file: 600KB"));
  await using main = await join(server, { defaults: { retention: {} } });
  const { broker, api } = main;
  await broker.publish("ballast", "x".repeat(400_000));
  await broker.createTopic("t");
  const publishes = range(30).map((n) => broker.publish("t", [n, "x".repeat(10_000)]));
  const outcomes = Promise.allSettled(publishes);
  await until(async () => (await api("STREAM.INFO.sluice_topic_t")).state.messages > 15);
  await broker.deleteTopic("ballast");
  const mayBeStored = (await outcomes).map(({ reason }) => !reason || /may still/.test(reason));
  const stored = (await replay(broker)).map(({ payload }) => payload[0]);
  assertEquals(stored, range(30).filter((n) => stored.includes(n) && mayBeStored[n]));
});

natsTest("a group that the server refuses in part leaves nothing behind", async () => {
  await using server = await startServer(["-js"], account("max_consumers: 3"));
  const topics = { wide: { partitions: 4 }, narrow: { partitions: 2 } };
  await using main = await join(server, { topics, defaults: { capacity: 1 } });
  const { broker, api } = main;
  const both = ["narrow", "wide"];
  const consumers = () =>
    Promise.all(both.map(async (name) => (await api(`CONSUMER.LIST.sluice_topic_${name}`)).total));
  const limit = "maximum consumers limit";
  await assertRejects(() => broker.subscribe(both, { group: "g" }).ready, Error, limit);
  await assertRejects(() => broker.createGroup("h", both, { order: "none" }), Error, limit);
  assertEquals(await consumers(), [0, 0]);
  for (const topic of both) await broker.publishAll(topic, range(10));

  await broker.createGroup("g", "narrow");
  await broker.publish("narrow", "kept");
  await assertRejects(() => broker.createGroup("g", both), Error, limit);
  assertEquals(await consumers(), [2, 0]);
  assertEquals((await broker.subscribe("narrow", { group: "g" }).receive()).payload, "kept");
});

if (serverIsAtLeast("2.15")) {
  test("a topic can have over a thousand consumers", {}, async (one, _two, main) => {
    const { api, connection } = main;
    await one.createTopic("t", { partitions: 1024 });
    // An update of so wide a stream is slow. All tries of one request have the same reply subject.
    const updates = new Set();
    const callback = (_, { reply }) => updates.add(reply);
    connection.subscribe("$JS.API.STREAM.UPDATE.>", { callback });
    await one.createGroup("g", "t");
    assertEquals((await api("STREAM.INFO.sluice_topic_t")).state.consumer_count, 1024);
    assertEquals(updates.size, 1);
  });
}

/** What docs/nats.md says that a user needs. */
const PERMISSIONS = (await Deno.readTextFile(new URL("../../docs/nats.md", import.meta.url)))
  .match(/^permissions \{[^]*?^\}/m)[0];

const user = (permissions) =>
  `no_auth_user: u, authorization { users [{ user: u, password: p\n${permissions}\n}] }`;

natsTest("the permissions in the docs are enough, with an inbox prefix", async () => {
  const permissions = PERMISSIONS.replaceAll("_INBOX", "_MINE");
  await using server = await startServer(["-js"], user(permissions));
  await using main = await join(server, {}, {}, { inboxPrefix: "_MINE" });
  await exercise(main);
});

for (
  const [denied, options] of [
    ["$JS.ACK.>", {}],
    ["$JS.ACK.>", { group: "g" }],
    ["$JS.ACK.>", { group: "g", order: "none" }],
    ["$JS.FC.>", {}],
    ["$JS.API.CONSUMER.MSG.NEXT.>", { group: "g" }],
    ["$JS.API.CONSUMER.DURABLE.>", {}],
  ]
) {
  natsTest(`${JSON.stringify(options)} fails without permission for ${denied}`, async () => {
    const permissions = `permissions { publish { deny: ["${denied}"] } }`;
    await using server = await startServer(["-js"], user(permissions));
    await using main = await join(server);
    const { subscription } = record(main.broker, "t", options);
    await main.broker.publishAll("t", range(40).map(() => "x".repeat(200_000)));
    const named = `no permission to publish to "${denied.slice(0, -1)}`;
    await assertRejects(() => subscription.finished, Error, named);
  });
}

natsTest("other permissions that are missing are named", async () => {
  const publish = `publish { deny: ["sluice.topic.t.*", "$JS.API.STREAM.PURGE.>"] }`;
  const permissions =
    `permissions { ${publish}, subscribe { deny: ["_NOT.>", "sluice.redrive"] } }`;
  await using server = await startServer(["-js"], user(permissions));
  await using main = await join(server, { defaults: { capacity: 4 } });
  const { broker } = main;
  for (const count of [1, 3]) {
    await assertRejects(() => broker.publishAll("t", range(count)), Error, '"sluice.topic.t.0"');
  }
  await assertRejects(() => broker.publishAll("u", range(9)), Error, '"$JS.API.STREAM.PURGE.');
  broker.subscribe("v");
  await until(() => errorsOf(main).some((text) => text.includes('subscribe to "sluice.redrive"')));
  await using deaf = await join(server, {}, {}, { inboxPrefix: "_NOT" });
  await assertRejects(() => deaf.broker.publish("v", 1), Error, 'subscribe to "_NOT.');
});

natsTest("a pull that the server keeps refusing is reported, and tried again", async () => {
  await using server = await startServer();
  await using main = await join(server);
  const { broker, api } = main;
  await broker.createGroup("g", "t");
  const [{ name, config }] = (await api("CONSUMER.LIST.sluice_topic_t")).consumers;
  const limit = (max_expires) =>
    api(`CONSUMER.DURABLE.CREATE.sluice_topic_t.${name}`, {
      stream_name: "sluice_topic_t",
      config: { ...config, max_expires },
    });
  await limit(1e9);
  const { seen } = record(broker, "t", { group: "g" });
  await broker.publish("t", 1);
  assertStringIncludes(await until(() => errorsOf(main)[0]), "Exceeded MaxRequestExpires");
  await limit(0);
  await until(() => seen.length === 1);
});

natsTest("JetStream is found in a domain behind a leaf node", async () => {
  const listener = Deno.listen({ hostname: "127.0.0.1", port: 0 });
  const address = `127.0.0.1:${listener.addr.port}`;
  listener.close();
  await using hub = await startServer(
    [],
    `jetstream { domain: hub }, leaf { listen: "${address}" }`,
  );
  await using leaf = await startServer([], `leaf { remotes [{ url: "nats://${address}" }] }`);
  await until(() => hub.log.includes("Leafnode connection created"));
  await using main = await join(leaf, {}, { domain: "hub" });
  await exercise(main);

  await using plain = await startServer([]);
  await using lost = await join(plain);
  await assertRejects(() => lost.broker.publish("t", 1), Error, 'give the "domain"');
});

test("topics that are let go of are purged", { maxTopics: 5 }, async (one, _two, { api }) => {
  for (const n of range(30)) await one.publish(`t${n}`, n);
  const held = async () =>
    (await api("STREAM.LIST")).streams.reduce((sum, { state }) => sum + state.messages, 0);
  await until(async () => await held() === 5);
  await one.close();
  assertEquals(await held(), 0);
});

test("a routine sweep purges a large stream", {}, async (one, _two, { api }) => {
  await one.publish("t", "x".repeat(300_000));
  await until(async () => (await api("STREAM.INFO.sluice_topic_t")).state.messages === 0);
});

test("a routine sweep leaves what has just been settled", {}, async (one, _two, main) => {
  const listings = main.connection.subscribe("$JS.API.CONSUMER.LIST.>");
  for (const sweeps of [1, 2]) {
    await one.publish("t", 1);
    await until(() => listings.getReceived() === sweeps);
  }
  assertEquals((await main.api("STREAM.INFO.sluice_topic_t")).state.messages, 2);
  assertEquals((await topicStats(one)).held, 0);
});

natsTest(
  "with storage full, a worker starts and a scheduled message can be cancelled",
  async () => {
    await using server = await startServer(["-js"], account("max_file: 300KB"));
    await using main = await join(server);
    const { broker } = main;
    await broker.createGroup("g", "t");
    await broker.schedule("t", "later", { delay: 3_600_000, id: "a" });
    let stored = 0;
    for (const size of [10_000, 100, 1]) {
      await assertRejects(
        async () => {
          while (true) await broker.publish("t", "x".repeat(size)), stored++;
        },
        Error,
        "resource limits exceeded",
      );
    }
    const { seen } = record(broker, "t", { group: "g" });
    await until(() => seen.length >= stored);
    assertEquals(await broker.unschedule("t", "a"), true);
  },
);

natsTest("a busy member goes on soon after it has reconnected", async () => {
  await using server = await startServer();
  await using link = await startLink(server);
  await using worker = await join(link);
  const gate = Promise.withResolvers();
  const { seen } = record(worker.broker, "t", { group: "g" }, () => gate.promise);
  await worker.broker.publishAll("t", range(3));
  await until(() => seen.length === 1);
  link.cut();
  await until(() => !worker.connection.info);
  gate.resolve();
  await turns(3);
  link.resume();
  await worker.broker.drain({ signal: AbortSignal.timeout(15_000) });
  assertEquals([...new Set(seen)], range(3));
});
