// A broker that follows a file and never writes to it. It is not listed and takes no lock, so it can
// look while another is frozen in a commit. It serves `stats`, `pending` and `deadLetters.list`.

import type { Host } from "../../../storage/engine.ts";
import type { Database } from "../database.ts";
import { SharedStore } from "./store.ts";
import { SharedWriter } from "./writer.ts";

/** It plans no commit, so its changes are never saved. */
class NoWriter extends SharedWriter {
  override plan(): void {}
}

export class ReadOnlyStore extends SharedStore {
  constructor(db: Database, host: Host) {
    super(db, undefined, host);
  }

  protected override createWriter(): SharedWriter {
    return new NoWriter(this);
  }

  /** It cannot remove the rows of dead brokers, so it hides them behind views of the same names. */
  protected override join(): void {
    const { db, brokers } = this;
    const dead = db.tuples<[number]>("SELECT id FROM brokers")
      .flatMap(([id]) => brokers.isAlive(id) ? [] : id);
    db.exec("PRAGMA temp_store = MEMORY");
    for (const table of ["members", "holds"]) {
      db.exec(`CREATE TEMP VIEW ${table} AS
        SELECT * FROM main.${table} WHERE broker NOT IN (${dead.join()})`);
    }
    // So a letter shows until it is settled. One that is redriven to a paused group may wait long.
    db.exec("CREATE TEMP VIEW redrives AS SELECT * FROM main.redrives WHERE false");
    db.exec("PRAGMA query_only = ON");
  }

  override close(): Promise<void> {
    this.poller.stop();
    return Promise.resolve(this.closeFile());
  }
}
