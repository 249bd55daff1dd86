import { timestamp } from "../../base/pace.ts";
import { Ring } from "../../base/ring.ts";
import { LocalCursor } from "../../log/cursor.ts";
import { LocalPartition } from "../../log/partition.ts";
import { LocalTopic } from "../../log/topic.ts";
import type { TopicConfig } from "../../storage/config.ts";
import type { Host, Subscriber } from "../../storage/engine.ts";
import type { Entry, KeyUse } from "../../storage/entry.ts";
import { randomToken } from "../../storage/ids.ts";
import type { AppendOptions, PendingPublish } from "../../storage/publish_queue.ts";
import { MemoryKeys } from "./keys.ts";
import { MemorySchedule, type Total } from "./schedule.ts";

// Random bits are slow to draw, so topics share one token and differ by a count.
let processToken: string | undefined;
let topicCount = 0;

export class MemoryTopic extends LocalTopic {
  readonly epoch: string = (processToken ??= randomToken()) + (topicCount++).toString(32);
  readonly #total: Total;
  #keys: MemoryKeys | undefined;

  constructor(name: string, config: TopicConfig, host: Host, total: Total) {
    super(name, config, host);
    this.#total = total;
  }

  get losesDataIfForgotten(): boolean {
    this.#keys?.trim(this.config, Date.now());
    return this.scheduled > 0 || (this.#keys?.size ?? 0) > 0;
  }

  protected createSchedule(): MemorySchedule {
    return new MemorySchedule(this, this.#total);
  }

  protected useOf(key: string): KeyUse | undefined {
    return this.#keys?.get(key, this.config);
  }

  override remember(key: string, use: KeyUse): void {
    this.#keys ??= new MemoryKeys();
    this.#keys.add(key, use, this.config);
  }

  override expire(): void {
    super.expire();
    this.#keys?.trim(this.config, Date.now());
  }

  protected createPartition(index: number): LocalPartition {
    return new MemoryPartition(this, index);
  }

  delete(): void {
    this.logs.length = 0;
    this.#total.scheduled -= this.scheduled;
  }
}

class MemoryPartition extends LocalPartition {
  /** The entries from `start` to `end`. */
  readonly #entries = new Ring<Entry>();
  /** What `nextTurn` returned when a cursor last caught up. It is the same promise all turn. */
  #turn: Promise<unknown> | undefined;
  #compacting = false;

  get staged(): number {
    return 0;
  }

  at(offset: number): Entry {
    return this.#entries.at(offset - this.start);
  }

  /**
   * A cursor has caught up. A quick reader does so after every message, so only the first time in a
   * turn of the event loop is the log freed at once, and the rest share one compaction after it.
   */
  caughtUp(cursor: LocalCursor): void {
    if (this.#compacting) return;
    const turn = this.topic.host.nextTurn();
    if (turn === this.#turn) return this.#compactAfter(turn);
    this.#turn = turn;
    cursor.release();
  }

  #compactAfter(turn: Promise<unknown>): void {
    this.#compacting = true;
    turn.then(() => {
      this.#compacting = false;
      this.compact();
    });
  }

  protected write(entry: Entry, _options: AppendOptions, pending?: PendingPublish): undefined {
    this.stamp(entry, this.end, timestamp());
    this.#entries.push(entry);
    pending?.resolve();
    this.grow(1);
  }

  timestampAt(offset: number): number {
    return this.at(offset).timestamp;
  }

  protected discard(offset: number): void {
    for (let count = offset - this.start; count > 0; count--) this.#entries.shift();
  }

  protected createCursor(subscriber: Subscriber, position: number): LocalCursor {
    return new MemoryCursor(this, subscriber, position);
  }
}

class MemoryCursor extends LocalCursor<MemoryPartition> {
  protected read(offset: number): Entry {
    return this.log.at(offset);
  }

  /** The log lets go of all before the frontier, so the cursor keeps the entry. */
  protected gapOpened(offset: number): Entry | undefined {
    return offset < this.log.start ? undefined : this.log.at(offset);
  }

  protected override caughtUp(): void {
    this.log.caughtUp(this);
  }
}
