import { timestamp } from "../../base/pace.ts";
import { Ring } from "../../base/ring.ts";
import type { Entry } from "../../storage/entry.ts";
import type { Follower } from "../../storage/follower.ts";
import { randomToken } from "../../storage/ids.ts";
import type { Admission, Ticket } from "../../storage/line.ts";
import { LocalFeed } from "../../log/feed.ts";
import { LocalPartition } from "../../log/partition.ts";
import { LocalTopic } from "../../log/topic.ts";

// Random bits are dear, so topics share some and differ by a count.
let processToken: string | undefined;
let topicCount = 0;

export class MemoryTopic extends LocalTopic {
  readonly epoch: string = (processToken ??= randomToken()) + (topicCount++).toString(32);

  protected createPartition(index: number): LocalPartition {
    return new MemoryPartition(this, index);
  }

  delete(): void {
    this.logs.length = 0;
  }
}

class MemoryPartition extends LocalPartition {
  /** The entries from `start` to `end`. */
  readonly #entries = new Ring<Entry>();

  at(offset: number): Entry {
    return this.#entries.at(offset - this.start);
  }

  protected write(entry: Entry, _admission: Admission, ticket?: Ticket): undefined {
    this.stamp(entry, this.end, timestamp());
    this.#entries.push(entry);
    ticket?.resolve();
    this.grow(1);
  }

  protected timestampAt(offset: number): number {
    return this.at(offset).timestamp;
  }

  protected discard(offset: number): void {
    for (let n = offset - this.start; n > 0; n--) this.#entries.shift();
  }

  protected createFeed(follower: Follower, position: number): LocalFeed {
    return new MemoryFeed(this, follower, position);
  }
}

class MemoryFeed extends LocalFeed<MemoryPartition> {
  protected read(offset: number): Entry {
    return this.log.at(offset);
  }

  reread(offset: number): Entry {
    return this.log.at(offset);
  }

  slide(): Entry | undefined {
    const { log, position } = this;
    if (position >= log.end) return undefined;
    this.position++;
    this.settled = position;
    // Until publishers wait, no one can tell how promptly the log lets go.
    if ((position & 31) === 0 || log.line.size > 0) this.release(position, position);
    return log.at(position);
  }
}
