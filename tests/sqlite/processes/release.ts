// One release of a service: a POST publishes an order, and a member of a group handles it. It
// notes each order in a log that all releases append to. SIGTERM stops it cleanly.

import { open, say } from "./program.ts";

const [path, log, name] = Deno.args;
const broker = open(path, { defaults: { partitions: 4 } });

broker.subscribe("orders", async ({ key, payload }) => {
  Deno.writeTextFileSync(log, `${name} ${key} ${payload}\n`, { append: true });
  await new Promise((resolve) => setTimeout(resolve, 3));
}, { group: "shipping" });

const onListen = ({ port }) => say(`port ${port}`);
const server = Deno.serve({ hostname: "127.0.0.1", port: 0, onListen }, async (request) => {
  const { key, number } = await request.json();
  await broker.publish("orders", number, { key });
  return new Response("stored");
});

Deno.addSignalListener("SIGTERM", async () => {
  await server.shutdown();
  await broker.close();
});
