import { SharedStore } from "./store.ts";

/**
 * A broker that joins a file only to follow a topic. It has to be listed, or a message could be
 * deleted before it has looked. It leaves deleting to the others, so a backup keeps its history.
 */
export class PeekingStore extends SharedStore {
  protected override join(): void {
    const ignored = ["DELETE ON messages", "DELETE ON idempotency_keys", "UPDATE ON partitions"];
    for (const [index, event] of ignored.entries()) {
      this.db.exec(`CREATE TEMP TRIGGER keep${index} BEFORE ${event}
        BEGIN SELECT RAISE(IGNORE); END`);
    }
    super.join();
  }
}
