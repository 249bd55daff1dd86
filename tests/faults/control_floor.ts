// Shows, with the official client alone, that the ack floor of a replicated consumer on 2.10 can stay
// behind though every message is acknowledged. It takes a purge just after an election, and another
// purge mends it, even one that removes nothing.
//
//   SLUICE_NATS_SERVER=… deno run -A --no-check tests/faults/control_floor.ts

// deno-lint-ignore no-import-prefix -- the package itself must not map a client
import { jetstream, jetstreamManager } from "npm:@nats-io/jetstream@3.4.0";
import { connect } from "../nats/server.ts";
import { range } from "../support/data.ts";
import { realDelay } from "../support/waiting.ts";
import { startWorkingCluster } from "./cluster.ts";

await using cluster = await startWorkingCluster();
const [steady, ...others] = cluster.nodes;
await using connection = await connect({ servers: steady.address });
const [client, manager] = [jetstream(connection), await jetstreamManager(connection)];
await manager.streams.add({ name: "s", subjects: ["s.*"], num_replicas: 3 });

const names = range(24).map((n) => `c${n}`);
for (const name of names) {
  const config = { ack_policy: "explicit", max_ack_pending: 1, ack_wait: 1e9 };
  await manager.consumers.add("s", { durable_name: name, filter_subject: `s.${name}`, ...config });
  const consumer = await client.consumers.get("s", name);
  await consumer.consume({ expires: 1000, callback: (message) => message.ack() });
}

/** Publishes, and purges whenever the floor has moved. */
async function load(name, until) {
  const filter = `s.${name}`;
  for (let purged = 0; Date.now() < until; await realDelay(50)) {
    for (const _ of range(10)) connection.publish(filter);
    const info = await manager.consumers.info("s", name).catch(() => {});
    if (!(info?.ack_floor.stream_seq > purged)) continue;
    purged = info.ack_floor.stream_seq;
    await manager.streams.purge("s", { filter, seq: purged + 1 }).catch(() => {});
  }
}

async function floorsBehind() {
  const all = await Array.fromAsync(manager.consumers.list("s"));
  return all
    .filter(({ num_pending, num_ack_pending }) => num_pending + num_ack_pending === 0)
    .filter(({ ack_floor, delivered }) => ack_floor.consumer_seq < delivered.consumer_seq)
    .map((c) => `${c.name}: ${c.ack_floor.consumer_seq} of ${c.delivered.consumer_seq}`);
}

let behind = [];
for (let round = 0; round < 20 && behind.length === 0; round++) {
  const loads = names.map((name) => load(name, Date.now() + 13_000));
  await realDelay(500);
  others[round % 2].freeze();
  await realDelay(10_000);
  others[round % 2].thaw();
  await Promise.all(loads);
  await realDelay(6000);
  behind = await floorsBehind();
  console.log(`Floors that are behind after freeze ${round + 1}:`, behind);
}
for (const name of names) await manager.streams.purge("s", { filter: `s.${name}`, keep: 1e9 });
await realDelay(1000);
console.log("After a purge of nothing:", await floorsBehind());
