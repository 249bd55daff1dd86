// A group has a durable consumer for each partition, with one message out at a time, which is what
// keeps order across processes. A message is pulled only when a member asks for one. It is then
// retried here, as on any engine, while the server is told that work is in progress.

import { type Entry, UNDECODABLE } from "../../storage/entry.ts";
import { CONFIRM_MS } from "./api.ts";
import type { NatsMessage } from "./client.ts";
import { realNow } from "./clock.ts";
import { NatsCursor } from "./cursor.ts";
import { type DeliveryInfo, tokenOf } from "./format.ts";
import { ACK_WAIT_MS, groupConsumerName, topicsOfGroup } from "./groups.ts";
import { Inbox } from "./inbox.ts";
import { type ConsumerInfo, consumerInfo, floorOf, lagOf, NANOS_PER_MS } from "./jetstream.ts";
import { Lease } from "./lease.ts";

const PULL_EXPIRY_MS = 3000;
/** After an ack this quick, a pull asks for many messages, so that each ack brings the next. */
const QUICK_MS = 1;
const QUICK_BATCH = 256;
/** How long a message may wait for a busy member, before other brokers get their chance. */
const MAX_READY_MS = 200;
/** The status with which the server says that a pull has expired. */
const PULL_EXPIRED = 408;

export class GroupCursor extends NatsCursor {
  readonly #token = tokenOf(this.subscriber.group!.name);
  readonly consumer: string = groupConsumerName(this.subscriber.group!.name, this.log);
  readonly urgent = true;
  readonly #attemptsKey = `attempts.${this.topic.stream.token}.${this.#token}.${this.partition}`;
  #position = 0;
  #unread = 0;
  /** The consumer's `ack_wait` as the server has it, in milliseconds. */
  #ackWait = ACK_WAIT_MS;
  #inbox: Inbox | undefined;
  /** While a pull is open, the time at which it is overdue. */
  #pullDeadline: number | undefined;
  /** How many more messages that pull may bring. */
  #pullRemaining = 0;
  /** Whether the last message was settled as soon as it came. */
  #quick = false;
  #lease: Lease | undefined;
  /** The last message that was settled here, and whether the server is known to have the ack. */
  #lastSettled: DeliveryInfo | undefined;
  #ackConfirmed = true;
  #closed = false;

  /** Everything before this is settled, by whichever member. */
  get position(): number {
    return this.#position;
  }

  get unread(): number {
    return this.#unread;
  }

  /** How many messages a member has in hand here: one or none. */
  get #taken(): number {
    return this.#lease?.state === "taken" ? 1 : 0;
  }

  #fetchInfo(): Promise<ConsumerInfo | undefined> {
    return consumerInfo(this.topic.context.api, this.topic.stream.name, this.consumer);
  }

  update(info: ConsumerInfo): void {
    this.#ackWait = info.config.ack_wait / NANOS_PER_MS;
    const floor = floorOf(info);
    const missesLastAck = floor < this.#position && lagOf(info) > 0 && !this.#ackConfirmed;
    if (missesLastAck) return;
    this.#unread = Math.max(0, lagOf(info) - this.#taken);
    if (floor <= this.#position || this.#lease) return;
    this.#position = floor;
    this.wake();
  }

  published(offset: number): void {
    this.#unread = this.countWith(offset, this.#unread, this.#position + this.#taken);
  }

  pending(): boolean {
    return this.#lease ? this.#lease.state === "ready" : this.#pullDeadline === undefined;
  }

  next(): Entry | undefined {
    if (this.#closed || !this.pending() || this.isPastFrozenEnd(this.#position)) {
      return undefined;
    }
    // If this process has been frozen, another member may have the message by now.
    if (this.#lease && realNow() - this.#lease.renewedAt > this.#ackWait / 2) this.handBack(0);
    const lease = this.#lease;
    if (lease === undefined) {
      this.#pull();
      return undefined;
    }
    const attempts = lease.take();
    this.#unread = Math.max(0, this.#unread - 1);
    const entry = this.entryOf(lease.message, lease.delivery);
    const fresh = attempts.spent === 0 && attempts.backoff === undefined;
    return fresh || entry.spent !== undefined ? entry : { ...entry, ...attempts };
  }

  #pull(): void {
    const { api, scheduler } = this.topic.context;
    this.#pullDeadline = realNow() + PULL_EXPIRY_MS + 1000;
    scheduler.startTicking(this);
    try {
      this.#inbox ??= new Inbox(api, (message, closing) => this.#onMessage(message, closing));
    } catch {
      return; // The connection is closed or closing, which a tick will report.
    }
    this.#pullRemaining = this.#quick ? QUICK_BATCH : 1;
    const subject = `$JS.API.CONSUMER.MSG.NEXT.${this.topic.stream.name}.${this.consumer}`;
    const request = `{"batch":${this.#pullRemaining},"expires":${PULL_EXPIRY_MS * NANOS_PER_MS}}`;
    api.publish(subject, request, this.#inbox.subject);
  }

  /** `closing` is given if the pull has been withdrawn, and resolves once its inbox is closed. */
  #onMessage(message: NatsMessage, closing: Promise<unknown> | undefined): void {
    const status = message.headers?.code;
    if (status) {
      // Anything but an expiry may mean that the consumer is gone. Making the pull overdue has the
      // next tick find out.
      if (!closing) this.#pullDeadline = status === PULL_EXPIRED ? undefined : 0;
      return this.wake();
    }
    const { context } = this.topic;
    const lease = new Lease(message, context, this.log, this.#attemptsKey);
    const { delivery } = lease;
    if (!closing) {
      this.#pullRemaining--;
      if (this.#pullRemaining <= 0) this.#pullDeadline = undefined;
    }
    if (this.#repeatsLastSettled(delivery)) {
      context.api.publish(delivery.reply, "+ACK");
    } else if (closing || this.#lease) {
      this.#handBackAfter(closing, lease, 0);
    } else {
      this.#lease = lease;
      this.#position = delivery.offset;
      this.#unread = this.countAfter(delivery) + 1;
      this.arrived(delivery.offset);
      if (lease.state === "loading") {
        context.scheduler.run(lease.prepare()).then(() => this.wake());
      }
    }
    this.wake();
  }

  /** It does if the ack was lost, or if a 2.9 server sends a handed-back message twice. */
  #repeatsLastSettled({ offset, count, sequence }: DeliveryInfo): boolean {
    const settled = this.#lastSettled;
    return offset === settled?.offset && (count > 1 || sequence === settled.sequence + 1);
  }

  failed(entry: Entry): Entry {
    if (entry.spent !== UNDECODABLE) this.#lease?.failed(entry);
    return entry;
  }

  settled(): void {
    if (this.#lease === undefined) return;
    const { delivery, renewedAt } = this.#lease;
    this.#lease.settled();
    this.#lease = undefined;
    this.#lastSettled = delivery;
    this.#ackConfirmed = false;
    this.#quick = realNow() - renewedAt < QUICK_MS;
    this.#position = Math.max(this.#position, delivery.offset + 1);
    this.topic.context.api.publish(delivery.reply, "+ACK");
    this.topic.released(this.log);
  }

  /** There is nothing to do, since each message is acknowledged as it is settled. */
  commit(): void {}

  /** The only uncommitted message is the one that is leased. */
  reread(): Entry | undefined {
    return this.#lease && this.entryOf(this.#lease.message, this.#lease.delivery);
  }

  flushAcks(): Promise<unknown> | undefined {
    return this.#ackConfirmed ? undefined : this.#confirmAck(this.#lastSettled!);
  }

  async #confirmAck(delivery: DeliveryInfo): Promise<void> {
    const reply = await this.requestAck(delivery.reply);
    if (reply && delivery === this.#lastSettled) this.#ackConfirmed = true;
  }

  /** Withdraws the pull, and hands back the message, to be delivered again after `delay`. */
  handBack(delay: number): boolean {
    const lease = this.#lease;
    const expectsMessage = lease === undefined && this.#pullDeadline !== undefined;
    const closing = this.#inbox?.close(expectsMessage, () => this.#fetchInfo());
    this.#unread += this.#taken;
    this.#inbox = undefined;
    this.#pullDeadline = undefined;
    this.#lease = undefined;
    this.#handBackAfter(closing, lease, delay);
    return true;
  }

  /** Waits for the inbox to close, so that the withdrawn pull does not get the message again. */
  #handBackAfter(
    closing: Promise<unknown> | undefined,
    lease: Lease | undefined,
    delay: number,
  ): void {
    const done = Promise.resolve(closing).then(() => lease?.handBack(delay, this.#ackWait));
    this.topic.context.scheduler.run(done);
  }

  tick(now: number): void {
    const lease = this.#lease;
    if (lease?.state === "ready" && now - lease.renewedAt > MAX_READY_MS) {
      this.handBack(0);
      this.wake();
    } else if (lease !== undefined) {
      if (lease.state !== "ready") lease.renew(now, this.#ackWait);
    } else {
      const overdue = now > (this.#pullDeadline ?? Infinity);
      const awaited = this.subscriber.watched && this.#position < this.end;
      if (overdue || awaited) this.runCheck(() => this.#checkConsumer(overdue));
    }
  }

  /** Learns how far other members have come, or why a pull has not been answered. */
  async #checkConsumer(overdue: boolean): Promise<void> {
    await this.flushAcks();
    let info = await this.#fetchInfo();
    if (info === undefined) {
      // A server that is starting up may report a consumer missing that it has.
      await this.topic.context.api.sleep(CONFIRM_MS);
      info = await this.#fetchInfo();
    }
    if (this.#closed) return;
    if (info === undefined) {
      // If the whole stream is gone, `refresh` tells the subscriber that instead.
      if (!await this.topic.refresh()) return;
      const topics = await topicsOfGroup(this.topic.context, this.subscriber.group!.name);
      const leftOut = topics !== undefined && !topics.includes(this.topic.name);
      if (!this.#closed) this.subscriber.deleted(leftOut ? "assignment" : "group");
      return;
    }
    this.update(info);
    if (overdue) this.#pullDeadline = undefined;
    this.wake();
  }

  close(): void {
    if (this.#closed) return;
    const { scheduler } = this.topic.context;
    this.#closed = true;
    this.handBack(0);
    scheduler.run(Promise.resolve(this.flushAcks()));
    scheduler.stopTicking(this);
    this.log.detach(this);
  }
}
