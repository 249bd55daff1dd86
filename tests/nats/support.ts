import { assertEquals } from "@std/assert";
import { join, natsTest, startServer } from "./server.ts";

/** A test of two brokers on one server. */
export function test(name, options, run) {
  natsTest(name, async () => {
    await using server = await startServer();
    await using one = await join(server, options);
    await using two = await join(server, options);
    await run(one.broker, two.broker, one, server);
    assertEquals([...one.events, ...two.events].filter(({ type }) => type === "error"), []);
  });
}

/** Makes the group "g", with a shorter ack wait than its own so that tests need not take long. */
export async function foundGroup({ broker, api }, order?) {
  await broker.createGroup("g", "t", { order });
  for (const stream of ["sluice_topic_t", "sluice_waiting_t"]) {
    for (const { name, config } of (await api(`CONSUMER.LIST.${stream}`)).consumers ?? []) {
      const changed = { stream_name: stream, config: { ...config, ack_wait: 1.5e9 } };
      const { error } = await api(`CONSUMER.DURABLE.CREATE.${stream}.${name}`, changed);
      assertEquals(error, undefined);
    }
  }
}

export const errorsOf = ({ events }) =>
  events.filter(({ type }) => type === "error").map(({ description }) => description);

/** All that a topic with retention holds. */
export const replay = (broker, topic = "t") =>
  Array.fromAsync(broker.subscribe(topic, { from: "earliest", until: "end" }));
