import type { Cursor, CursorListener, Subscriber } from "../../storage/engine.ts";
import type { Entry, Stub } from "../../storage/entry.ts";
import { decode, type Encoded } from "../codec/codec.ts";
import type { NatsMessage } from "./client.ts";
import { realNow } from "../clock/clock.ts";
import { RETRY_FOR_MS } from "./errors.ts";
import { type DeliveryInfo, metadataOf } from "./format.ts";
import type { ConsumerInfo } from "./jetstream.ts";
import type { Partition } from "./partition.ts";
import type { NatsTopic } from "./topic.ts";

/** An empty message is an ack. */
export const ACK: Uint8Array = new Uint8Array();

/** What the cursors of groups and of lone subscriptions have in common. */
export abstract class NatsCursor implements Cursor {
  readonly subscriber: Subscriber;
  readonly topic: NatsTopic;
  readonly log: Partition;
  #listener: CursorListener | undefined;
  #checking = false;
  /** Since when no ack has been confirmed, while some were to be. */
  #unconfirmedSince: number | undefined;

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
  abstract next(limit?: number): Entry | Stub | undefined;
  abstract reread(offset: number): Entry | undefined;
  abstract failed(entry: Entry): Entry | Stub | undefined;
  abstract settled(entry: Pick<Entry, "offset">): void;
  abstract commit(offset: number): void;
  abstract handBack(delay: number): boolean;
  abstract close(): void;
  /** Called by the scheduler, several times a second. */
  abstract tick(now: number): void;
  /** This broker has had a message accepted at `offset`. */
  abstract published(offset: number): void;
  /** Resolves once the server has confirmed the acks so far, or has failed to. Never rejects. */
  abstract flushAcks(): Promise<unknown> | undefined;
  /** Brings its figures up to date with the server's. `waiting` jobs have left the stream. */
  abstract update(info: ConsumerInfo, waiting: number): void;

  /** The offset after the newest of its messages that have left the stream unsettled. */
  endOfMoved(): Promise<number> {
    return Promise.resolve(0);
  }

  /** Of a group, only the server knows. */
  get oldestAt(): number | undefined {
    return undefined;
  }

  get failures(): Iterable<Entry> {
    return [];
  }

  /** The server counts deliveries itself. */
  delivered(): void {}

  rewind(): void {
    this.handBack(0);
  }

  listen(listener: CursorListener): void {
    this.#listener = listener;
  }

  /** Unset until the cursor is attached to its subscriber. */
  protected get listener(): CursorListener | undefined {
    return this.#listener;
  }

  wake(): void {
    this.#listener?.wake();
  }

  /** Reports as skipped `count` messages that the subscriber asked for, but that were gone. */
  missed(count: number): void {
    this.#listener!.skip(count, this.position);
  }

  get partition(): number {
    return this.log.index;
  }

  get end(): number {
    return this.log.end;
  }

  /** A drain asks the server for the end instead, and this must not lower the answer. */
  get due(): number {
    return Infinity;
  }

  /**
   * Whether the message at `offset` is to be left unread. During a drain, that includes what other
   * brokers have published since it began. The exception is while this broker's publishers wait:
   * they may need the room that those messages take, or be waiting for a broker that does.
   */
  protected isPastFrozenEnd(offset: number): boolean {
    const { endsFrozen, topics } = this.topic.context;
    if (!endsFrozen || offset < this.log.end) return false;
    return [...topics].every(({ waiting }) => waiting === 0);
  }

  /**
   * Returns how many messages lie from `next` on, given that there were `count` and one is now
   * stored at `offset`. `count` may include it already if it came from the server. That shows only
   * with a single partition, whose offsets have no gaps.
   */
  protected countWith(offset: number, count: number, next: number): number {
    if (offset < next) return count;
    return this.topic.config.partitions === 1 ? Math.max(count, offset + 1 - next) : count + 1;
  }

  /** How many messages follow a delivery. This broker may know of more than the server did. */
  protected countAfter({ offset, pending }: DeliveryInfo): number {
    return this.topic.config.partitions === 1
      ? Math.max(pending, this.log.end - offset - 1)
      : pending;
  }

  /** The server has delivered the message at `offset`. */
  protected arrived(offset: number): void {
    if (!this.topic.context.endsFrozen) this.log.extendTo(offset + 1);
  }

  protected entryOf(message: NatsMessage, delivery: DeliveryInfo): Entry {
    const { name: topic, config, context } = this.topic;
    const { offset } = delivery;
    const { key, headers, timestamp } = metadataOf(message, delivery);
    const id = this.log.ids.at(offset);
    const stored = {
      id,
      topic,
      partition: this.partition,
      offset,
      timestamp,
      key,
      headers,
      encoded: message.data,
    };
    return decode(stored, context.codec, config.clone);
  }

  /** Sends a verdict on a delivery, and resolves with whether the server has it. Never rejects. */
  async confirm(subject: string, verdict: Encoded = ACK): Promise<boolean> {
    const { link, scheduler } = this.topic.context;
    // A tick reports a closed connection, and the scheduler a refused permission.
    const reply = await link.request(subject, verdict).catch(() => {});
    const confirmed = reply !== undefined && !reply.headers?.code;
    this.#unconfirmedSince = confirmed ? undefined : this.#unconfirmedSince ?? realNow();
    if (realNow() - (this.#unconfirmedSince ?? Infinity) > RETRY_FOR_MS) {
      const problem = `NATS has confirmed no ack for ${RETRY_FOR_MS / 1000} s`;
      scheduler.report(new Error(`${problem}, such as ${JSON.stringify(subject)}`));
    }
    return confirmed;
  }

  /** Runs a check with the server in the background, unless one is running. */
  protected runCheck(work: () => Promise<void>): void {
    if (this.#checking) return;
    this.#checking = true;
    this.topic.context.scheduler.run(work()).then(() => {
      this.#checking = false;
    });
  }

  /** The connection is closed for good, or may not do what the cursor needs. */
  disconnect(error: Error): void {
    this.subscriber.fail(error);
  }
}
