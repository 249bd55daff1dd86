// Format 1 of the file. docs/sqlite.md describes it, and any change needs a new version.

import { Buffer } from "node:buffer";
import { decodeHeaders, type Encoded, type Stored } from "../codec/codec.ts";

/** "Slce". */
export const APPLICATION_ID = 0x536c6365;
export const VERSION = 1;

/**
 * A message's rowid is its partition's id above its offset. That keeps a partition's rows
 * together and in order, without the cost of a composite key.
 */
const OFFSET_BITS = 43;
export const MAX_PARTITIONS = 2 ** (63 - OFFSET_BITS);
/** SQL for a rowid. Takes the partition's id and the offset. */
export const ROWID = `(? << ${OFFSET_BITS} | ?)`;
/** SQL for the messages from one rowid to another. */
export const RANGE = `FROM messages WHERE id BETWEEN ${ROWID} AND ${ROWID}`;
export const MAX_OFFSET = 2 ** OFFSET_BITS - 1;

export const SCHEMA = `
  CREATE TABLE topics (
    name PRIMARY KEY, epoch TEXT NOT NULL, created INTEGER NOT NULL, partitions INTEGER NOT NULL,
    capacity INTEGER, retain_messages INTEGER, retain_age REAL, max_waiting INTEGER
  ) WITHOUT ROWID;
  CREATE TABLE partitions (
    id INTEGER PRIMARY KEY, topic NOT NULL, number INTEGER NOT NULL, start INTEGER NOT NULL,
    UNIQUE (topic, number)
  );
  CREATE TABLE messages (
    id INTEGER PRIMARY KEY, timestamp INTEGER NOT NULL, key, headers TEXT, payload
  );
  CREATE TABLE groups (name PRIMARY KEY, topics TEXT NOT NULL, ordering TEXT NOT NULL) WITHOUT ROWID;
  CREATE TABLE positions (
    topic, number INTEGER, group_name, settled INTEGER NOT NULL, reach INTEGER NOT NULL,
    PRIMARY KEY (topic, number, group_name)
  ) WITHOUT ROWID;
  CREATE TABLE attempts (
    topic, number INTEGER, group_name, offset INTEGER, spent INTEGER NOT NULL, error TEXT NOT NULL,
    PRIMARY KEY (topic, number, group_name, offset)
  ) WITHOUT ROWID;
  CREATE TABLE letters (
    id INTEGER PRIMARY KEY, message_id TEXT NOT NULL, subscription NOT NULL, topic NOT NULL,
    number INTEGER NOT NULL, offset INTEGER NOT NULL, timestamp INTEGER NOT NULL,
    attempts INTEGER NOT NULL, failed_at INTEGER NOT NULL, error TEXT NOT NULL,
    key, headers TEXT, payload,
    UNIQUE (message_id, subscription)
  );
  PRAGMA application_id = ${APPLICATION_ID};
  PRAGMA user_version = ${VERSION};
`;

/** A user's string in a column: text, or UTF-16LE bytes where SQLite's text would change it. */
export type Exact = string | Uint8Array;

export function toExact(text: string): Exact {
  return text.isWellFormed() && !text.includes("\0") ? text : Buffer.from(text, "utf16le");
}

export function fromExact(exact: Exact): string {
  return typeof exact === "string" ? exact : Buffer.from(exact).toString("utf16le");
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
  const key = row[2] === null ? undefined : fromExact(row[2]);
  const headers = decodeHeaders(row[3]);
  const encoded = row[4] ?? new Uint8Array();
  return { id, topic, partition, offset: row[0], timestamp: row[1], key, headers, encoded };
}
