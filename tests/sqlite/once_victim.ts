// Schedules, cancels, replaces and repeats keys until it is killed. Prints a line of JSON for each
// fact, synchronously.

import { Broker } from "@sluice/broker";
import { sqlite } from "@sluice/broker/sqlite";
import { seeded } from "../support/data.ts";
import { realDelay } from "../support/waiting.ts";

const [path, run, firstKey] = Deno.args;
const random = seeded(+run);
const say = (fact) => Deno.stdout.writeSync(new TextEncoder().encode(`${JSON.stringify(fact)}\n`));
const broker = new Broker({ engine: sqlite(path) });

let count = 0;
let nextKey = +firstKey;

async function schedule(delay, id?) {
  const payload = { name: `${run}.${count++}` };
  const receipt = await broker.schedule("t", payload, { delay, id });
  say({ fact: "scheduled", ...payload, at: receipt.at });
  return { ...payload, ...receipt };
}

async function leave() {
  // Some fall due only once this process is dead.
  await schedule(random.pick([0, random.below(20), random.below(300)]));
}

async function cancel() {
  const { name, id } = await schedule(random.below(random.pick([6, 100])));
  await realDelay(random.below(3));
  say({ fact: "cancelling", name });
  say({ fact: await broker.unschedule("t", id) ? "cancelled" : "scheduled", name });
}

async function replace() {
  const { name, id, at } = await schedule(random.below(100));
  say({ fact: "cancelling", name });
  const replacing = schedule(random.below(20), id);
  const inTime = Date.now() < at;
  await replacing;
  if (inTime) say({ fact: "cancelled", name });
}

async function publishOnce() {
  const number = random.chance(0.3) ? Math.max(0, nextKey - 1 - random.below(4)) : nextKey++;
  const payload = { name: `${run}.${count++}`, number };
  const receipt = await broker.publish("t", payload, { idempotencyKey: `${number}` });
  say({ fact: "receipt", ...payload, receipt });
}

/** It races a publish of the same key. */
async function scheduleOnce() {
  const payload = { name: `${run}.${count++}`, number: nextKey + random.below(8) };
  const idempotencyKey = `${payload.number}`;
  await broker.schedule("t", payload, { delay: random.below(6), idempotencyKey });
  say({ fact: "promised", ...payload });
}

const jobs = [leave, leave, cancel, cancel, replace, publishOnce, publishOnce, scheduleOnce];
await Promise.all(jobs.map(async (job) => {
  while (true) await job();
}));
