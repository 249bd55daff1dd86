// Several brokers, and plain NATS clients, on one server.

import { assert, assertEquals } from "@std/assert";
import "../brokers/sharing.ts";
import { runOn } from "../brokers/harness.ts";
import { take } from "../conformance/harness.ts";
import { range } from "../support/data.ts";
import { track, until, withinPatience } from "../support/waiting.ts";
import { nats } from "./rig.ts";
import { headers, join } from "./server.ts";
import { test } from "./support.ts";

runOn(nats);

test("all letters without a subscription are asked about together", {}, async (one, _two, main) => {
  const subscriptions = range(10).map(() => one.subscribe("t"));
  await one.publish("t", 1);
  for (const subscription of subscriptions) (await subscription.receive()).deadLetter();
  await until(async () => (await one.stats()).deadLetters === 10);
  for (const subscription of subscriptions) subscription.unsubscribe();
  const asked = main.connection.subscribe("sluice.redrive");
  const redriven = track(one.deadLetters.redrive());
  await until(() => asked.getReceived() > 0), await main.connection.flush();
  assertEquals([asked.getReceived(), await redriven.promise], [10, 0]);
});

test(
  "a plain client reads our messages, and what it publishes is delivered",
  {},
  async (one, _two, { connection }) => {
    const subject = "sluice.topic.orders~new.0";
    const subscription = one.subscribe("orders.new", { group: "g" });
    const overheard = connection.subscribe(subject, { max: 1 })[Symbol.asyncIterator]().next();
    await one.publish("orders.new", { id: 1 }, { key: " é\n", headers: { a: "b" } });
    const { value: seen } = await overheard;
    assertEquals(
      [seen.string(), seen.headers.get("Sluice-Key"), seen.headers.get("Sluice-Headers")],
      ['{"id":1}', '" \\u00e9\\n"', '{"a":"b"}'],
    );
    const own = headers();
    own.set("Trace", "abc");
    own.set("Sluice-Key", "not JSON");
    await connection.request(subject, "not JSON");
    await connection.request(subject, '{"id":2}', { headers: own });
    const [, { payload, key, headers: got, timestamp }] = await take(subscription, 2);
    assertEquals([payload, key, got], [{ id: 2 }, "not JSON", { Trace: "abc" }]);
    assert(Math.abs(Date.now() - timestamp) < 60_000);
    const [letter] = await one.deadLetters.list();
    assertEquals(new TextDecoder().decode(letter.message.payload), "not JSON");
  },
);

test("brokers with another prefix share nothing", {}, async (one, _two, _main, server) => {
  await using apart = await join(server, {}, { prefix: "sluice-2" });
  await one.publish("t", 1);
  assertEquals((await apart.broker.stats()).topics, []);
});

test("no purge holds up a message that waits for the next member", {}, async (one, two, main) => {
  const first = one.subscribe("t", { group: "g" });
  await one.publishAll("t", range(2));
  await first.receive(), await first.receive();
  await one.close({ timeout: 0 });
  await two.stats();
  // From here on only the hand-back can bring it again.
  const [{ name, config }] = (await main.api("CONSUMER.LIST.sluice_topic_t")).consumers;
  const changed = { stream_name: "sluice_topic_t", config: { ...config, ack_wait: 3600e9 } };
  await main.api(`CONSUMER.DURABLE.CREATE.sluice_topic_t.${name}`, changed);
  assertEquals((await withinPatience(two.subscribe("t", { group: "g" }).receive())).payload, 1);
});
