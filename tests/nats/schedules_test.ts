// Schedules on NATS. Brokers that are lost half way are in takeover_test.ts.

import { assertEquals } from "@std/assert";
import { runOn } from "../brokers/harness.ts";
import { emptied } from "../brokers/schedules.ts";
import { record } from "../conformance/harness.ts";
import { range } from "../support/data.ts";
import { realDelay, until } from "../support/waiting.ts";
import { startLink } from "./link.ts";
import { nats } from "./rig.ts";
import { join, natsTest, startServer } from "./server.ts";

runOn(nats);

natsTest("a call that is held up does not replace a later message that is due", async () => {
  await using server = await startServer();
  await using link = await startLink(server);
  await using slow = await join(link);
  await using quick = await join(server, { defaults: { capacity: 1 } });
  // The topic is full, so what is due stays in the schedule.
  await quick.broker.createGroup("g", "t");
  await quick.broker.publish("t", "first");
  link.up = "hold";
  const earlier = slow.broker.schedule("t", "earlier", { delay: 0, id: "x" });
  await realDelay(20);
  await quick.broker.schedule("t", "later", { delay: 0, id: "x" });
  link.resume();
  await earlier;
  const { seen } = record(quick.broker, "t", { group: "g" });
  await emptied(quick.broker);
  await quick.broker.drain();
  assertEquals(seen.toSorted(), ["earlier", "first", "later"]);
});

natsTest("large due messages behind a small one are read a few at a time", async () => {
  await using server = await startServer([], 'jetstream { store_dir: "$DIR" }\nmax_pending: 8MB');
  await using main = await join(server);
  const { seen } = record(main.broker, "t");
  const at = Date.now() + 1000;
  for (const n of range(16)) await main.broker.schedule("t", "x".repeat(n && 900_000), { at });
  await until(() => seen.length === 16);
  assertEquals(server.log.includes("Slow Consumer"), false);
});
