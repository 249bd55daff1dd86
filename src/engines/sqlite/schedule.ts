// A scheduled message is a row until it is due. The commit that inserts the message deletes the row.

import { LocalSchedule } from "../../log/schedule.ts";
import { encodedEntry, type Entry, type Scheduled } from "../../storage/entry.ts";
import { tooManyScheduled } from "../../storage/errors.ts";
import { decodeHeaders, type Encoded, encodeHeaders } from "../codec/codec.ts";
import { type Exact, fromExact, fromNullable, toExact, toNullable } from "./schema.ts";
import type { SqliteTopic } from "./topic.ts";

/** No more than this is read at once. */
const PAGE_ROWS = 512;
const PAGE_BYTES = 2 ** 20;

const DUE = "FROM scheduled WHERE topic = ? AND at <= ? ORDER BY at, sequence LIMIT ?";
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
    const { store: { db, scheduled }, exact, host: { maxScheduled } } = topic;
    topic.prepare(entry);
    topic.checkSize("the id", toExact(id));
    const added = await scheduled.write(topic, () => {
      const replaced = scheduled.delete(`${BY_ID} AND at > ?`, exact, toExact(id), dueBy);
      if (replaced === 0 && scheduled.count >= maxScheduled) return false;
      const { idempotencyKey, key, headers, encoded } = entry;
      scheduled.inserted(db.run(
        "INSERT INTO scheduled VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)",
        ...[exact, toExact(id), at, toNullable(idempotencyKey), toNullable(key)],
        ...[encodeHeaders(headers), encoded!],
      ));
      return true;
    });
    if (!added) throw tooManyScheduled(topic.name, maxScheduled);
  }

  protected remove(id: string): Promise<boolean> {
    const { store: { scheduled }, exact } = this.topic;
    return scheduled.write(this.topic, () => scheduled.delete(BY_ID, exact, toExact(id)) > 0);
  }

  protected published({ entry }: Item, duplicate: boolean): void {
    if (!duplicate) return;
    const { store: { scheduled }, host } = this.topic;
    scheduled.write(this.topic, () => scheduled.deleteRow(entry.sequence!) > 0)
      .catch((error) => host.report(error));
  }

  protected nextAt(): number {
    const { store: { db }, exact } = this.topic;
    const sql = "SELECT min(at) FROM scheduled WHERE topic = ?";
    return db.read(() => db.tuples<[number | null]>(sql, exact))[0]![0] ?? Infinity;
  }

  protected due(now: number): Item[] {
    const { store: { db, scheduled }, exact } = this.topic;
    scheduled.flush(); // A message that has been cancelled must not be read.
    return db.read(() => {
      const sizes = `SELECT total(size) FROM (SELECT
        ifnull(length(payload), 0) + ifnull(length(headers), 0) + ifnull(length(key), 0) AS size ${DUE})`;
      let rows = PAGE_ROWS;
      while (rows > 1 && db.tuples<[number]>(sizes, exact, now, rows)[0]![0] > PAGE_BYTES) {
        rows >>= 1;
      }
      const sql = `SELECT sequence, id, at, idempotency_key, key, headers, payload ${DUE}`;
      return db.tuples<Row>(sql, exact, now, rows).map((row) => this.#itemOf(row));
    });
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
