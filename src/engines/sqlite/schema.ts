// Format 2 of the file. docs/formats.md describes it, and any change needs a new version.

import { Buffer } from "node:buffer";
import { decodeHeaders, type Encoded, type Stored } from "../codec/codec.ts";

/** "Slce". */
export const APPLICATION_ID = 0x536c6365;
export const VERSION = 2;

/**
 * A message's rowid is its partition's id above its offset. That keeps a partition's rows
 * together and in order, without the cost of a composite key.
 */
export const OFFSET_BITS = 43;
export const MAX_PARTITIONS = 2 ** (63 - OFFSET_BITS);
/** SQL for a rowid. Takes the partition's id and the offset. */
export const ROWID = `(? << ${OFFSET_BITS} | ?)`;
/** SQL for the messages from one rowid to another. */
export const RANGE = `FROM messages WHERE id BETWEEN ${ROWID} AND ${ROWID}`;
export const MAX_OFFSET = 2 ** OFFSET_BITS - 1;

export const IN_HAND = `CREATE TABLE in_hand (
  message INTEGER, consumer INTEGER, standing INTEGER NOT NULL, PRIMARY KEY (message, consumer)
) WITHOUT ROWID;`;

/** A `consumer` is a group's id, or is negative for a subscription that ends with its broker. */
export const SCHEMA = `
  CREATE TABLE topics (
    name PRIMARY KEY, epoch TEXT NOT NULL, created INTEGER NOT NULL, partitions INTEGER NOT NULL,
    capacity REAL, retain_messages REAL, retain_age REAL, max_waiting REAL,
    idempotency_age REAL DEFAULT 86400000, idempotency_keys REAL DEFAULT 1000000
  ) WITHOUT ROWID;
  CREATE TABLE partitions (
    id INTEGER PRIMARY KEY, topic NOT NULL, number INTEGER NOT NULL,
    start INTEGER NOT NULL DEFAULT 0, trimmed INTEGER NOT NULL DEFAULT 0, clock_falls TEXT,
    UNIQUE (topic, number)
  );
  CREATE TABLE IF NOT EXISTS messages (
    id INTEGER PRIMARY KEY, timestamp INTEGER NOT NULL, key, headers TEXT, payload
  );
  CREATE TABLE IF NOT EXISTS letters (
    id INTEGER PRIMARY KEY, message_id TEXT NOT NULL, subscription NOT NULL, topic NOT NULL,
    number INTEGER NOT NULL, offset INTEGER NOT NULL, timestamp INTEGER NOT NULL,
    attempts INTEGER NOT NULL, failed_at INTEGER NOT NULL, error TEXT NOT NULL,
    key, headers TEXT, payload,
    UNIQUE (message_id, subscription)
  );
  CREATE TABLE groups (
    id INTEGER PRIMARY KEY, name NOT NULL UNIQUE, topics TEXT NOT NULL, ordering TEXT NOT NULL,
    paused INTEGER NOT NULL DEFAULT 0, generation INTEGER NOT NULL DEFAULT 0
  );
  CREATE TABLE positions (
    partition INTEGER, consumer INTEGER, frontier INTEGER NOT NULL, reach INTEGER NOT NULL,
    gaps INTEGER NOT NULL DEFAULT 0, owner INTEGER, assignee INTEGER,
    PRIMARY KEY (partition, consumer)
  ) WITHOUT ROWID;
  CREATE TABLE unsettled (
    message INTEGER, consumer INTEGER, PRIMARY KEY (message, consumer)
  ) WITHOUT ROWID;
  CREATE TABLE attempts (
    message INTEGER NOT NULL, consumer INTEGER NOT NULL, spent INTEGER NOT NULL,
    crashes INTEGER NOT NULL DEFAULT 0, solo INTEGER NOT NULL DEFAULT 0,
    failed_at INTEGER, retry_at REAL, error TEXT,
    UNIQUE (message, consumer)
  );
  ${IN_HAND}
  CREATE TRIGGER settled AFTER DELETE ON unsettled BEGIN
    DELETE FROM messages WHERE id = old.message
      AND id & ${MAX_OFFSET} < (
        SELECT start FROM partitions WHERE id = old.message >> ${OFFSET_BITS})
      AND NOT EXISTS (SELECT 1 FROM unsettled WHERE message = old.message);
  END;

  CREATE TABLE scheduled (
    sequence INTEGER PRIMARY KEY, topic NOT NULL, id NOT NULL, at INTEGER NOT NULL,
    idempotency_key, key, headers TEXT, payload
  );
  CREATE INDEX scheduled_by_time ON scheduled (topic, at);
  CREATE INDEX scheduled_by_id ON scheduled (topic, id);
  CREATE TABLE idempotency_keys (
    topic, sequence INTEGER, key NOT NULL,
    number INTEGER NOT NULL, offset INTEGER NOT NULL, timestamp INTEGER NOT NULL,
    PRIMARY KEY (topic, sequence), UNIQUE (topic, key)
  ) WITHOUT ROWID;

  CREATE TABLE brokers (id INTEGER PRIMARY KEY, token TEXT NOT NULL);
  CREATE TABLE members (
    broker INTEGER NOT NULL, subscription INTEGER NOT NULL, consumer INTEGER NOT NULL,
    name NOT NULL, topic, pattern, skips INTEGER NOT NULL, generation INTEGER NOT NULL
  );
  CREATE INDEX members_by_broker ON members (broker, subscription);
  CREATE INDEX members_by_topic ON members (consumer, topic);
  CREATE TABLE holds (
    partition INTEGER, broker INTEGER, skips INTEGER, frontier INTEGER NOT NULL,
    progress INTEGER NOT NULL, name NOT NULL, PRIMARY KEY (partition, broker, skips)
  ) WITHOUT ROWID;
  CREATE TABLE redrives (
    message_id TEXT, subscription, broker INTEGER NOT NULL, PRIMARY KEY (message_id, subscription)
  ) WITHOUT ROWID;
  CREATE TABLE changes (
    version INTEGER PRIMARY KEY, items TEXT NOT NULL, scheduled INTEGER NOT NULL
  );
  CREATE TABLE counters (partition INTEGER, consumer INTEGER, sequence INTEGER);
  INSERT INTO counters VALUES (0, 0, 0);

  PRAGMA application_id = ${APPLICATION_ID};
  PRAGMA user_version = ${VERSION};
`;

/** The tables that have rows about a consumer's place. */
const PLACES = ["unsettled", "attempts", "in_hand"];

/** Statements that each take a consumer, and together forget it. */
export const FORGET_CONSUMER: string[] = [...PLACES, "positions"]
  .map((table) => `DELETE FROM ${table} WHERE consumer = ?`);

/** Statements that each take a partition and a consumer, and together forget its place there. */
export const FORGET_PLACE: string[] = [
  ...PLACES.map((table) =>
    `DELETE FROM ${table} WHERE ${inPartition("message")} AND consumer = ?2`
  ),
  "DELETE FROM positions WHERE partition = ?1 AND consumer = ?2",
];

/** Statements that each take a partition, and together forget it. */
export const FORGET_PARTITION: string[] = [
  `DELETE FROM messages WHERE ${inPartition("id")}`,
  ...PLACES.map((table) => `DELETE FROM ${table} WHERE ${inPartition("message")}`),
  "DELETE FROM positions WHERE partition = ?1",
  "DELETE FROM holds WHERE partition = ?1",
  "DELETE FROM partitions WHERE id = ?1",
];

/** SQL for whether a rowid in `column` is of the partition that is the first parameter. */
export function inPartition(column: string): string {
  return `${column} BETWEEN ?1 << ${OFFSET_BITS} AND ?1 << ${OFFSET_BITS} | ${MAX_OFFSET}`;
}

/** A user's string in a column: text, or UTF-16LE bytes where SQLite's text would change it. */
export type Exact = string | Uint8Array;

export function toExact(text: string): Exact {
  return text.isWellFormed() && !text.includes("\0") ? text : Buffer.from(text, "utf16le");
}

export function fromExact(exact: Exact): string {
  return typeof exact === "string" ? exact : Buffer.from(exact).toString("utf16le");
}

export function toNullable(text: string | undefined): Exact | null {
  return text === undefined ? null : toExact(text);
}

export function fromNullable(exact: Exact | null): string | undefined {
  return exact === null ? undefined : fromExact(exact);
}

/** The columns that a message and its dead letter have in common. */
export type ContentRow = [
  offset: number,
  timestamp: number,
  key: Exact | null,
  headers: string | null,
  /** Some runtimes store empty bytes as `NULL`. */
  payload: Encoded | null,
];

export function contentOf(row: ContentRow, id: string, topic: string, partition: number): Stored {
  const key = fromNullable(row[2]);
  const headers = decodeHeaders(row[3]);
  const encoded = row[4] ?? new Uint8Array();
  return { id, topic, partition, offset: row[0], timestamp: row[1], key, headers, encoded };
}
