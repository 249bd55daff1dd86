// Shows, with the official client alone, that a replicated consumer on servers before 2.11.2 can
// repeat a message after later ones, though it has only one out at a time.
//
//   SLUICE_NATS_SERVER=… deno run -A --no-check tests/faults/control_order.ts

// deno-lint-ignore no-import-prefix -- the package itself must not map a client
import { jetstream, jetstreamManager } from "npm:@nats-io/jetstream@3.4.0";
import { connect } from "../nats/server.ts";
import { range } from "../support/data.ts";
import { realDelay } from "../support/waiting.ts";
import { startWorkingCluster } from "./cluster.ts";

await using cluster = await startWorkingCluster();
const [frozen, other] = cluster.nodes;
await using connection = await connect({ servers: other.address });
const [client, manager] = [jetstream(connection), await jetstreamManager(connection)];
await manager.streams.add({ name: "s", num_replicas: 3 });
for (const _ of range(2000)) await client.publish("s");

// With this many, some have their leader on each node.
const late = [];
for (const name of range(12).map((n) => `c${n}`)) {
  const config = { ack_policy: "explicit", max_ack_pending: 1, ack_wait: 2e9 };
  await manager.consumers.add("s", { durable_name: name, ...config });
  let newest = 0;
  await (await client.consumers.get("s", name)).consume({
    expires: 2000,
    async callback(message) {
      if (message.seq < newest) late.push(`${name}: ${message.seq} after ${newest}`);
      newest = Math.max(newest, message.seq);
      await realDelay(20);
      if (!connection.isClosed() && !connection.isDraining()) message.ack();
    },
  });
}
for (const _ of range(3)) {
  frozen.freeze();
  await realDelay(10_000);
  frozen.thaw();
  await realDelay(3000);
}
console.log("Messages that came after a later one:", late);
