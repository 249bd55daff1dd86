// Publishes and consumes until it is killed. Prints a line for each fact, synchronously.

import { Broker } from "@sluice/broker";
import { sqlite } from "@sluice/broker/sqlite";

const [path, run, order] = Deno.args;
const say = (line) => Deno.stdout.writeSync(new TextEncoder().encode(`${line}\n`));
const broker = new Broker({ engine: sqlite(path), defaults: { partitions: 2, capacity: 50 } });

broker.subscribe("t", async ({ partition, offset, key, payload, attempt, nack }) => {
  if (offset % 7 === 0) await new Promise((resolve) => setImmediate(resolve));
  // Others overtake these, and some are still waiting when the next process starts.
  if (order !== "partition" && offset % 11 === 0 && attempt === 1) {
    return nack("later", { delay: offset % 3 ? 5 : 150 });
  }
  say(`got ${partition} ${offset} ${key} ${payload}`);
}, { group: "g", order, retry: { maxAttempts: Infinity } });

let count = 0;
async function publish(key) {
  while (run !== "last") {
    const payload = `${run}.${count++}`;
    const { partition, offset } = await broker.publish("t", payload, { key });
    say(`put ${partition} ${offset} ${key} ${payload}`);
  }
}
await Promise.all([..."abcdefgh"].map(publish));
await broker.close();
