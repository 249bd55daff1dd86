// Each broker has a small database beside the store, which it keeps locked. The system frees that
// lock the moment its process or thread ends, and not while it is only frozen. So the lock tells
// exactly whether a broker is alive, with no lease and no clock.
//
// The broker also notes there what it has in hand after a crash, since that has to be written before
// each delivery, and cannot wait for the store's lock.

import { existsSync, lstatSync, rmSync } from "node:fs";
import { resolve } from "node:path";
import { Database, patiently } from "../database.ts";
import { IN_HAND, MAX_OFFSET, OFFSET_BITS } from "../schema.ts";

interface Notes {
  readonly inHand: [partition: number, offset: number, consumer: number, standing: number][];
  readonly reaches: [partition: number, consumer: number, reach: number][];
}

/** How long a broker tries to lock its new file, which another's probe can keep it from. */
const CREATE_PATIENCE_MS = 2000;

/** Where the file is for every broker, by whichever link it came, and after a `chdir`. */
export function realPathOf(db: Database): string {
  const given = resolve(db.path);
  const { file: real } = db.get<{ file: string }>("PRAGMA database_list")!;
  try {
    lstatSync(real);
    return real;
  } catch (error) {
    // Deno's permission for a link to a folder does not extend to the folder's own name.
    if (lstatSync(given).isSymbolicLink()) throw error;
    return given;
  }
}

/** The side files of one store. */
export class SideFiles {
  readonly #prefix: string;

  constructor(db: Database) {
    this.#prefix = `${realPathOf(db)}-broker-`;
  }

  /** Makes and locks a broker's file. Any earlier one is of a broker that died before it was listed. */
  create(id: number): Database {
    return patiently(CREATE_PATIENCE_MS, () => this.#create(id));
  }

  #create(id: number): Database {
    this.remove(id);
    const db = new Database(this.#prefix + id, { sync: "off" });
    try {
      db.exec(`PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = MEMORY;
        PRAGMA synchronous = OFF; BEGIN EXCLUSIVE; ${IN_HAND}
        CREATE TABLE reaches (
          partition INTEGER, consumer INTEGER, reach INTEGER, PRIMARY KEY (partition, consumer)
        ) WITHOUT ROWID;
        COMMIT`);
      return db;
    } catch (error) {
      db.close();
      this.remove(id);
      throw error;
    }
  }

  remove(id: number): void {
    rmSync(this.#prefix + id, { force: true });
  }

  isAlive(id: number): boolean {
    try {
      this.#read(id, (db) => db.exec("PRAGMA schema_version"));
      return false;
    } catch (error) {
      // A power cut can leave a file in any state. Other failures, such as having too many files
      // open, say nothing about the broker.
      return !/not a database|malformed/.test(String(error)) && existsSync(this.#prefix + id);
    }
  }

  /** What a dead broker had noted, unless it died in the middle of that. */
  notesOf(id: number): Notes {
    try {
      return this.#read(id, (db) => ({
        inHand: db.tuples(
          `SELECT message >> ${OFFSET_BITS} AS partition, message & ${MAX_OFFSET} AS offset,
            consumer, standing FROM in_hand`,
        ),
        reaches: db.tuples("SELECT * FROM reaches"),
      }));
    } catch {
      return { inHand: [], reaches: [] };
    }
  }

  #read<T>(id: number, work: (db: Database) => T): T {
    const db = new Database(this.#prefix + id, { readOnly: true });
    try {
      return work(db);
    } finally {
      db.close();
    }
  }
}
