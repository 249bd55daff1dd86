// Opens a store's file in either mode, and makes or upgrades it. It writes nothing unless the file is
// ours, or new.

import { statSync } from "node:fs";
import { Database, failure, isLocked, patiently, type Sync } from "./database.ts";
import { APPLICATION_ID, SCHEMA, VERSION } from "./schema.ts";
import { UPGRADE } from "./upgrade.ts";

/** The WAL is cut back to this after a large commit. */
const WAL_BYTES = 16 * 2 ** 20;

/**
 * Syncing a write that makes a file longer takes twice as long as one that does not. A WAL is
 * overwritten from its start after each checkpoint, so an early first one ends that sooner.
 */
const SYNCED_WAL_PAGES = 200;

/** Brokers that share a file keep readers out only for moments, so what takes longer is an owner. */
const READ_PATIENCE_MS = 2000;
/** How long another broker may take to make or upgrade the file. */
const SET_UP_PATIENCE_MS = 60_000;

export function openOwned(path: string, sync: Sync): Database {
  return open(path, { sync }, (db) => {
    db.exec("PRAGMA locking_mode = EXCLUSIVE");
    const version = identify(db);
    configure(db, sync);
    db.exec(`PRAGMA journal_size_limit = ${WAL_BYTES}`);
    if (sync === "full") db.exec(`PRAGMA wal_autocheckpoint = ${SYNCED_WAL_PAGES}`);
    // A write takes the lock for good, and shows now if the file cannot be written.
    db.exec(`BEGIN EXCLUSIVE; ${setUpFrom(version)} COMMIT`);
  });
}

export function openShared(path: string, sync: Sync): Database {
  return open(path, { sync, patience: READ_PATIENCE_MS }, (db) => {
    identify(db);
    configure(db, sync);
    patiently(SET_UP_PATIENCE_MS, () => {
      if (identify(db) === VERSION) return;
      db.run("BEGIN IMMEDIATE");
      db.exec(`${setUpFrom(identify(db))} COMMIT`);
    });
  });
}

/**
 * Neither makes nor upgrades a store, and returns its format. It opens the file for writing, because a
 * read-only connection would leave a `-wal` and a `-shm` behind.
 */
export function openExisting(path: string): [db: Database, format: number] {
  const found = statSync(path, { throwIfNoEntry: false });
  if (!found?.isFile()) {
    throw openFailure(path, new Error(found ? "it is not a file" : "there is no such file"));
  }
  let format = 0;
  const db = open(path, { sync: "full", patience: READ_PATIENCE_MS }, (db) => {
    format = identify(db);
    if (format === 0) throw new Error("it is empty");
  });
  return [db, format];
}

function open(
  path: string,
  options: { sync: Sync; patience?: number },
  prepare: (db: Database) => void,
): Database {
  let db: Database | undefined;
  try {
    db = new Database(path, options);
    prepare(db);
    return db;
  } catch (cause) {
    db?.close();
    throw openFailure(path, cause);
  }
}

/** Throws unless the file is ours. Returns its format, or 0 if it is still empty. */
function identify(db: Database): number {
  const { id, version, objects } = db.get<Record<string, number>>(
    `SELECT application_id AS id, user_version AS version,
      (SELECT count(*) FROM sqlite_schema) AS objects
    FROM pragma_application_id, pragma_user_version`,
  )!;
  if (id === APPLICATION_ID && version! >= 1 && version! <= VERSION) return version!;
  if (id === APPLICATION_ID) {
    throw new Error(
      `it has format ${version}, and this release reads format ${VERSION}: upgrade Sluice`,
    );
  }
  // SQLite takes a file of one byte for an empty one.
  if (id || version || objects || statSync(db.path, { throwIfNoEntry: false })?.size === 1) {
    throw new Error("it is not a Sluice store");
  }
  return 0;
}

function configure(db: Database, sync: Sync): void {
  // On macOS only `fullfsync` reaches the disk. A temporary file would be made in another folder,
  // which may not be writable.
  db.exec(`PRAGMA fullfsync = ON; PRAGMA temp_store = MEMORY; PRAGMA journal_mode = WAL;
    PRAGMA synchronous = ${sync}`);
}

function setUpFrom(version: number): string {
  return [SCHEMA, UPGRADE, `PRAGMA user_version = ${VERSION};`][version]!;
}

export function openFailure(path: string, cause: unknown): Error {
  return failure("open", path, cause, hintFor(cause));
}

function hintFor(cause: unknown): string {
  const text = String(cause);
  if (isLocked(cause)) {
    return " (another broker or program has it open: stop that, or give every broker on the file " +
      "{ shared: true }, since an owner and brokers that share cannot mix)";
  }
  if (text.includes("malformed")) return " (it is truncated or damaged: restore it from a copy)";
  if (!/unable to open|readonly|disk I\/O/.test(text)) return "";
  return " (the file and its folder must be writable, and the folder must exist)";
}
