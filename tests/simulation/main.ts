// deno task simulate [count = 10000] [first seed = 0] [sqlite]

import { simulate, simulateOnFile } from "./scenario.ts";

const [count = 10_000, first = 0] = Deno.args.map(Number);
const run = Deno.args[2] === "sqlite" ? simulateOnFile : simulate;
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
