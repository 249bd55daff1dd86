import { assertEquals } from "@std/assert";
import { record } from "../conformance/harness.ts";
import { startWorkingCluster } from "../faults/cluster.ts";
import { range } from "../support/data.ts";
import { realDelay, track, until } from "../support/waiting.ts";
import { join, natsTest, serverIsAtLeast, startCluster } from "./server.ts";
import { errorsOf, replay } from "./support.ts";

const OPTIONS = { defaults: { capacity: 300, partitions: 2, retention: {} } };

// A new 2.10 cluster now and then never forms, so there the brokers cannot join as it starts.
const start = serverIsAtLeast("2.10") && !serverIsAtLeast("2.11")
  ? startWorkingCluster
  : startCluster;

/** Two brokers publish to a new cluster, and `fault` strikes in mid-stream. */
function clusterTest(name, fault) {
  natsTest(`${name} loses no publish of two brokers, and stores none twice`, async () => {
    await using cluster = await start();
    await using one = await join(cluster.nodes, OPTIONS, { replicas: 3 });
    await using two = await join(cluster.nodes, OPTIONS, { replicas: 3 });
    const kinds = [{}, { group: "g" }, { group: "jobs", order: "none" }];
    const readers = kinds.map((options) => record(one.broker, "t", options));
    await Promise.all(readers.map(({ subscription }) => subscription.ready));
    const { leader } = (await one.api("STREAM.INFO.sluice_topic_t")).cluster;

    const receipts = await Promise.all([one, two].map(async ({ broker }, who) => {
      const own = [];
      for (const round of range(10)) {
        const publishes = range(50, who * 500 + round * 50)
          .map((n) => broker.publish("t", n, { key: `${n % 4}` }));
        if (round === 4 && who === 0) {
          await publishes[0].then(() => fault(cluster.nodes, leader[1]));
        }
        own.push(...await Promise.all(publishes));
      }
      return own;
    }));
    await until(() => readers.every(({ seen }) => new Set(seen).size === 1000));

    const stored = (await replay(one.broker)).sort((a, b) => a.payload - b.payload);
    assertEquals(stored.map(({ id }) => id), receipts.flat().map(({ id }) => id));
    const runs = (seen) => Object.groupBy(seen, (n) => `${Math.floor(n / 500)} ${n % 4}`);
    assertEquals(runs(readers[0].seen), runs(range(1000)));
    assertEquals(runs(new Set(readers[1].seen)), runs(range(1000)));
    const warnings = errorsOf(two).map((text) => text.includes("Use 2.10.27 or later"));
    assertEquals(warnings, serverIsAtLeast("2.10.27") ? [] : [true]);
  });
}

clusterTest("killing the leader", (nodes, leader) => nodes[leader].kill());

clusterTest("pausing every node for 3 s", async (nodes) => {
  for (const node of nodes) node.freeze();
  await realDelay(3000);
  for (const node of nodes) node.thaw();
});

// An older server does not show what its replicas have agreed on. From 2.11.2, the server waits.
if (serverIsAtLeast("2.10.27")) {
  natsTest("a group begins no message while a new leader could go back to an earlier", async () => {
    await using cluster = await start();
    await using one = await join(cluster.nodes, {}, { replicas: 3 });
    await using two = await join(cluster.nodes, {}, { replicas: 3 });
    await one.broker.createGroup("g", "t");
    await Promise.all([one, two].map(({ broker }) => broker.publishAll("t", range(10))));
    const { leader } = (await one.api("CONSUMER.LIST.sluice_topic_t")).consumers[0].cluster;
    const leaderIndex = Number(leader[1]);
    const followers = cluster.nodes.toSpliced(leaderIndex, 1);
    await using third = await join(cluster.nodes[leaderIndex]);
    const member = third.broker.subscribe("t", { group: "g" });
    const first = await member.receive();

    for (const node of followers) node.freeze();
    await realDelay(100);
    first.ack();
    const second = track(member.receive());
    await realDelay(1000);
    assertEquals(second.state, "pending");
    for (const node of followers) node.thaw();
    assertEquals([first.offset, (await second.promise).offset], [0, 1]);
  });
}
