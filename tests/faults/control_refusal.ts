// Shows, with the official client alone, why Sluice never has a replicated stream refuse a message
// on servers before 2.12: a replica that crashes afterwards ends up with more messages than its peers.
//
//   SLUICE_NATS_SERVER=… deno run -A --no-check tests/faults/control_refusal.ts

// deno-lint-ignore no-import-prefix -- the package itself must not map a client
import { jetstream, jetstreamManager } from "npm:@nats-io/jetstream@3.4.0";
import { connect } from "../nats/server.ts";
import { range } from "../support/data.ts";
import { realDelay } from "../support/waiting.ts";
import { startWorkingCluster } from "./cluster.ts";
import { waitFor } from "./waiting.ts";

/** How many messages each stream refuses. */
const REFUSALS = { refusing: 2, untroubled: 0 };

await using cluster = await startWorkingCluster();
await using connection = await connect({ servers: cluster.nodes[0].address });
const [client, { streams }] = [jetstream(connection), await jetstreamManager(connection)];
const limit = { discard: "new", max_msgs_per_subject: 5, discard_new_per_subject: true };

for (const [name, refusals] of Object.entries(REFUSALS)) {
  await streams.add({ name, subjects: [`${name}.*`], num_replicas: 3, ...limit });
  for (const _ of range(5 + refusals)) await client.publish(`${name}.a`).catch(() => {});
  for (const _ of range(4)) await client.publish(`${name}.b`);
}
await realDelay(1000);
await cluster.nodes[1].kill();
await cluster.nodes[1].start();

for (const name in REFUSALS) {
  const ends = {};
  await waitFor("each node to lead in turn", async () => {
    const info = await streams.info(name).catch(() => {});
    if (info?.cluster.leader) ends[info.cluster.leader] = info.state.last_seq;
    await connection.request(`$JS.API.STREAM.LEADER.STEPDOWN.${name}`).catch(() => {});
    await realDelay(500);
    return Object.keys(ends).length === 3;
  });
  console.log(`The last sequence number of "${name}" on each node:`, ends);
}
