// Publishes and consumes until it is killed. Prints a line for each fact, synchronously.

import { Broker } from "@sluice/broker";
import { sqlite } from "@sluice/broker/sqlite";

const [path, run] = Deno.args;
const say = (line) => Deno.stdout.writeSync(new TextEncoder().encode(`${line}\n`));
const broker = new Broker({ engine: sqlite(path), defaults: { partitions: 2, capacity: 50 } });

broker.subscribe("t", async ({ partition, offset, payload }) => {
  if (offset % 7 === 0) await new Promise((resolve) => setImmediate(resolve));
  say(`got ${partition} ${offset} ${payload}`);
}, { group: "g", retry: { maxAttempts: Infinity } });

let count = 0;
async function publish(key) {
  while (run !== "last") {
    const payload = `${run}.${count++}`;
    const { partition, offset } = await broker.publish("t", payload, { key });
    say(`put ${partition} ${offset} ${payload}`);
  }
}
await Promise.all([..."abcdefgh"].map(publish));
await broker.close();
