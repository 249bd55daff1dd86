// deno task simulate [count = 10000] [first seed = 0] [sqlite | shared]

import { simulate, simulateOnFile, simulateShared } from "./scenario.ts";

const [count = 10_000, first = 0] = Deno.args.map(Number);
const run = { sqlite: simulateOnFile, shared: simulateShared }[Deno.args[2]] ?? simulate;
let [deliveries, failures] = [0, 0];
for (let seed = first; seed < first + count; seed++) {
  try {
    deliveries += await run(seed);
  } catch (error) {
    failures++;
    console.error(count === 1 ? error.cause : error.message);
  }
}
console.log(`${count} seeds, ${deliveries} messages delivered, ${failures} failed`);
Deno.exit(failures === 0 ? 0 : 1);
