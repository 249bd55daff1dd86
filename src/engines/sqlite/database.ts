import { DatabaseSync, type SQLInputValue, type StatementSync } from "node:sqlite";
import * as sqlite from "node:sqlite"; // Before Node 22.16, importing `backup` by name would fail.
import { show } from "../../base/show.ts";

const NUMBERED = /\?(\d+)/g;

export type Sync = "full" | "normal" | "off";

interface Options {
  /** The caller sets the pragma to this. */
  readonly sync?: Sync;
  readonly readOnly?: boolean;
  /** For how many milliseconds a read, or `exec`, blocks while the file is locked. */
  readonly patience?: number;
}

/** Not every runtime exposes SQLite's error code, so this goes by the wording of the message. */
export function isLocked(error: unknown): boolean {
  return /is locked|locking protocol/.test(String(error));
}

/** Tries `work` again while the file is locked, and blocks for about `ms` at most. */
export function patiently<T>(ms: number, work: () => T): T {
  for (let waited = 0;;) {
    try {
      return work();
    } catch (error) {
      if (waited >= ms || !isLocked(error)) throw error;
    }
    // At random, or two that each keep the other out would do so again.
    const pause = 1 + Math.random() * Math.min(waited, 20);
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, pause);
    waited += pause;
  }
}

/** A connection to a file: its statements, its transactions, and errors that name the file. */
export class Database {
  readonly path: string;
  readonly #db: DatabaseSync;
  readonly #sync: Sync;
  readonly #patience: number;
  /** How commits are synced now. */
  #syncing: Sync;
  #inTransaction = false;
  readonly #statements = new Map<string, { statement: StatementSync; numbers: number[] }>();

  constructor(path: string, { sync = "full", readOnly = false, patience = 0 }: Options = {}) {
    this.path = path;
    this.#sync = this.#syncing = sync;
    this.#patience = patience;
    this.#db = new DatabaseSync(path, { readOnly });
    this.#db.exec("PRAGMA busy_timeout = 0"); // Deno gives a read-only connection 5 s.
  }

  failure(action: string, cause: unknown): Error {
    return failure(action, this.path, cause);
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

  exec(sql: string): void {
    patiently(this.#patience, () => this.#db.exec(sql));
  }

  /** Returns the number of rows that changed. */
  run(sql: string, ...values: SQLInputValue[]): number {
    const [statement, args] = this.#prepare(sql, values);
    return Number(statement.run(...args).changes);
  }

  /** Returns the rowid of the new row. */
  insert(sql: string, ...values: SQLInputValue[]): number {
    const [statement, args] = this.#prepare(sql, values);
    return Number(statement.run(...args).lastInsertRowid);
  }

  get<Row>(sql: string, ...values: SQLInputValue[]): Row | undefined {
    return this.#query(sql, values, (statement, args) => statement.get(...args)) as Row | undefined;
  }

  all<Row>(sql: string, ...values: SQLInputValue[]): Row[] {
    return this.#query(sql, values, (statement, args) => statement.all(...args)) as Row[];
  }

  /** Like `all`, with each row as an array, which is much cheaper to make and to read. */
  tuples<Row>(sql: string, ...values: SQLInputValue[]): Row[] {
    return this.#query(sql, values, allAsArrays) as Row[];
  }

  /** A writer does not keep readers out, but the recovery after its crash does, for a moment. */
  #query(sql: string, values: SQLInputValue[], run: typeof allAsArrays): unknown {
    return patiently(this.#patience, () => run(...this.#prepare(sql, values)));
  }

  read<T>(work: () => T): T {
    try {
      return work();
    } catch (cause) {
      throw this.failure("read", cause);
    }
  }

  /** All that `work` reads is of one moment, whatever others commit. */
  snapshot<T>(work: () => T): T {
    if (this.#inTransaction) return work();
    this.#begin("BEGIN");
    try {
      return work();
    } finally {
      this.rollback();
    }
  }

  /** Begins the transaction that the next `write` commits, unless another connection is writing. */
  tryLock(unsynced: boolean): boolean {
    try {
      this.#setSync(unsynced);
      this.#begin("BEGIN IMMEDIATE");
      return true;
    } catch (cause) {
      if (isLocked(cause)) return false;
      throw this.failure("write to", cause);
    }
  }

  get inTransaction(): boolean {
    return this.#inTransaction;
  }

  /**
   * All of `work` is stored, or none. A `single` statement is a transaction by itself. What is
   * `unsynced` only has to survive a crash of the process.
   */
  write(work: () => void, { single = false, unsynced = false } = {}): void {
    try {
      if (!this.#inTransaction) {
        this.#setSync(unsynced);
        if (single) return work();
        this.#begin("BEGIN");
      }
      work();
      this.run("COMMIT");
      this.#inTransaction = false;
    } catch (cause) {
      this.rollback();
      throw this.failure("write to", cause);
    }
  }

  #setSync(unsynced: boolean): void {
    const sync = unsynced && this.#sync === "full" ? "normal" : this.#sync;
    if (sync !== this.#syncing) this.#db.exec(`PRAGMA synchronous = ${sync}`);
    this.#syncing = sync;
  }

  #begin(sql: string): void {
    this.run(sql);
    this.#inTransaction = true;
  }

  /** Ends the transaction, if there is one. */
  rollback(): void {
    try {
      if (this.#inTransaction) this.run("ROLLBACK");
    } catch {
      // After some failures, such as a full disk, SQLite has rolled back already.
    }
    this.#inTransaction = false;
  }

  /** It takes one step, since another connection's commit between two would make it start over. */
  async copyTo(target: string): Promise<void> {
    await sqlite.backup(this.#db, target, { rate: 2 ** 31 - 1 });
    const copy = new Database(target);
    try {
      const [verdict] = copy.tuples<[string]>("PRAGMA quick_check(1)")[0]!;
      if (verdict !== "ok") throw new Error(verdict.replaceAll("\n", " "));
    } catch (cause) {
      throw this.failure("copy", cause);
    } finally {
      copy.close();
    }
  }

  close(): void {
    this.#db.close();
  }
}

export function failure(action: string, path: string, cause: unknown, hint = ""): Error {
  const reason = cause instanceof Error ? cause.message : show(cause);
  return new Error(`Cannot ${action} ${show(path)}: ${reason}${hint}`, { cause });
}

function allAsArrays(
  statement: StatementSync & { setReturnArrays?(on: boolean): void },
  args: SQLInputValue[],
): unknown {
  if (!statement.setReturnArrays) return statement.all(...args).map(Object.values);
  statement.setReturnArrays(true);
  return statement.all(...args);
}
