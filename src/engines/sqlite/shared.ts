import type { Codec } from "../codec/codec.ts";
import type { Host } from "../../storage/host.ts";
import type { Ids } from "../../storage/ids.ts";
import type { Log } from "../../log/feed.ts";
import type { LogOwner } from "../../log/partition.ts";
import type { Database } from "./database.ts";
import type { Exact } from "./schema.ts";
import type { Writer } from "./writer.ts";

/** What the parts of one open file share. */
export interface Shared {
  readonly db: Database;
  readonly writer: Writer;
  readonly codec: Codec | undefined;
  readonly host: Host;
  /** The names of the stored groups. */
  readonly groups: Set<string>;
  /** The positions whose reach has to be taken back for a stop to count as clean. */
  readonly leases: Set<{ surrender(): void }>;
  /** Where the search for a free partition id starts. */
  nextId: number;
}

/** A topic, as the parts below it see it. */
export interface StoredTopic extends LogOwner {
  readonly shared: Shared;
  /** Its name as the file has it. */
  readonly exact: Exact;
  /** Once set, nothing of it is saved any more. */
  readonly deleted: boolean;
}

/** A partition, as the parts below it see it. */
export interface StoredLog extends Log {
  readonly topic: StoredTopic;
  readonly id: number;
  readonly ids: Ids;
  readonly start: number;
}
