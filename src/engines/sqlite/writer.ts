// Writes that are made in one turn of the event loop share a commit.
//
// Invariants:
// - Every commit includes all the notes, so messages are never on disk without the topic and
//   the positions that they need, and none is deleted before the positions have passed it.
// - A note that fails stays, for the next commit. A publish that fails is rejected.

import { nextTurn } from "../../base/pace.ts";
import type { Host } from "../../storage/host.ts";
import type { Database } from "./database.ts";

/** Something in memory that the file has to catch up with. */
export interface Note {
  save(): void;
  /** The commit went through. Must not call into the broker. */
  saved(): void;
}

/** A partition that has publishes staged. */
export interface Appender {
  readonly staged: number;
  insert(now: number): void;
  /** The commit is over, and has failed if there is an `error`. */
  conclude(error: Error | undefined): void;
}

export class Writer {
  /** Resolves after the next commit, if one is planned. */
  planned: Promise<void> | undefined;
  /** Whether notes have failed to be committed. */
  behind = false;
  readonly #db: Database;
  readonly #host: Host;
  readonly #notes = new Set<Note>();
  readonly #appenders = new Set<Appender>();
  #failing = false;
  #closed = false;

  constructor(db: Database, host: Host) {
    this.#db = db;
    this.#host = host;
  }

  note(note: Note): void {
    this.#notes.add(note);
    this.#plan();
  }

  append(appender: Appender): void {
    this.#appenders.add(appender);
    this.#plan();
  }

  /** Commits the notes and `work` at once, or throws. */
  commit(work?: () => void): void {
    const notes = [...this.#notes];
    this.behind = notes.length > 0;
    this.#db.write(() => {
      for (const note of notes) note.save();
      work?.();
    });
    this.#failing = this.behind = false;
    this.#notes.clear();
    for (const note of notes) note.saved();
  }

  /** Commits the notes at once. A failure is reported, once until a commit succeeds. */
  flush(): void {
    try {
      if (this.#notes.size > 0 && !this.#closed) this.commit();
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
    this.planned ??= nextTurn().then(() => {
      this.planned = undefined;
      if (this.#appenders.size > 0 && !this.#closed) this.commitPublishes();
      else this.flush();
    });
  }

  commitPublishes(): void {
    const appenders = [...this.#appenders];
    this.#appenders.clear();
    let failure: Error | undefined;
    try {
      const now = Date.now();
      const insert = () => appenders.forEach((appender) => appender.insert(now));
      const single = this.#notes.size === 0 && appenders.length === 1 && appenders[0]!.staged === 1;
      if (single) this.#db.write(insert, true);
      else this.commit(insert);
    } catch (error) {
      failure = error as Error;
      this.flush(); // The notes alone may fit, and they are what frees space.
    }
    for (const appender of appenders) appender.conclude(failure);
  }
}
