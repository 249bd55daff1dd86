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
export async function foundGroup({ broker, api }) {
  const member = broker.subscribe("t", { group: "g" });
  await member.ready;
  member.unsubscribe();
  for (
    const { stream_name, name, config } of (await api("CONSUMER.LIST.sluice_topic_t")).consumers
  ) {
    const changed = { stream_name, config: { ...config, ack_wait: 1.5e9 } };
    assertEquals(
      (await api(`CONSUMER.DURABLE.CREATE.${stream_name}.${name}`, changed)).error,
      undefined,
    );
  }
}
