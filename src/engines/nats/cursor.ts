import type { Cursor, CursorListener, Subscriber } from "../../storage/engine.ts";
import type { Entry } from "../../storage/entry.ts";
import { decode } from "../codec/codec.ts";
import type { NatsMessage } from "./client.ts";
import { type DeliveryInfo, metadataOf } from "./format.ts";
import type { ConsumerInfo } from "./jetstream.ts";
import type { Partition } from "./partition.ts";
import type { Ticking } from "./scheduler.ts";
import type { NatsTopic } from "./topic.ts";

/** What the cursors of groups and of lone subscriptions have in common. */
export abstract class NatsCursor implements Cursor, Ticking {
  readonly subscriber: Subscriber;
  protected listener!: CursorListener;
  protected readonly topic: NatsTopic;
  protected readonly log: Partition;
  protected closed = false;
  #checking = false;

  constructor(topic: NatsTopic, log: Partition, subscriber: Subscriber) {
    this.topic = topic;
    this.log = log;
    this.subscriber = subscriber;
  }

  /** The name of its consumer on the server. */
  abstract readonly consumer: string;
  abstract readonly position: number;
  abstract readonly unread: number;
  abstract readonly urgent: boolean;
  abstract pending(): boolean;
  abstract next(limit: number): Entry | undefined;
  abstract reread(offset: number): Entry | undefined;
  abstract failed(entry: Entry): void;
  abstract settled(entry: Entry): void;
  abstract commit(offset: number): void;
  abstract handBack(delay: number): boolean;
  abstract close(): void;
  abstract tick(now: number): void;
  /** This broker has had a message accepted at `offset`. */
  abstract expect(offset: number): void;
  /** Resolves once the server knows all that is settled. Never rejects. */
  abstract sync(): Promise<unknown> | undefined;
  /** Takes in what the server says of the consumer. */
  abstract observe(info: ConsumerInfo): void;

  /** The server counts deliveries itself. */
  delivered(): void {}

  listen(listener: CursorListener): void {
    this.listener = listener;
  }

  /** Wakes its listener, if it has been attached. */
  wake(): void {
    this.listener?.wake();
  }

  /** It begins after `count` messages that it was asked for, and that are gone. */
  missed(count: number): void {
    this.listener.skip(count, this.position);
  }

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
  protected isPastLimit(offset: number, limit: number): boolean {
    const { aiming, topics } = this.topic.context;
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
  protected behind({ offset, pending }: DeliveryInfo): number {
    return this.topic.config.partitions === 1
      ? Math.max(pending, this.log.end - offset - 1)
      : pending;
  }

  protected arrived(offset: number): void {
    if (this.topic.context.aiming === 0 && offset >= this.log.end) this.log.end = offset + 1;
  }

  protected entryOf(message: NatsMessage, delivery: DeliveryInfo): Entry {
    const { name: topic, config, context } = this.topic;
    const { offset } = delivery;
    const { key, headers, timestamp } = metadataOf(message, delivery);
    const id = this.log.ids.at(offset);
    // A codec gets a copy to keep, since the client's bytes are a view of its whole read buffer.
    const encoded = context.codec ? new Uint8Array(message.data) : message.data;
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
    return decode(stored, context.codec, config.clone);
  }

  /** Runs a check with the server in the background, unless one is running. */
  protected check(work: () => Promise<void>): void {
    if (this.#checking) return;
    this.#checking = true;
    this.topic.context.scheduler.run(work()).then(() => this.#checking = false);
  }

  disconnect(error: Error): void {
    this.subscriber.fail(error);
  }
}
