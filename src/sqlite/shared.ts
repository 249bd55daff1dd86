import type { Codec } from "../codec/codec.ts";
import type { Host } from "../engine/engine.ts";
import type { Database } from "./database.ts";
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
