// A group has a durable consumer for each partition. Its messages are pulled only when a member asks
// for one, and go back if no member takes them soon.

import type { Subscriber } from "../../storage/engine.ts";
import { CONFIRM_MS } from "./api.ts";
import type { NatsMessage } from "./client.ts";
import { ACK_WAIT_MS, groupConsumerName, orderOf } from "./consumers.ts";
import { NatsCursor } from "./cursor.ts";
import { attemptsKey } from "./format.ts";
import { disagreement, topicsOfGroup } from "./groups.ts";
import { type ConsumerInfo, NANOS_PER_MS } from "./jetstream.ts";
import type { Membership } from "./membership.ts";
import type { Partition } from "./partition.ts";
import { Pull } from "./pull.ts";
import type { NatsTopic } from "./topic.ts";

/** How long a message may wait for a busy member, before other brokers get their chance. */
export const MAX_READY_MS = 200;

/** What the cursors of groups with and without order have in common. */
export abstract class GroupCursor extends NatsCursor {
  readonly consumer: string;
  /** Where the attempts at the partition's message are recorded. */
  readonly recordKey: string;
  readonly urgent = true;
  protected readonly group: string;
  protected readonly pull: Pull;
  /** What is under way for the messages that it is giving up. */
  protected readonly leaving: Set<Promise<unknown>> = new Set();
  readonly #membership: Membership;
  #ackWait = ACK_WAIT_MS;
  #orderHolds = true;
  #moved = false;
  #closed = false;

  constructor(topic: NatsTopic, log: Partition, subscriber: Subscriber, membership: Membership) {
    super(topic, log, subscriber);
    this.#membership = membership;
    this.group = subscriber.group!.name;
    this.consumer = groupConsumerName(this.group, log);
    this.recordKey = attemptsKey(topic.stream.token, this.group, log.index);
    this.pull = new Pull(topic.context, topic.stream.name, this.consumer, {
      message: (message, sentBy, closing) => this.onMessage(message, sentBy, closing),
      expired: () => this.wake(),
    });
  }

  protected abstract onMessage(
    message: NatsMessage,
    sentBy: number,
    closing: Promise<unknown> | undefined,
  ): void;
  /** Withdraws its pulls, and hands back all that it has. */
  protected abstract letGo(): void;

  /** The consumer's `ack_wait` as the server has it, in milliseconds. */
  get ackWait(): number {
    return this.#ackWait;
  }

  /** False once the group is known to have been given another order. */
  get orderHolds(): boolean {
    return this.#orderHolds;
  }

  protected get closed(): boolean {
    return this.#closed;
  }

  /** Not while this broker may have missed that the group was paused or moved. */
  protected get mayRead(): boolean {
    return !this.#closed && this.#membership.isInSync();
  }

  /** A member that is busy reads nothing, and would not learn of a seek that it has missed. */
  protected catchUpIfReconnected(): void {
    if (this.topic.context.link.session !== undefined) this.#membership.isInSync();
  }

  /** Whether the group has been moved, so that the server must hear no more of its messages. */
  get moved(): boolean {
    return this.#moved;
  }

  markMoved(): void {
    this.#moved = true;
  }

  start(info: ConsumerInfo): void {
    this.configure(info);
    this.log.attach(this);
    this.topic.context.scheduler.startTicking(this);
    this.subscriber.attach(this);
  }

  protected configure(info: ConsumerInfo): void {
    this.#ackWait = info.config.ack_wait / NANOS_PER_MS;
    this.pull.configure(info);
    const order = orderOf(info);
    if (order === this.subscriber.order) return;
    // Another broker has changed it while this one had no members, or was out of touch.
    this.#orderHolds = false;
    this.subscriber.fail(disagreement(this.group, `with order: "${order}"`));
    this.subscriber.deleted("group");
  }

  /** There is nothing to do, since each message is acknowledged as it is settled. */
  commit(): void {}

  /** Only a subscription by key reads an entry twice. */
  reread(): undefined {}

  /** Returns the consumer's state. If it is gone, tells the subscriber why. */
  protected async fetchInfo(): Promise<ConsumerInfo | undefined> {
    const { context, name, stream } = this.topic;
    await this.flushAcks();
    let info = await this.pull.fetchInfo();
    if (info === undefined) {
      // A server that is starting up may report a consumer missing that it has.
      await context.link.sleep(CONFIRM_MS);
      info = await this.pull.fetchInfo();
    }
    if (info === undefined) await this.#membership.sync(); // A seek replaces the consumer.
    if (this.#closed) return undefined;
    // If the whole stream is gone, `refresh` tells the subscriber that instead.
    if (info !== undefined || !await this.topic.refresh()) return info;
    const topics = await topicsOfGroup(context, this.group);
    const leftOut = topics !== undefined && !topics.includes(name);
    if (!this.#closed) this.subscriber.deleted(leftOut ? "assignment" : "group");
    if (topics?.includes(name) || this.subscriber.order !== "none") return undefined;
    // What this broker has put off since the deletion would come back in a group of the same name.
    await context.scheduler.latest(`consumers ${stream.name}`);
    if (!await this.pull.fetchInfo()) await stream.waiting.removeGroup(this.group);
  }

  protected track(work: Promise<unknown>): void {
    const done = this.topic.context.scheduler.run(work);
    this.leaving.add(done);
    done.then(() => this.leaving.delete(done));
  }

  close(): void {
    if (this.#closed) return;
    const { context: { scheduler }, stream } = this.topic;
    this.#closed = true;
    // A deletion or a sweep waits for the work under this key.
    const work = async () => {
      this.letGo();
      // A withdrawn pull may still bring a message, which then has to be handed back too.
      while (this.leaving.size > 0) await Promise.all(this.leaving);
      if (!this.#moved) await this.flushAcks();
    };
    scheduler.run(scheduler.inOrder(`consumers ${stream.name}`, work));
    scheduler.stopTicking(this);
    this.log.detach(this);
  }
}
