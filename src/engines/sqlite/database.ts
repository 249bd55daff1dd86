import { statSync } from "node:fs";
import { DatabaseSync, type SQLInputValue, type StatementSync } from "node:sqlite";
import { show } from "../../base/show.ts";
import { APPLICATION_ID, SCHEMA, VERSION } from "./schema.ts";
import { UPGRADE } from "./upgrade.ts";

/** The WAL is cut back to this after a large commit. */
const WAL_BYTES = 16 * 2 ** 20;

/**
 * Syncing a write that makes a file longer takes twice as long as one that does not. A WAL is
 * overwritten from its start after each checkpoint, so an early first one ends that sooner.
 */
const SYNCED_WAL_PAGES = 200;

const NUMBERED = /\?(\d+)/g;

type Sync = "full" | "normal";

/** The open file: its lock, its statements, and errors that name it. */
export class Database {
  readonly #path: string;
  readonly #db: DatabaseSync;
  readonly #sync: Sync;
  /** How commits are synced now. */
  #syncing: Sync;
  readonly #statements = new Map<string, { statement: StatementSync; numbers: number[] }>();

  /** Writes nothing unless the file is ours, or new. */
  constructor(path: string, sync: Sync) {
    this.#path = path;
    this.#sync = this.#syncing = sync;
    let db: DatabaseSync | undefined;
    try {
      db = new DatabaseSync(path);
      this.#db = db;
      db.exec("PRAGMA locking_mode = EXCLUSIVE");
      const setUp = [SCHEMA, UPGRADE, `PRAGMA user_version = ${VERSION};`][this.#identify()];
      // On macOS only `fullfsync` reaches the disk. A temporary file would be made in another
      // folder, which may not be writable.
      db.exec(`PRAGMA fullfsync = ON; PRAGMA temp_store = MEMORY; PRAGMA journal_mode = WAL;
        PRAGMA synchronous = ${sync}; PRAGMA journal_size_limit = ${WAL_BYTES}`);
      if (sync === "full") db.exec(`PRAGMA wal_autocheckpoint = ${SYNCED_WAL_PAGES}`);
      // A write takes the lock for good, and shows now if the file cannot be written.
      db.exec(`BEGIN EXCLUSIVE; ${setUp} COMMIT`);
    } catch (cause) {
      db?.close();
      throw this.failure("open", cause, hintFor(cause));
    }
  }

  /** Throws unless the file is ours. Returns its format, or 0 if it is still empty. */
  #identify(): number {
    const { id, version, objects, pages } = this.get<Record<string, number>>(
      `SELECT application_id AS id, user_version AS version, page_count AS pages,
        (SELECT count(*) FROM sqlite_schema) AS objects
      FROM pragma_application_id, pragma_user_version, pragma_page_count`,
    )!;
    if (id === APPLICATION_ID && version! >= 1 && version! <= VERSION) return version!;
    if (id === APPLICATION_ID) {
      throw new Error(
        `it has format ${version}, and this release reads format ${VERSION}: upgrade Sluice`,
      );
    }
    // SQLite takes a file of one byte for an empty one.
    const hasStrayByte = pages === 0 && statSync(this.#path, { throwIfNoEntry: false })?.size;
    if (id || version || objects || hasStrayByte) throw new Error("it is not a Sluice store");
    return 0;
  }

  failure(action: string, cause: unknown, hint = ""): Error {
    const reason = cause instanceof Error ? cause.message : show(cause);
    return new Error(`Cannot ${action} ${show(this.#path)}: ${reason}${hint}`, { cause });
  }

  /**
   * Returns the statement, and its arguments in order. Node 22.13 cannot bind a numbered parameter
   * such as `?2`, so each use of one becomes a plain `?`.
   */
  #prepare(sql: string, values: SQLInputValue[]): [StatementSync, SQLInputValue[]] {
    let prepared = this.#statements.get(sql);
    if (prepared === undefined) {
      const numbers = Array.from(sql.matchAll(NUMBERED), ([, number]) => Number(number));
      prepared = { statement: this.#db.prepare(sql.replace(NUMBERED, "?")), numbers };
      this.#statements.set(sql, prepared);
    }
    const { statement, numbers } = prepared;
    return [statement, numbers.length === 0 ? values : numbers.map((n) => values[n - 1]!)];
  }

  /** Returns the number of rows that changed. */
  run(sql: string, ...values: SQLInputValue[]): number {
    const [statement, args] = this.#prepare(sql, values);
    return Number(statement.run(...args).changes);
  }

  get<Row>(sql: string, ...values: SQLInputValue[]): Row | undefined {
    const [statement, args] = this.#prepare(sql, values);
    return statement.get(...args) as Row | undefined;
  }

  all<Row>(sql: string, ...values: SQLInputValue[]): Row[] {
    const [statement, args] = this.#prepare(sql, values);
    return statement.all(...args) as Row[];
  }

  /** Like `all`, with each row as an array, which is much cheaper to make and to read. */
  tuples<Row>(sql: string, ...values: SQLInputValue[]): Row[] {
    const [prepared, args] = this.#prepare(sql, values);
    const statement: StatementSync & { setReturnArrays?(on: boolean): void } = prepared;
    if (!statement.setReturnArrays) return statement.all(...args).map(Object.values) as Row[];
    statement.setReturnArrays(true);
    return statement.all(...args) as Row[];
  }

  read<T>(work: () => T): T {
    try {
      return work();
    } catch (cause) {
      throw this.failure("read", cause);
    }
  }

  /**
   * All of `work` is stored, or none. A `single` statement is a transaction by itself. What is
   * `unsynced` only has to survive a crash of the process.
   */
  write(work: () => void, { single = false, unsynced = false } = {}): void {
    try {
      const sync = unsynced ? "normal" : this.#sync;
      if (sync !== this.#syncing) this.#db.exec(`PRAGMA synchronous = ${sync}`);
      this.#syncing = sync;
      if (single) return work();
      this.run("BEGIN");
      work();
      this.run("COMMIT");
    } catch (cause) {
      try {
        this.#db.exec("ROLLBACK");
      } catch {
        // After some failures, such as a full disk, SQLite has rolled back already.
      }
      throw this.failure("write to", cause);
    }
  }

  close(): void {
    this.#db.close();
  }
}

/** Not every runtime exposes SQLite's error code, so this goes by the wording of the message. */
function hintFor(cause: unknown): string {
  const text = String(cause);
  if (text.includes("is locked")) return " (another broker or program has it open)";
  if (text.includes("malformed")) return " (it is truncated or damaged: restore it from a copy)";
  if (!/unable to open|readonly|disk I\/O/.test(text)) return "";
  return " (the file and its folder must be writable, and the folder must exist)";
}
