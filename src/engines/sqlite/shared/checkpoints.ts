// SQLite's own checkpoints run after the lock is freed. The WAL starts over only once a checkpoint has
// reached its end, so with several busy writers it would grow for ever. And before SQLite 3.51.3, a
// checkpoint that races with another connection's commit can lose pages. So a broker checkpoints while
// it has the lock, through a second connection, since the first is in a transaction.

import { statSync } from "node:fs";
import { realNow } from "../../clock/clock.ts";
import { Database } from "../database.ts";
import { realPathOf } from "./side_file.ts";

/** The WAL is cut back to this whenever it starts over, so a longer one needs a checkpoint. */
const WAL_BYTES = 4 * 2 ** 20;
/** The least time between two looks at its size. */
const LOOK_MS = 2;

export class Checkpoints {
  readonly #path: string;
  #connection: Database | undefined;
  #nextLook = 0;

  constructor(db: Database) {
    this.#path = realPathOf(db);
    db.exec(`PRAGMA wal_autocheckpoint = 0; PRAGMA journal_size_limit = ${WAL_BYTES}`);
  }

  /** It needs the lock. Returns whether it has run one, which only a new transaction profits by. */
  runIfDue(): boolean {
    if (realNow() < this.#nextLook) return false;
    try {
      if (statSync(`${this.#path}-wal`).size <= WAL_BYTES) return false;
      this.#connection ??= new Database(this.#path);
      this.#connection.exec("PRAGMA checkpoint_fullfsync = ON; PRAGMA wal_checkpoint(PASSIVE)");
      return true;
    } catch {
      return false; // As with SQLite's own, the WAL keeps everything, and the next commit tries again.
    } finally {
      this.#nextLook = realNow() + LOOK_MS;
    }
  }

  close(): void {
    this.#connection?.close();
  }
}
