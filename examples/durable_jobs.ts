// Works through 200 jobs that are kept in a file. Kill it at any moment, and run it again.
//
//   deno run --allow-read --allow-write examples/durable_jobs.ts [jobs.db]

import { Broker } from "@sluice/broker";
import { sqlite } from "@sluice/broker/sqlite";

const JOBS = 200;
const [path = "jobs.db"] = Deno.args;

await using broker = new Broker<{ jobs: { image: string } }>({ engine: sqlite(path) });

// The group's position is stored. A job that was in hand at a crash is done again.
broker.subscribe("jobs", async ({ offset, payload }) => {
  await new Promise((resolve) => setTimeout(resolve, 15));
  const bar = "#".repeat(Math.floor((offset + 1) / JOBS * 20)).padEnd(20, ".");
  console.log(`[${bar}] ${offset + 1}/${JOBS} resized ${payload.image}`);
}, { group: "resizers" });

// The end of the topic says how many jobs earlier runs have queued.
const { topics } = await broker.stats();
const { partitions, subscriptions } = topics.find(({ name }) => name === "jobs")!;
const queued = partitions[0]!.end;
if (queued > 0) console.log(`Resuming: ${queued - subscriptions[0]!.lag} of ${JOBS} jobs are done`);
await broker.publishAll(
  "jobs",
  Array.from({ length: JOBS - queued }, (_, n) => ({ image: `photo-${queued + n + 1}.jpg` })),
);

await broker.drain();
console.log(`All done. Delete ${path} to start again.`);
