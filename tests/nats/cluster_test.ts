import { assertEquals } from "@std/assert";
import { record } from "../conformance/harness.ts";
import { range } from "../support/data.ts";
import { until } from "../support/waiting.ts";
import { join, natsTest, startCluster } from "./server.ts";

natsTest("killing the leader in mid-stream loses no publish and stores none twice", async () => {
  await using cluster = await startCluster();
  const options = { defaults: { capacity: 300, retention: {} } };
  await using main = await join(cluster.nodes, options, { replicas: 3 });
  const { broker, api } = main;
  // A cluster that has just started may not know all its peers yet.
  await until(() => broker.createTopic("t").then(() => true, () => false));
  const [alone, grouped] = [{}, { group: "g" }].map((options) => record(broker, "t", options));
  await Promise.all([alone.subscription.ready, grouped.subscription.ready]);
  const { leader } = (await api("STREAM.INFO.sluice_topic_t")).cluster;

  const receipts = [];
  for (const round of range(20)) {
    const publishes = range(50, round * 50).map((n) => broker.publish("t", n));
    if (round === 8) await publishes[0].then(() => cluster.nodes[leader[1]].kill());
    receipts.push(...await Promise.all(publishes));
  }
  await broker.drain();
  assertEquals([alone.seen, [...new Set(grouped.seen)]], [range(1000), range(1000)]);
  const stored = [];
  for await (const { id } of broker.subscribe("t", { from: "earliest", until: "end" })) {
    stored.push(id);
  }
  assertEquals(stored, receipts.map(({ id }) => id));
});
