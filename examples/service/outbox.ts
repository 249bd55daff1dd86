// A crash between a commit and a publish would lose the message. So it is committed with the change
// that it tells of, and a relay publishes it from there.

import type { DatabaseSync } from "node:sqlite";
import { setTimeout as sleep } from "node:timers/promises";
import type { Broker } from "@sluice/broker";
import type { Topics } from "./broker.ts";

/** Call it inside the transaction that makes the change. */
export function addToOutbox(db: DatabaseSync, event: Topics["accounts"]): void {
  db.prepare("INSERT INTO outbox VALUES (NULL, ?, ?)")
    .run(crypto.randomUUID(), JSON.stringify(event));
}

export async function relay(db: DatabaseSync, broker: Broker<Topics>, signal: AbortSignal) {
  // Many at a time, or a burst of requests would leave the relay ever further behind.
  const oldest = db.prepare("SELECT id, json FROM outbox ORDER BY position LIMIT 500");
  const remove = db.prepare("DELETE FROM outbox WHERE id IN (SELECT value FROM json_each(?))");

  async function flush(): Promise<void> {
    while (true) {
      const rows = oldest.all() as { id: string; json: string }[];
      if (rows.length === 0) return;
      const ids = new Map<Topics["accounts"], string>(
        rows.map(({ id, json }) => [JSON.parse(json), id]),
      );
      // After a crash between these two steps, the keys keep the rows from being published twice.
      await broker.publishAll("accounts", ids.keys(), {
        key: (event) => event.userId,
        idempotencyKey: (event) => ids.get(event),
        signal,
      });
      remove.run(JSON.stringify([...ids.values()]));
    }
  }

  while (!signal.aborted) {
    await flush().catch((error) => signal.aborted || console.error(error));
    await sleep(100);
  }
}
