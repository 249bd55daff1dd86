import { Broker, InvalidPayloadError, TopicFullError } from "@sluice/broker";
import { jetstream } from "@sluice/broker/nats";
import {
  assert,
  assertEquals,
  assertRejects,
  assertStringIncludes,
  assertThrows,
} from "@std/assert";
import { record, take } from "../conformance/harness.ts";
import { range } from "../support/data.ts";
import { realDelay, track, until, withinPatience } from "../support/waiting.ts";
import { headers, join, natsTest, startServer } from "./server.ts";

natsTest("publishing and consuming resume after the server restarts", async () => {
  await using server = await startServer();
  await using main = await join(server, { defaults: { capacity: 200 } });
  const [alone, grouped] = [{}, { group: "g" }].map((options) => record(main.broker, "t", options));
  const publishing = main.broker.publishAll("t", range(1500));
  await until(() => grouped.seen.length > 100);
  await server.kill("SIGTERM");
  await server.start();
  assertEquals(await publishing, 1500);
  await main.broker.drain();
  assertEquals([alone.seen, [...new Set(grouped.seen)]], [range(1500), range(1500)]);
  assertEquals(main.events.filter(({ type }) => type === "error"), []);
});

natsTest("acks that a crashing server forgets are sent again", async () => {
  await using server = await startServer();
  await using main = await join(server, { defaults: { capacity: 5 } });
  const subscription = main.broker.subscribe("t");
  await main.broker.publishAll("t", range(5));
  await realDelay(300); // The server writes down what it has delivered.
  await take(subscription, 5);
  await realDelay(5);
  await server.kill();
  await server.start();
  await main.broker.publish("t", 5);
  assertEquals((await subscription.receive()).payload, 5);
});

natsTest("a server that stays away fails every call in bounded time", async () => {
  await using server = await startServer();
  await using main = await join(server, { defaults: { capacity: 1, maxWaiting: 10 } });
  const { broker } = main;
  await broker.createTopic("t");
  await broker.subscribe("full").ready;
  await broker.publish("full", 0);
  await server.kill();
  const silence = "did not answer for 15 s";
  // Were each call to begin its own wait in its turn, they would outlast the test's patience.
  const queued = range(4).map(() => [broker.subscribe("busy").ready, broker.publish("busy", 0)]);
  const flood = range(5000).map((n) => track(broker.publish("busy", n)));
  const refused = () => flood.filter(({ value }) => value instanceof TopicFullError).length;
  const bounded = until(refused).then(() => flood.filter((p) => p.state === "pending").length);
  const [unsure] = await Promise.all([
    () => broker.publish("t", 1),
    () => broker.publish("full", 1),
    () => broker.publish("new", 1),
    () => broker.subscribe("other").ready,
    ...queued.flat().map((call) => () => withinPatience(call)),
    () => broker.stats(),
    () => broker.deadLetters.list(),
  ].map((call) => assertRejects(call, Error, silence)));
  assertStringIncludes(unsure.message, "may still have been stored");
  assertEquals([await bounded, flood.at(0).state], [1 + 10 - 4, "rejected"]);
  await server.start();
  await until(() => main.connection.flush().then(() => true, () => false));
  assertEquals((await broker.publish("t", 2)).topic, "t");
});

natsTest("a server without JetStream and a closed connection are named", async () => {
  await using plain = await startServer([]);
  await using refused = await join(plain);
  await assertRejects(() => refused.broker.publish("t", 1), Error, "start it with -js");

  await using server = await startServer();
  await using main = await join(server);
  const subscriptions = [{}, { group: "g" }].map((options) => main.broker.subscribe("t", options));
  await Promise.all(subscriptions.map(({ ready }) => ready));
  await main.connection.close();
  const closed = "The NATS connection is closed";
  await Promise.all(subscriptions.map((s) => assertRejects(() => s.receive(), Error, closed)));
  await assertRejects(() => main.broker.publish("t", 1), Error, closed);
  await assertRejects(() => main.broker.subscribe("t", { group: "g" }).ready, Error, closed);
});

natsTest("what the engine cannot do is refused", async () => {
  await using server = await startServer();
  await using main = await join(server);
  const { broker, connection } = main;
  assertThrows(() => broker.subscribe({ match: "a.*" }), TypeError, "has no { match }");
  assertThrows(
    () => broker.subscribe("t", { group: "g", order: "key" }),
    TypeError,
    "more partitions",
  );
  await assertRejects(
    () => broker.publish("t", "x".repeat(2 ** 20)),
    InvalidPayloadError,
    "the limit of",
  );
  await assertRejects(
    () => broker.publish("t", 1, { key: "é".repeat(20_000) }),
    RangeError,
    "NATS allows",
  );
  assertThrows(() => jetstream({ connection }), TypeError, "headers must be");
  assertThrows(
    () => jetstream({ connection: Promise.resolve(), headers }),
    TypeError,
    "await connect()",
  );
  assertThrows(
    () => jetstream({ connection, headers, prefix: "a.b" }),
    TypeError,
    "prefix must be",
  );

  await using other = new Broker({ engine: jetstream({ connection, headers, replicas: 3 }) });
  await assertRejects(() => other.publish("t", 1), Error, "replicas > 1");
  await broker.createTopic("wide", { partitions: 2, retention: {} });
  await assertRejects(
    () => other.subscribe("wide", { from: 0 }).ready,
    TypeError,
    "single partition",
  );
});

natsTest("a stream that is foreign or newer is refused and left as it is", async () => {
  await using server = await startServer();
  await using main = await join(server);
  for (
    const [topic, description, text] of [["a", "mine", "did not make it"], [
      "b",
      '{"sluice":2}',
      "format 2",
    ]]
  ) {
    const name = `sluice_topic_${topic}`;
    const { config } = await main.api(`STREAM.CREATE.${name}`, {
      name,
      description,
      subjects: [topic],
    });
    await assertRejects(() => main.broker.publish(topic, 1), Error, text);
    await assertRejects(() => main.broker.deleteTopic(topic), Error, text);
    assertEquals((await main.api(`STREAM.INFO.${name}`)).config, config);
  }
});

natsTest(
  "a subscription whose consumer is lost carries on, or fails if it missed messages",
  async () => {
    await using server = await startServer();
    await using main = await join(server, { topics: { kept: { retention: {} } } });
    await using other = await join(server);
    const [kept, purged] = ["kept", "purged"].map((topic) => main.broker.subscribe(topic));
    await Promise.all([kept.ready, purged.ready]);
    for (const topic of ["kept", "purged"]) {
      const { consumers: [name] } = await main.api(`CONSUMER.NAMES.sluice_topic_${topic}`);
      await main.api(`CONSUMER.DELETE.sluice_topic_${topic}.${name}`);
      await other.broker.publish(topic, 1);
    }
    await other.broker.stats();
    assertEquals((await kept.receive()).payload, 1);
    assert(await assertRejects(() => purged.receive(), Error, "may have missed messages"));
  },
);

natsTest(
  "a subscription to several partitions outlives its consumers on a quiet topic",
  async () => {
    await using server = await startServer();
    await using main = await join(server, { defaults: { partitions: 4 } });
    const { broker, api } = main;
    const subscription = broker.subscribe("t");
    await broker.publishAll("t", range(8));
    await take(subscription, 8);
    await broker.stats();
    const consumers = async () => (await api("CONSUMER.NAMES.sluice_topic_t")).consumers;
    for (const name of await consumers()) await api(`CONSUMER.DELETE.sluice_topic_t.${name}`);
    await until(async () => (await consumers()).length === 4);
    await broker.publishAll("t", range(4));
    assertEquals((await take(subscription, 4)).length, 4);
  },
);

for (const partitions of [1, 2]) {
  natsTest(
    `a purge that races a new consumer is noticed, on ${partitions} partitions`,
    async () => {
      await using server = await startServer();
      await using main = await join(server, { defaults: { partitions, retention: {} } });
      const { broker, api } = main;
      const subscription = broker.subscribe("t");
      await subscription.ready;
      const key = "k";
      const { partition } = await broker.publish("t", 0, { key });
      await take(subscription, 1);
      const { consumers } = await api("CONSUMER.NAMES.sluice_topic_t");
      const lost = consumers.find((name) => name.endsWith(`_${partition}`));
      await api(`CONSUMER.DELETE.sluice_topic_t.${lost}`);
      await broker.publishAll("t", range(3000, 1), { key: () => key });
      // The new consumer is there, and has sent its first window, when the purge comes.
      assertEquals((await subscription.receive()).payload, 1);
      await api("STREAM.PURGE.sluice_topic_t", { seq: 2500 });
      let next = 2;
      const readOn = async () => {
        for await (const { payload } of subscription) assertEquals(payload, next++);
      };
      await assertRejects(readOn, Error, "may have missed messages");
    },
  );
}

natsTest("a subscription catches up over many windows after its consumer is lost", async () => {
  await using server = await startServer();
  await using main = await join(server, { defaults: { partitions: 2 } });
  const { broker, api } = main;
  const [subscription, holder] = [broker.subscribe("t"), broker.subscribe("t", { group: "g" })];
  await broker.publishAll("t", range(2));
  await take(subscription, 2);
  for (const name of (await api("CONSUMER.NAMES.sluice_topic_t")).consumers) {
    if (name.startsWith("s_")) await api(`CONSUMER.DELETE.sluice_topic_t.${name}`);
  }
  await broker.publishAll("t", range(5000, 2));
  const got = [];
  while (new Set(got.map(({ partition }) => partition)).size < 2) {
    got.push(await subscription.receive());
  }
  await broker.deleteGroup(holder.name);
  while (got.length < 5000) {
    got.push(...await take(subscription, 500 - got.length % 500)), await broker.stats();
  }
  assertEquals(new Set(got.map(({ payload }) => payload)).size, 5000);
});
