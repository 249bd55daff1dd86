import { show } from "../base/show.ts";
import type { Broker } from "../broker/broker.ts";
import { PARTS } from "../broker/parts.ts";
import type { MessageData } from "../storage/entry.ts";
import { brokerClosed, BrokerClosedError } from "../storage/errors.ts";
import type { Call } from "./arguments.ts";
import { messageJson } from "./json.ts";
import { type Output, warn } from "./output.ts";
import { counted } from "./words.ts";

/** A write for each message would be slow, and a larger batch may not fit in memory. */
const BATCH = 32;
const WRITE_CHARS = 2 ** 20;

export async function* tail(broker: Broker, { operands: [topic = ""], from }: Call): Output {
  const { store, topics, subscriptions, context } = broker[PARTS];
  if (context.closed) throw brokerClosed("tail", topic);
  // Subscribing would make it.
  await store.server?.refresh();
  if (!topics.matching(topic).has(topic)) throw new Error(`There is no topic ${show(topic)}`);
  if (typeof from === "number") await checkOffset(broker, topic, from);
  try {
    for await (const batch of subscriptions.peek(topic, from).batches({ size: BATCH })) {
      const skipped = batch.reduce((sum, { skipped }) => sum + skipped, 0);
      if (skipped > 0) warn(`Skipped ${counted(skipped, "message")}`);
      try {
        yield* linesOf(batch);
      } finally {
        batch.ack(); // Or a write that fails would count as a failed attempt.
      }
    }
    if (!context.closed) warn(`${show(topic)} has been deleted`);
  } catch (error) {
    if (!(error instanceof BrokerClosedError)) throw error;
  }
}

/** A subscription that skips would take an offset past the end for the start. */
async function checkOffset(broker: Broker, name: string, from: number): Promise<void> {
  const { partitions } = (await broker.stats()).topics.find((topic) => topic.name === name) ?? {};
  if (partitions?.length !== 1 || from <= partitions[0]!.end) return;
  throw new Error(`--from ${from} is past the end of ${show(name)}, at ${partitions[0]!.end}`);
}

function* linesOf(batch: readonly MessageData[]): Iterable<string[]> {
  const lines: string[] = [];
  let chars = 0;
  for (const message of batch) {
    lines.push(JSON.stringify(messageJson(message)));
    chars += lines.at(-1)!.length;
    if (chars < WRITE_CHARS) continue;
    yield lines.splice(0);
    chars = 0;
  }
  yield lines;
}
