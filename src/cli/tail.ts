import { show } from "../base/show.ts";
import type { Broker } from "../broker/broker.ts";
import { PARTS } from "../broker/parts.ts";
import type { Subscription } from "../delivery/subscription.ts";
import { brokerClosed, BrokerClosedError } from "../storage/errors.ts";
import type { Call } from "./arguments.ts";
import { messageJson } from "./json.ts";
import { type Output, warn } from "./output.ts";
import { counted } from "./table.ts";

/** A write for each message would be slow. */
const BATCH = 256;

export async function* tail(broker: Broker, { operands: [topic = ""], from }: Call): Output {
  const { store, topics, subscriptions, context } = broker[PARTS];
  if (context.closed) throw brokerClosed("tail", topic);
  // Subscribing would make it.
  await store.server?.refresh();
  if (!topics.matching(topic).has(topic)) throw new Error(`There is no topic ${show(topic)}`);
  const messages = subscriptions.subscribe(topic, undefined, { from }, true);
  try {
    for await (const batch of (messages as Subscription).batches({ size: BATCH })) {
      const skipped = batch.reduce((sum, { skipped }) => sum + skipped, 0);
      if (skipped > 0) warn(`Skipped ${counted(skipped, "message")}`);
      try {
        yield batch.map((message) => JSON.stringify(messageJson(message)));
      } finally {
        batch.ack(); // Or a write that fails would count as a failed attempt.
      }
    }
  } catch (error) {
    if (!(error instanceof BrokerClosedError)) throw error;
  }
}
