// Writes that are made in one turn of the event loop share a commit.
//
// Invariants:
// - Every commit includes all the changes, so messages are never on disk without the topic and
//   the positions that they need, and none is deleted before the positions have passed it.
// - A change that fails stays, for the next commit. A publish that fails is rejected, and so is a
//   write to the schedule.

import type { Host } from "../../storage/engine.ts";
import type { Database } from "./database.ts";
import type { SqlitePartition } from "./partition.ts";
import { ScheduledTable } from "./scheduled.ts";

/** Something in memory that the file has to catch up with. */
export interface Change {
  /** Whether it matters only while brokers run, and so need not survive a crash of the machine. */
  readonly unsynced?: boolean;
  save(): void;
  /** Deletes messages. It runs after every `save`, since those say which are still needed. */
  trim?(): void;
  /** The commit went through. Must not call into the broker. */
  saved(): void;
}

export class Writer {
  readonly scheduled: ScheduledTable;
  protected readonly db: Database;
  protected readonly host: Host;
  protected readonly changes: Set<Change> = new Set();
  protected readonly appending: Set<SqlitePartition> = new Set();
  #planned: Promise<void> | undefined;
  #behind = false;
  #failing = false;
  #closed = false;

  constructor(db: Database, host: Host) {
    this.db = db;
    this.host = host;
    this.scheduled = new ScheduledTable(db, this);
  }

  /** Resolves after the next commit, if one is planned. */
  get planned(): Promise<void> | undefined {
    return this.#planned;
  }

  /** Whether publishes or writes to the schedule wait for a commit. */
  get staging(): boolean {
    return this.appending.size > 0 || this.scheduled.staging;
  }

  /** Where `note` writes. */
  get notes(): Database {
    return this.db;
  }

  /** Whether changes have failed to be committed. */
  get behind(): boolean {
    return this.#behind;
  }

  /** Has the next commit save `change`. */
  add(change: Change): void {
    this.changes.add(change);
    this.plan();
  }

  /** The same for a change that matters only if there is a commit anyway. */
  addLazily(change: Change): void {
    this.changes.add(change);
  }

  /** Has the next commit insert what `partition` has staged. */
  append(partition: SqlitePartition): void {
    this.appending.add(partition);
    this.plan();
  }

  /** Commits the changes and `work` at once, or throws. */
  commit(work?: () => void): void {
    const changes = [...this.changes];
    this.#behind = changes.length > 0;
    try {
      this.write(() => {
        for (const change of changes) change.save();
        for (const change of changes) change.trim?.();
        work?.();
      });
    } catch (error) {
      this.scheduled.rolledBack();
      throw error;
    }
    this.#failing = false;
    this.#behind = false;
    for (const change of changes) this.changes.delete(change);
    for (const change of changes) change.saved();
  }

  protected write(work: () => void, single = false): void {
    this.db.write(work, { single });
  }

  /** Commits the changes at once. A failure is reported, once until a commit succeeds. */
  flush(): void {
    if (this.changes.size > 0) this.#try(() => this.commit());
  }

  /** Stores `work` alone, at once, and without waiting for the disk. A failure is reported. */
  note(work: () => void, single = false): boolean {
    return this.#try(() => this.notes.write(work, { single, unsynced: true }));
  }

  /** Returns whether it went through. */
  #try(write: () => void): boolean {
    try {
      if (!this.#closed) write();
      return true;
    } catch (error) {
      if (!this.#failing) this.host.report(error);
      this.#failing = true;
      return false;
    }
  }

  close(): void {
    this.scheduled.flush();
    this.flush();
    this.#closed = true;
  }

  /** Has a commit follow in the event loop's next turn. */
  plan(): void {
    this.#planned ??= this.nextChance().then(() => {
      this.#planned = undefined;
      if (!this.#closed) this.commitPlanned();
    });
  }

  protected nextChance(): Promise<unknown> {
    return this.host.nextTurn();
  }

  protected commitPlanned(): void {
    if (this.staging) this.commitPublishes();
    else this.flush();
  }

  /** Commits the changes and the staged publishes and writes to the schedule, at once. */
  commitPublishes(): void {
    const partitions = [...this.appending];
    this.appending.clear();
    let failure: Error | undefined;
    try {
      const now = Date.now();
      for (const { timeline } of partitions) timeline.notice(now);
      const insert = () => {
        for (const partition of partitions) partition.insert(now);
        this.scheduled.runWrites();
      };
      const single = this.changes.size === 0 && !this.scheduled.staging &&
        partitions.length === 1 && partitions[0]!.takesOneStatement;
      if (single) this.write(insert, single);
      else this.commit(insert);
    } catch (error) {
      failure = error as Error;
      this.flush(); // The changes alone may fit, and they are what frees space.
    }
    if (this.scheduled.staging) this.scheduled.conclude(failure);
    for (const partition of partitions) partition.conclude(failure);
    this.host.expire();
  }
}
