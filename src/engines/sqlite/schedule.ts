// A scheduled message is a row until it is due. The commit that inserts the message deletes the row.

import { LocalSchedule } from "../../log/schedule.ts";
import { encodedEntry, type Entry, type Scheduled } from "../../storage/entry.ts";
import { tooManyScheduled, topicDeleted } from "../../storage/errors.ts";
import { decodeHeaders, type Encoded, encodeHeaders } from "../codec/codec.ts";
import { type Exact, fromExact, fromNullable, toExact, toNullable } from "./schema.ts";
import type { SqliteTopic } from "./topic.ts";

/** About the most that one commit publishes. */
const PAGE_ROWS = 512;
const PAGE_BYTES = 2 ** 20;
const ROWS_AT_ONCE = 32;

const SELECT = "SELECT sequence, id, at, idempotency_key, key, headers, payload FROM scheduled";
/** It goes on after a row, and not after a count, since another broker may delete some meanwhile. */
const DUE = `${SELECT} WHERE topic = ?1 AND at = ?2 AND sequence > ?3
  UNION ALL ${SELECT} WHERE topic = ?1 AND at > ?2 AND at <= ?4 ORDER BY at, sequence LIMIT ?5`;
const BY_ID = "FROM scheduled INDEXED BY scheduled_by_id WHERE topic = ? AND id = ?";

type Row = [
  sequence: number,
  id: Exact,
  at: number,
  idempotencyKey: Exact | null,
  key: Exact | null,
  headers: string | null,
  payload: Encoded | null,
];

/** An entry on its way from the schedule to the log. */
export interface DueEntry extends Entry {
  /** The row to delete. */
  readonly sequence?: number;
}

export function isDue({ sequence }: DueEntry): boolean {
  return sequence !== undefined;
}

interface Item extends Scheduled {
  readonly entry: DueEntry;
}

export class SqliteSchedule extends LocalSchedule<Item> {
  declare protected readonly topic: SqliteTopic;

  get size(): number {
    return this.topic.store.scheduled.countOf(this.topic);
  }

  async add({ id, at, entry }: Scheduled): Promise<void> {
    const { topic, dueBy } = this;
    const { store, exact, host: { maxScheduled } } = topic;
    const { db, scheduled } = store;
    topic.prepare(entry);
    topic.checkSize("the id", toExact(id));
    let deleted = false;
    const insert = (target: SqliteTopic) => {
      deleted = target.deleted;
      if (deleted) return false;
      const replaced = scheduled.delete(`${BY_ID} AND at > ?`, exact, toExact(id), dueBy);
      if (replaced === 0 && scheduled.count >= maxScheduled) return false;
      const { idempotencyKey, key, headers, encoded } = entry;
      scheduled.inserted(db.run(
        "INSERT INTO scheduled VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        ...[
          store.nextSequence(),
          exact,
          toExact(id),
          at,
          toNullable(idempotencyKey),
          toNullable(key),
        ],
        ...[encodeHeaders(headers), encoded!],
      ));
      return true;
    };
    if (await scheduled.write(topic, insert, true)) return;
    throw deleted
      ? topicDeleted("schedule for", topic.name)
      : tooManyScheduled(topic.name, maxScheduled);
  }

  protected remove(id: string): Promise<boolean> {
    const { store: { scheduled }, exact } = this.topic;
    return scheduled.write(this.topic, () => scheduled.delete(BY_ID, exact, toExact(id)) > 0);
  }

  protected published({ entry }: Item, duplicate: boolean): void {
    if (!duplicate) return;
    const { scheduled } = this.topic.store;
    scheduled.write(this.topic, () => scheduled.deleteRow(entry.sequence!) > 0)
      .catch((error) => this.failed(error));
  }

  protected nextAt(): number {
    const { store: { db }, exact } = this.topic;
    const sql = "SELECT min(at) FROM scheduled WHERE topic = ?";
    return db.read(() => db.tuples<[number | null]>(sql, exact))[0]![0] ?? Infinity;
  }

  /** It reads a few at a time, since the topic may have room for just one. */
  protected *due(now: number): Iterable<Item> {
    const { store: { db, scheduled }, exact } = this.topic;
    scheduled.flush(); // A message that has been cancelled must not be read.
    let count = 0;
    let bytes = 0;
    let after = [-Infinity, 0];
    while (count < PAGE_ROWS && bytes < PAGE_BYTES) {
      const wanted = Math.min(count + 1, ROWS_AT_ONCE);
      const rows = db.read(() => db.tuples<Row>(DUE, exact, ...after, now, wanted));
      for (const row of rows) {
        const [sequence, , at, , key, headers, payload] = row;
        after = [at, sequence];
        bytes += (key?.length ?? 0) + (headers?.length ?? 0) + (payload?.length ?? 0);
        yield this.#itemOf(row);
      }
      if (rows.length < wanted) return;
      count += wanted;
    }
  }

  /** The payload is not decoded, since readers get it from the file. */
  #itemOf([sequence, id, at, idempotencyKey, key, headers, payload]: Row): Item {
    const content = { key: fromNullable(key), headers: decodeHeaders(headers) };
    const encoded = payload ?? new Uint8Array();
    const entry: DueEntry = { ...encodedEntry(this.topic.name, content, encoded), sequence };
    if (idempotencyKey !== null) entry.idempotencyKey = fromExact(idempotencyKey);
    return { id: fromExact(id), at, entry };
  }
}
