import { decode } from "../codec/codec.ts";
import type { Entry } from "../../storage/entry.ts";
import type { FeedReader, Follower } from "../../storage/follower.ts";
import type { TopicConfig } from "../../storage/topic.ts";
import type { Ticking } from "./chores.ts";
import type { NatsMessage } from "./client.ts";
import { type Delivery, metadataOf } from "./format.ts";
import type { Partition } from "./partition.ts";
import type { Shared } from "./shared.ts";
import type { State, TopicStream } from "./stream.ts";

/** What a feed needs of its topic. */
export interface Source {
  readonly name: string;
  readonly config: TopicConfig;
  readonly shared: Shared;
  readonly stream: TopicStream;
  /** The stream's state. If it is gone, the followers have been told. */
  look(): Promise<State | undefined>;
  /** Something was settled, or a consumer has gone. */
  released(partition: Partition): void;
}

/** What the feeds of groups and of lone subscriptions have in common. */
export abstract class ConsumerFeed implements Ticking {
  readonly follower: Follower;
  reader!: FeedReader;
  protected readonly topic: Source;
  protected readonly log: Partition;
  protected closed = false;
  #checking = false;

  constructor(topic: Source, log: Partition, follower: Follower) {
    this.topic = topic;
    this.log = log;
    this.follower = follower;
  }

  abstract tick(now: number): void;

  get partition(): number {
    return this.log.index;
  }

  get end(): number {
    return this.log.end;
  }

  /** Marks are always asked for, so nothing lowers them. */
  get due(): number {
    return Infinity;
  }

  /**
   * A drain leaves what others publish after it began. Not while this broker's publishers wait,
   * since they may be waiting for that very room, or for a broker that is.
   */
  protected outOfReach(offset: number, limit: number): boolean {
    const { aiming, topics } = this.topic.shared;
    if (offset >= limit) return true;
    return aiming > 0 && offset >= this.log.end &&
      [...topics].every(({ waiting }) => waiting === 0);
  }

  /**
   * `count` messages lay from `next` on, and one is now accepted at `offset`. The server may have
   * counted it already, which only dense offsets can tell.
   */
  protected including(offset: number, count: number, next: number): number {
    if (offset < next) return count;
    return this.topic.config.partitions === 1 ? Math.max(count, offset + 1 - next) : count + 1;
  }

  /** How many messages follow a delivery. This broker may know of later ones than the server did. */
  protected behind({ offset, pending }: Delivery): number {
    return this.topic.config.partitions === 1
      ? Math.max(pending, this.log.end - offset - 1)
      : pending;
  }

  protected arrived(offset: number): void {
    if (this.topic.shared.aiming === 0 && offset >= this.log.end) this.log.end = offset + 1;
  }

  protected entryOf(message: NatsMessage, delivery: Delivery): Entry {
    const { name: topic, config, shared } = this.topic;
    const { offset } = delivery;
    const { key, headers, timestamp } = metadataOf(message, delivery);
    const id = this.log.ids.at(offset);
    // A codec gets a copy to keep, since the client's bytes are a view of its whole read buffer.
    const encoded = shared.codec ? new Uint8Array(message.data) : message.data;
    const stored = {
      id,
      topic,
      partition: this.partition,
      offset,
      timestamp,
      key,
      headers,
      encoded,
    };
    return decode(stored, shared.codec, config.clone);
  }

  /** Runs a check with the server in the background, unless one is running. */
  protected check(work: () => Promise<void>): void {
    if (this.#checking) return;
    this.#checking = true;
    this.topic.shared.chores.run(work()).then(() => this.#checking = false);
  }

  disconnect(error: Error): void {
    this.follower.fail(error);
  }
}
