// Groups on NATS: what they cannot have, and members that are cut off or sent a message twice.

import { assertEquals, assertRejects, assertThrows } from "@std/assert";
import "../brokers/groups.ts";
import { runOn } from "../brokers/harness.ts";
import { fail, record } from "../conformance/harness.ts";
import { range } from "../support/data.ts";
import { never, until } from "../support/waiting.ts";
import { startLink } from "./link.ts";
import { nats } from "./rig.ts";
import { join, natsTest, startServer } from "./server.ts";
import { attemptIsRecorded, foundGroup, test } from "./support.ts";

runOn(nats);

test("what a group cannot have is refused, and nothing is stored", {}, async (one, two, main) => {
  const byKey = { group: "g", order: "key", concurrency: 8 };
  assertThrows(() => one.subscribe("t", () => {}, byKey), TypeError, "{ partitions: 16 }");
  await assertRejects(() => one.createGroup("g", "t", { order: "key" }), TypeError, "cannot have");
  await assertRejects(() => one.createGroup("g", { match: ">" }), TypeError, "List the topics");
  const tooMany = { group: "g", concurrency: 8 };
  await assertRejects(() => record(one, ["t", "u"], tooMany).subscription.ready, RangeError, "(2)");
  main.events.length = 0;
  assertEquals((await two.stats()).topics, []);

  await two.createTopic("t", { partitions: 16 });
  const { seen } = record(one, "t", tooMany);
  await one.publish("t", 1);
  await until(() => seen.length === 1);
});

natsTest("a member that was cut off in a backoff lets go of the message", async () => {
  await using server = await startServer();
  await using link = await startLink(server);
  await using main = await join(server);
  await using cutOff = await join(link);
  await foundGroup(main);
  const options = { group: "g", retry: { maxAttempts: 2, minTimeout: 2500, jitter: 0 } };
  const first = record(cutOff.broker, "t", options, ({ payload }) => payload === 0 && fail());
  await main.broker.publishAll("t", range(3));
  await attemptIsRecorded(main);
  link.up = link.down = "hold";
  const second = record(main.broker, "t", options);
  await main.broker.drain();
  second.subscription.unsubscribe();
  link.resume();
  await main.broker.publish("t", 3);
  await until(() => first.seen.includes(3));
  assertEquals([first.seen, second.seen], [[0, 3], range(3)]);
  assertEquals(await main.broker.deadLetters.list(), []);
});

natsTest("a message is not retried once its earlier member's ack has come through", async () => {
  await using server = await startServer();
  await using link = await startLink(server);
  await using main = await join(server);
  await using cutOff = await join(link);
  await foundGroup(main);
  await main.broker.publishAll("t", range(3));
  const earlier = cutOff.broker.subscribe("t", { group: "g" });
  const first = await earlier.receive();
  link.up = "hold";
  first.ack();
  const later = main.broker.subscribe("t", { group: "g" });
  const repeat = await later.receive();
  assertEquals(repeat.id, first.id);
  link.resume();
  const second = await earlier.receive();
  assertEquals(second.payload, 1);
  second.ack();
  earlier.unsubscribe();
  repeat.nack("no", { delay: 0 });
  assertEquals((await later.receive()).payload, 2);
});

natsTest("a repeat is not begun if the earlier ack comes while its attempts are read", async () => {
  await using server = await startServer();
  await using link = await startLink(server);
  await using slowLink = await startLink(server);
  await using main = await join(server);
  await using cutOff = await join(link);
  await using distant = await join(slowLink);
  await foundGroup(main);
  await main.broker.publishAll("t", range(2));
  const earlier = cutOff.broker.subscribe("t", { group: "g" });
  const first = await earlier.receive();
  link.up = "hold";
  first.ack();
  const { seen, subscription } = record(distant.broker, "t", { group: "g" });
  await subscription.ready;
  slowLink.delay = 100;
  const state = async () => (await main.api("CONSUMER.LIST.sluice_topic_t")).consumers[0];
  await until(async () => (await state()).num_redelivered === 1);
  link.resume();
  (await earlier.receive()).ack();
  earlier.unsubscribe();
  await main.broker.publish("t", 2);
  await until(() => seen.includes(2));
  assertEquals(seen, [2]);
});

natsTest("a delivery that no handler saw spends no attempt", async () => {
  await using server = await startServer();
  await using main = await join(server);
  await foundGroup(main);
  await main.broker.publish("t", 1);
  const [name] = (await main.api("CONSUMER.NAMES.sluice_topic_t")).consumers;
  const reply = "elsewhere";
  const deliveries = main.connection.subscribe(reply, { max: 3 });
  main.connection.publish(`$JS.API.CONSUMER.MSG.NEXT.sluice_topic_t.${name}`, "3", { reply });
  for await (const delivery of deliveries) delivery.respond("-NAK");
  const member = main.broker.subscribe("t", { group: "g", retry: { maxAttempts: 1 } });
  assertEquals((await member.receive()).attempt, 1);
});

test(
  "a delivery that is held up until the group is past it is not begun",
  {},
  async (one, _, main) => {
    const { connection } = main;
    const subscribe = connection.subscribe.bind(connection);
    let arriveAgain;
    connection.subscribe = (subject, { callback }) =>
      subscribe(subject, {
        callback(error, message) {
          if (message.reply?.startsWith("$JS.ACK.")) arriveAgain ??= () => callback(error, message);
          callback(error, message);
        },
      });
    const { seen } = record(one, "t", { group: "g" });
    await one.publishAll("t", range(3));
    await one.drain();
    arriveAgain();
    await one.publish("t", 3);
    await until(() => seen.includes(3));
    assertEquals(seen, range(4));
  },
);

test(
  "a member reads from the start when its consumer is made again",
  { defaults: { retention: {} } },
  async (one, _two, { api }) => {
    const { seen } = record(one, "t", { group: "g" });
    await one.publishAll("t", range(3));
    await one.drain();
    const [{ name, config, stream_name }] = (await api("CONSUMER.LIST.sluice_topic_t")).consumers;
    await api(`CONSUMER.DELETE.${stream_name}.${name}`);
    await api(`CONSUMER.DURABLE.CREATE.${stream_name}.${name}`, { stream_name, config });
    await until(() => seen.length === 6);
    assertEquals(seen, [...range(3), ...range(3)]);
  },
);

natsTest("a job that outlasts its solo run does not pay for the killer after it", async () => {
  await using server = await startServer();
  await using main = await join(server, { defaults: { partitions: 2 } });
  await foundGroup(main);
  const options = { group: "g", retry: { maxAttempts: 1 } };
  for (const payload of ["a", "b"]) await main.broker.publish("t", payload);
  const loseMemberWithBoth = async () => {
    await using doomed = await join(server);
    const { seen } = record(doomed.broker, "t", options, never);
    await until(() => seen.length === 2);
    await doomed.connection.close();
    return seen;
  };
  await loseMemberWithBoth();
  // Both are suspects now. The server may send either first, and that one outlasts its solo run.
  const [long, killer] = await loseMemberWithBoth();
  const { seen } = record(main.broker, "t", options);
  await main.broker.drain();
  assertEquals(seen, [long]);
  const letters = await main.broker.deadLetters.list();
  assertEquals(letters.map(({ message }) => message.payload), [killer]);
});
