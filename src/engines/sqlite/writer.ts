// Writes that are made in one turn of the event loop share a commit.
//
// Invariants:
// - Every commit includes all the changes, so messages are never on disk without the topic and
//   the positions that they need, and none is deleted before the positions have passed it.
// - A change that fails stays, for the next commit. A publish that fails is rejected.

import type { Host } from "../../storage/engine.ts";
import type { Database } from "./database.ts";
import type { SqlitePartition } from "./partition.ts";

/** Something in memory that the file has to catch up with. */
export interface Change {
  save(): void;
  /** The commit went through. Must not call into the broker. */
  saved(): void;
}

export class Writer {
  readonly #db: Database;
  readonly #host: Host;
  readonly #changes = new Set<Change>();
  readonly #appending = new Set<SqlitePartition>();
  #planned: Promise<void> | undefined;
  #behind = false;
  #failing = false;
  #closed = false;

  constructor(db: Database, host: Host) {
    this.#db = db;
    this.#host = host;
  }

  /** Resolves after the next commit, if one is planned. */
  get planned(): Promise<void> | undefined {
    return this.#planned;
  }

  /** Whether changes have failed to be committed. */
  get behind(): boolean {
    return this.#behind;
  }

  /** Has the next commit save `change`. */
  add(change: Change): void {
    this.#changes.add(change);
    this.#plan();
  }

  /** Has the next commit insert what `partition` has staged. */
  append(partition: SqlitePartition): void {
    this.#appending.add(partition);
    this.#plan();
  }

  /** Commits the changes and `work` at once, or throws. */
  commit(work?: () => void): void {
    const changes = [...this.#changes];
    this.#behind = changes.length > 0;
    this.#db.write(() => {
      for (const change of changes) change.save();
      work?.();
    });
    this.#failing = false;
    this.#behind = false;
    this.#changes.clear();
    for (const change of changes) change.saved();
  }

  /** Commits the changes at once. A failure is reported, once until a commit succeeds. */
  flush(): void {
    try {
      if (this.#changes.size > 0 && !this.#closed) this.commit();
    } catch (error) {
      if (!this.#failing) this.#host.report(error);
      this.#failing = true;
    }
  }

  close(): void {
    this.flush();
    this.#closed = true;
  }

  #plan(): void {
    this.#planned ??= this.#host.nextTurn().then(() => {
      this.#planned = undefined;
      if (this.#appending.size > 0 && !this.#closed) this.commitPublishes();
      else this.flush();
    });
  }

  /** Commits the changes and the staged publishes at once. */
  commitPublishes(): void {
    const partitions = [...this.#appending];
    this.#appending.clear();
    let failure: Error | undefined;
    try {
      const now = Date.now();
      const insert = () => partitions.forEach((partition) => partition.insert(now));
      const single = this.#changes.size === 0 && partitions.length === 1 &&
        partitions[0]!.staged === 1;
      if (single) this.#db.write(insert, true);
      else this.commit(insert);
    } catch (error) {
      failure = error as Error;
      this.flush(); // The changes alone may fit, and they are what frees space.
    }
    for (const partition of partitions) partition.conclude(failure);
  }
}
