import type { Entry, Stub } from "../../../storage/entry.ts";
import { SqliteCursor } from "../cursor.ts";
import type { SharedPartition } from "./partition.ts";

/** Reads a partition for a lone subscription, or for a group while this broker owns it. */
export class SharedCursor extends SqliteCursor {
  declare protected readonly log: SharedPartition;
  #closed = false;

  override get end(): number {
    const ends = this.log.drainEnds;
    if (ends === undefined) return this.log.end;
    return this.subscriber.group ? ends.own : Math.max(ends.own, ends.lone);
  }

  /** Another broker's publishers may be waiting. */
  override get urgent(): boolean {
    return super.urgent || this.log.full;
  }

  override pending(): boolean {
    return this.position < this.end || this.awaitMore();
  }

  // Each verdict may be what another broker is waiting for: for room, or for the partition.

  override failed(entry: Entry): Entry | Stub {
    this.log.touch();
    return super.failed(entry);
  }

  override settled(entry: Pick<Entry, "offset">): void {
    super.settled(entry);
    this.log.touch();
  }

  /** Another broker may have deleted the topic, moved the group, or skipped this subscriber. */
  protected override stillNeeds(offset: number): boolean {
    const { log } = this;
    log.topic.store.catchUp();
    if (this.#closed) return false;
    if (!this.subscriber.skips || offset >= log.start) return true;
    this.skipTo(Math.max(this.frontier, log.start));
    return false;
  }

  override close(): void {
    this.#closed = true;
    super.close();
    this.log.closed(this);
  }
}
