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
  const oldest = db.prepare("SELECT id, json FROM outbox ORDER BY position LIMIT 1");
  const remove = db.prepare("DELETE FROM outbox WHERE id = ?");

  async function flush(): Promise<void> {
    while (true) {
      const row = oldest.get() as { id: string; json: string } | undefined;
      if (!row) return;
      const event: Topics["accounts"] = JSON.parse(row.json);
      // After a crash between these two steps, the key keeps the row from being published twice.
      await broker.publish("accounts", event, {
        key: event.userId,
        idempotencyKey: row.id,
        signal,
      });
      remove.run(row.id);
    }
  }

  while (!signal.aborted) {
    await flush().catch((error) => signal.aborted || console.error(error));
    await sleep(100);
  }
}
