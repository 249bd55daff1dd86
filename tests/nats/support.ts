import { assertEquals } from "@std/assert";
import { until } from "../support/waiting.ts";
import { join, natsTest, startServer } from "./server.ts";

export { errorsOf, replay } from "../brokers/harness.ts";

export const ACK_WAIT_MS = 1500;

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
      const changed = { stream_name: stream, config: { ...config, ack_wait: ACK_WAIT_MS * 1e6 } };
      const { error } = await api(`CONSUMER.DURABLE.CREATE.${stream}.${name}`, changed);
      assertEquals(error, undefined);
    }
  }
}

export function attemptIsRecorded({ api }) {
  const query = { last_by_subj: "sluice.records.attempts.t.g.0" };
  return until(async () => (await api("STREAM.MSG.GET.sluice_records", query)).message);
}
