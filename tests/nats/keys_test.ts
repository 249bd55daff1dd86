// Idempotency keys on NATS, where a key is recorded after its message.

import { assertEquals } from "@std/assert";
import { runOn } from "../brokers/harness.ts";
import { repeatOf } from "../brokers/keys.ts";
import { payloads, record } from "../conformance/harness.ts";
import { realDelay, track, until } from "../support/waiting.ts";
import { loseAt } from "./loss.ts";
import { nats } from "./rig.ts";
import { join, natsTest, startServer } from "./server.ts";
import { errorsOf, replay, test } from "./support.ts";

runOn(nats);

const KEEP = { defaults: { retention: { messages: 10_000 } } };

const purged = ({ broker, api }) =>
  until(async () => {
    await broker.stats();
    return (await api("STREAM.INFO.sluice_topic_t")).state.messages === 0;
  });

natsTest("a key outlives its message and a restart of the server", async () => {
  await using server = await startServer();
  await using first = await join(server);
  const receipt = await first.broker.publish("t", "first", { idempotencyKey: "k" });
  await purged(first);
  await server.kill("SIGTERM");
  await server.start();

  await using second = await join(server);
  for (const { broker } of [second, first]) {
    assertEquals(await broker.publish("t", "again", { idempotencyKey: "k" }), repeatOf(receipt));
  }
  assertEquals((await second.broker.publish("t", "next")).offset, 1);
  assertEquals([first, second].flatMap(errorsOf), []);
});

/** Stores a message with the key "k", from a broker that is lost before it records the key. */
async function publishUnrecorded(server) {
  await using lost = await join(server);
  const loss = loseAt(lost, /^sluice\.keys\./);
  track(lost.broker.publish("t", "first", { idempotencyKey: "k" }));
  await loss;
}

natsTest("a key that was never recorded is known by its message", async () => {
  await using server = await startServer();
  await using running = await join(server, KEEP);
  await running.broker.publish("t", "other", { idempotencyKey: "other" });
  await publishUnrecorded(server);
  await server.kill("SIGTERM");
  await server.start();
  const receipt = await running.broker.publish("t", "again", { idempotencyKey: "k" });
  const messages = await replay(running.broker);
  assertEquals([payloads(messages), receipt], [["other", "first"], repeatOf(messages[1])]);
});

natsTest("a new broker finds an unrecorded key that the server has forgotten", async () => {
  await using server = await startServer();
  await using main = await join(server, KEEP);
  await main.broker.createTopic("t");
  await publishUnrecorded(server);
  // The server's memory of ids is cut short, so that the test need not outwait it.
  const { config } = await main.api("STREAM.INFO.sluice_topic_t");
  const shorter = { ...config, duplicate_window: 1e8 };
  assertEquals((await main.api("STREAM.UPDATE.sluice_topic_t", shorter)).error, undefined);
  await realDelay(300);
  const receipt = await main.broker.publish("t", "again", { idempotencyKey: "k" });
  const messages = await replay(main.broker);
  assertEquals([payloads(messages), receipt], [["first"], repeatOf(messages[0])]);
});

natsTest("a key that was never recorded is a repeat after its message is consumed", async () => {
  await using server = await startServer();
  await using main = await join(server);
  const { seen, subscription } = record(main.broker, "t");
  await subscription.ready;
  await publishUnrecorded(server);
  await until(() => seen.length === 1);
  await purged(main);
  const { duplicate, offset } = await main.broker.publish("t", "again", { idempotencyKey: "k" });
  await main.broker.drain();
  assertEquals([duplicate, offset, seen], [true, 0, ["first"]]);
});

test("a repeat of a purged message waits for its late record", {}, async (one, two, first) => {
  const { connection } = first;
  const publish = connection.publish.bind(connection);
  const held = [];
  connection.publish = (...args) => /\.keys\./.test(args[0]) ? held.push(args) : publish(...args);
  const original = one.publish("t", "first", { idempotencyKey: "k" });
  await until(() => held.length > 0);
  await until(async () => (await two.stats()).topics[0].held === 0);
  const repeat = two.publish("t", "again", { idempotencyKey: "k" });
  await realDelay(500);
  connection.publish = publish;
  for (const args of held) publish(...args);
  assertEquals(await repeat, { ...await original, duplicate: true });
});
