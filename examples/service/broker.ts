// The topics and groups. Both processes declare them all, so either may start first.

import { Broker } from "@sluice/broker";
import { sqlite } from "@sluice/broker/sqlite";

export interface Topics {
  accounts:
    | { type: "signed-up"; userId: string; remindAt: number }
    | { type: "confirmed"; userId: string };
  payments: { webhookId: string; email: string; cents: number };
  mail: { kind: "welcome" | "reminder"; userId: string };
  updates: string;
}

export async function openBroker(folder: string): Promise<Broker<Topics>> {
  const broker = new Broker<Topics>({
    engine: sqlite(`${folder}/broker.db`, { shared: true }),
    // Up to four workers share the work, and a repeat is recognised for three days.
    defaults: { partitions: 4, idempotency: { age: 3 * 86_400_000 } },
    // A browser can resume only in a single partition, and only as far back as its history.
    topics: { updates: { partitions: 1, retention: { messages: 1000 } } },
    // Retries and dead letters are logged. Skips are not, or a stuck client could flood the log.
    onEvent: ({ type, description }) => type === "skip" || console.warn(description),
  });
  // A message waits only for a group that exists.
  await broker.createGroup("accounts", "accounts", { order: "key" });
  await broker.createGroup("payments", "payments", { order: "none" });
  await broker.createGroup("mail", "mail", { order: "none" });
  return broker;
}
