// Workers in any number of processes share a queue of videos, in order for each channel.
//
//   nats-server -js
//   deno run -A examples/cluster_workers.ts work      (in two or three terminals)
//   deno run -A examples/cluster_workers.ts publish
//
// Stop a worker with Ctrl-C, or kill it, and the others take over. A second argument names
// another server than 127.0.0.1:4222.

// deno-lint-ignore no-import-prefix -- the package itself must not map a client
import { connect, headers } from "npm:@nats-io/transport-node@3.4.0";
import { Broker } from "@sluice/broker";
import { jetstream } from "@sluice/broker/nats";

const [role, servers = "127.0.0.1:4222"] = Deno.args;
if (role !== "work" && role !== "publish") {
  console.error("Usage: cluster_workers.ts work|publish [host:port]");
  Deno.exit(2);
}

const connection = await connect({ servers }).catch(() => {
  console.error(`No NATS server answers at ${servers}. Start one with: nats-server -js`);
  Deno.exit(1);
});
const broker = new Broker<{ videos: { channel: string; episode: number } }>({
  engine: jetstream({ connection, headers }),
  topics: { videos: { partitions: 8 } },
});

if (role === "publish") {
  // The group has to exist for the videos to be kept, even if no worker has started yet.
  broker.subscribe("videos", { group: "encoders" }).unsubscribe();
  const videos = Array.from({ length: 100 }, (_, n) => ({
    channel: `channel-${n % 20}`,
    episode: Math.floor(n / 20) + 1,
  }));
  const count = await broker.publishAll("videos", videos, { key: ({ channel }) => channel });
  console.log(`Published ${count} videos`);
} else {
  const stop = new AbortController();
  Deno.addSignalListener("SIGINT", () => stop.abort());
  const worker = broker.subscribe("videos", async ({ payload }) => {
    await new Promise((resolve) => setTimeout(resolve, 50));
    console.log(`Encoded episode ${payload.episode} of ${payload.channel}`);
  }, { group: "encoders", concurrency: 2, signal: stop.signal });
  await worker.ready;
  console.log("Waiting for videos");
  await worker.finished;
}

await broker.close();
await connection.close();
