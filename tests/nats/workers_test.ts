// Members on NATS that die and freeze.

import { assertEquals } from "@std/assert";
import { runOn } from "../brokers/harness.ts";
import "../brokers/workers.ts";
import { realDelay } from "../support/waiting.ts";
import { startLink } from "./link.ts";
import { nats } from "./rig.ts";
import { join, natsTest, startServer } from "./server.ts";

runOn(nats);

natsTest("a call does not count the time that its process is frozen", async () => {
  await using server = await startServer();
  await using link = await startLink(server);
  await using main = await join(link);
  link.up = "drop";
  const { ready } = main.broker.subscribe("t", { group: "g" });
  await realDelay(2000); // The broker has noticed the silence by now.
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 15_000);
  await realDelay(5000); // Two more tries go unanswered.
  link.resume();
  await ready;
  assertEquals((await main.api("CONSUMER.NAMES.sluice_topic_t")).total, 1);
});
