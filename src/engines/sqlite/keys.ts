// A topic's idempotency keys are numbered as they are used, so the newest `idempotency.keys` of them
// are a range. A lookup applies the limits itself, which lets deleting lag behind.

import type { Entry, KeyUse } from "../../storage/entry.ts";
import { insertOf, insertRows } from "./rows.ts";
import { toExact } from "./schema.ts";
import type { SqliteTopic } from "./topic.ts";

const INSERT = insertOf("REPLACE INTO idempotency_keys", "(?, ?, ?, ?, ?, ?)");
const NEWEST = "SELECT max(sequence) FROM idempotency_keys WHERE topic = ?1";
/** Takes the topic, how many keys it keeps, and the time up to which they are too old. */
const FORGOTTEN = `(timestamp <= ?3 OR sequence <= (${NEWEST}) - ?2)`;
const RECALL = `SELECT number AS partition, offset, timestamp FROM idempotency_keys
  WHERE topic = ?1 AND key = ?4 AND NOT ${FORGOTTEN}`;
const OLDEST =
  `SELECT ${FORGOTTEN} FROM idempotency_keys WHERE topic = ?1 ORDER BY sequence LIMIT 1`;
const TRIM = `DELETE FROM idempotency_keys WHERE topic = ?1 AND sequence IN (
  SELECT sequence FROM (
    SELECT sequence, timestamp FROM idempotency_keys WHERE topic = ?1 ORDER BY sequence LIMIT ?4
  ) WHERE ${FORGOTTEN})`;

function limitsOf({ exact, config }: SqliteTopic): [SqliteTopic["exact"], number, number] {
  const finite = (limit: number) => Math.min(limit, Number.MAX_SAFE_INTEGER);
  return [exact, finite(config.idempotencyKeys), Date.now() - finite(config.idempotencyAge)];
}

export function recallKey(topic: SqliteTopic, key: string): KeyUse | undefined {
  const { db } = topic.store;
  return db.read(() => db.get<KeyUse>(RECALL, ...limitsOf(topic), toExact(key)));
}

/** Stores the keys of entries that have just been stamped, inside a commit. */
export function insertKeys(topic: SqliteTopic, entries: readonly Entry[]): void {
  const { store: { db }, exact } = topic;
  let sequence = db.tuples<[number | null]>(NEWEST, exact)[0]![0] ?? 0;
  insertRows(db, INSERT, entries.length, (index, values) => {
    const { idempotencyKey, partition, offset, timestamp } = entries[index]!;
    values.push(exact, ++sequence, toExact(idempotencyKey!), partition, offset, timestamp);
  });
  // More than are added, so that it catches up.
  if (hasForgottenKeys(topic)) trimKeys(topic, 2 * entries.length);
}

export function hasForgottenKeys(topic: SqliteTopic): boolean {
  return topic.store.db.tuples<[number]>(OLDEST, ...limitsOf(topic))[0]?.[0] === 1;
}

/** Deletes up to `count` keys that are past the limits, inside a commit. Returns their number. */
export function trimKeys(topic: SqliteTopic, count: number): number {
  return topic.store.db.run(TRIM, ...limitsOf(topic), count);
}
