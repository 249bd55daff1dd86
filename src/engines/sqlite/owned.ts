import type { StatedConfig } from "../../storage/config.ts";
import type { Host, Topic } from "../../storage/engine.ts";
import type { Codec } from "../codec/codec.ts";
import type { Database } from "./database.ts";
import { SqliteLetters } from "./letters.ts";
import { clearUp } from "./shared/leftovers.ts";
import { SqliteStore } from "./store.ts";
import { SqliteTopic } from "./topic.ts";
import { Writer } from "./writer.ts";

/** A file that this broker has to itself. */
export class OwnedStore extends SqliteStore {
  readonly letters: SqliteLetters = new SqliteLetters(this);
  #nextPartitionId = 0;
  #lastGroupId = 0;
  #lastLoneId = 0;

  constructor(db: Database, codec: Codec | undefined, host: Host) {
    super(db, codec, host);
    try {
      this.writer.commit(() => {
        clearUp(db);
        this.#lastGroupId = this.#highestId("groups");
      });
    } catch (error) {
      db.close();
      throw error;
    }
  }

  protected createWriter(): Writer {
    return new Writer(this.db, this.host);
  }

  topic(name: string, stated: StatedConfig): Topic {
    // After a failed commit the file is behind, and may still have a topic that is deleted.
    if (this.writer.behind) this.writer.commit();
    return this.db.read(() => new SqliteTopic(this, name, stated));
  }

  #highestId(table: string): number {
    return this.db.tuples<[number | null]>(`SELECT max(id) FROM ${table}`)[0]![0] ?? 0;
  }

  protected nextPartitionId(): number {
    this.#nextPartitionId ||= this.#highestId("partitions");
    return this.#nextPartitionId++;
  }

  nextGroupId(): number {
    return ++this.#lastGroupId;
  }

  nextLoneId(): number {
    return --this.#lastLoneId;
  }

  nextSequence(): null {
    return null;
  }

  close(): void {
    this.stopDelivering();
    this.writer.close();
    this.closeFile();
  }
}
