// Bytes of heap that are allocated for each message, from publish to ack, with one subscriber.
// That includes the payload and the promises of the publisher and the loop.

import { getHeapStatistics } from "node:v8";
import { flags } from "../flags.ts";
import type { Job, Row } from "../row.ts";
import { topicRally } from "./channels.ts";
import { batches, handler, handlerByKey, loops, loopWithAck } from "./fan_out.ts";

// The same in a quick run, since code allocates more until it is optimized.
const COUNT = 500_000;

/** Returns V8's running total, which collections do not lower. */
function allocated(): number {
  const statistics = getHeapStatistics() as { total_allocated_bytes?: number };
  if (!statistics.total_allocated_bytes) throw new Error("This runtime does not count allocations");
  return statistics.total_allocated_bytes;
}

async function bytesEach(job: Job): Promise<number> {
  const warmUp = await job(COUNT);
  await warmUp();
  const run = await job(COUNT);
  const before = allocated();
  await run();
  return (allocated() - before) / COUNT;
}

function row(work: string, job: Job, messagesEach = 1): Row {
  const ours = { Sluice: async () => await bytesEach(job) / messagesEach };
  return { work, unit: "bytes a message", ours, rounds: flags.quick ? 1 : 3 };
}

export const rows: Row[] = [
  row("A plain loop", loops(1, "awaited")),
  row("A handler", handler("sync")),
  row("A loop that calls `ack()`", loopWithAck),
  row("A handler by 100 keys", handlerByKey),
  row("`publishAll` to a reader of batches", batches(1)),
  row("Ping-pong between two topics", topicRally, 2),
];
