import { assert } from "@std/assert";
import { range } from "../support/data.ts";
import { simulate, simulateOnFile, simulateShared } from "./scenario.ts";

const ENGINES = [
  ["in memory", simulate, 500],
  ["on SQLite", simulateOnFile, 100],
  ["on shared SQLite", simulateShared, 20], // CI runs more.
];

for (const [where, run, seeds] of ENGINES) {
  Deno.test(`simulation: the promises hold ${where}`, async () => {
    let deliveries = 0;
    for (const seed of range(seeds)) deliveries += await run(seed);
    assert(deliveries > seeds * 30, `Only ${deliveries} messages were delivered`);
  });
}
