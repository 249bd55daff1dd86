import { MAX_OFFSET, OFFSET_BITS } from "../schema.ts";
import { SharedStore } from "./store.ts";

const IGNORED = [
  // An earlier one goes when a dead broker's subscription is cleared away, or else never would.
  `DELETE ON messages WHEN old.id & ${MAX_OFFSET} >=
    (SELECT trimmed FROM partitions WHERE id = old.id >> ${OFFSET_BITS})`,
  "DELETE ON idempotency_keys",
  "UPDATE ON partitions",
];

/**
 * A broker that joins a file only to follow a topic. It has to be listed, or a message could be
 * deleted before it has looked. It leaves deleting to the others, so a backup keeps its history.
 */
export class PeekingStore extends SharedStore {
  protected override join(): void {
    for (const [index, event] of IGNORED.entries()) {
      this.db.exec(`CREATE TEMP TRIGGER keep${index} BEFORE ${event}
        BEGIN SELECT RAISE(IGNORE); END`);
    }
    super.join();
  }
}
