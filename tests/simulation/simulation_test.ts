import { assert } from "@std/assert";
import { range } from "../support/data.ts";
import { simulate } from "./scenario.ts";

Deno.test("simulation: the promises hold in memory", async () => {
  let deliveries = 0;
  for (const seed of range(500)) deliveries += await simulate(seed);
  assert(deliveries > 20_000, `Only ${deliveries} messages were delivered`);
});
