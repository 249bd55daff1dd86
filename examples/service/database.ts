// The service's own data, in a file apart from the broker's.

import { DatabaseSync } from "node:sqlite";

export type User = { id: string; email: string; code: string; confirmed: 0 | 1 };

export function openDatabase(folder: string): DatabaseSync {
  Deno.mkdirSync(folder, { recursive: true });
  const db = new DatabaseSync(`${folder}/app.db`);
  db.exec(`
    PRAGMA busy_timeout = 5000; -- The other process may be writing.
    CREATE TABLE IF NOT EXISTS users
      (id TEXT PRIMARY KEY, email TEXT UNIQUE COLLATE NOCASE, code TEXT UNIQUE, confirmed INTEGER);
    CREATE TABLE IF NOT EXISTS payments (webhook_id TEXT PRIMARY KEY, email TEXT, cents INTEGER);
    CREATE TABLE IF NOT EXISTS outbox (position INTEGER PRIMARY KEY, id TEXT UNIQUE, json TEXT);
  `);
  return db;
}

/** `work` must not await, or the relay and other requests would run inside the transaction. */
export function transaction<Result>(db: DatabaseSync, work: () => Result): Result {
  db.exec("BEGIN IMMEDIATE");
  try {
    const result = work();
    db.exec("COMMIT");
    return result;
  } finally {
    if (db.isTransaction) db.exec("ROLLBACK");
  }
}
