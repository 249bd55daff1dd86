// A group is a durable consumer per partition that has one message out at a time, which is what
// keeps order across processes. A message is pulled only when a member asks for one. It is then
// retried here, like on any engine, while the server is told that work is in progress.

import type { Entry } from "../../storage/entry.ts";
import type { NatsMessage } from "./client.ts";
import { realNow } from "./clock.ts";
import { NatsCursor } from "./cursor.ts";
import { consumerName, type DeliveryInfo, tokenOf } from "./format.ts";
import { Inbox } from "./inbox.ts";
import {
  type ConsumerInfo,
  consumerInfo,
  createConsumer,
  floorOf,
  lagOf,
  NANOS_PER_MS,
} from "./jetstream.ts";
import { Lease, type Terms } from "./lease.ts";

/** How long after a member falls silent its message goes to another. */
const ACK_WAIT_MS = 10_000;
const PULL_MS = 3000;
/** Members this quick leave a pull standing, so that their ack alone brings the next message. */
const [QUICK_MS, QUICK_BATCH] = [1, 256];
/** How long a message may wait for a busy member, before other brokers get their chance. */
const SURPLUS_MS = 200;

export class GroupCursor extends NatsCursor {
  readonly #token = tokenOf(this.subscriber.group!.name);
  /** With the epoch, so that a cursor never pulls from a later topic of the same name. */
  readonly consumer: string = consumerName(
    "g",
    `${this.#token}_${this.log.epoch.slice(0, 8)}`,
    this.partition,
  );
  readonly urgent = true;
  /** All before this is settled, by whichever member. */
  position = 0;
  unread = 0;
  #inbox: Inbox | undefined;
  /** When the pull that is out is overdue. */
  #pull: number | undefined;
  /** How many more messages that pull is good for. */
  #wanted = 0;
  /** Whether the last message was settled as soon as it came. */
  #quick = false;
  #lease: Lease | undefined;
  /** The last message that was settled here, and whether the server is known to have the ack. */
  #settled: DeliveryInfo | undefined;
  #confirmed = true;
  readonly #terms: Terms = {
    context: this.topic.context,
    log: this.log,
    recordKey: `attempts.${this.topic.stream.token}.${this.#token}.${this.partition}`,
    ackWait: ACK_WAIT_MS,
  };

  #fetchInfo(): Promise<ConsumerInfo | undefined> {
    return consumerInfo(this.topic.context.api, this.topic.stream.name, this.consumer);
  }

  /** Whether the group has a position here. */
  async find(): Promise<boolean> {
    const info = await this.#fetchInfo();
    if (info) this.observe(info);
    return info !== undefined;
  }

  async create(start: number): Promise<void> {
    this.observe(
      await createConsumer(this.topic.context.api, this.topic.stream.name, this.consumer, {
        description: JSON.stringify(this.subscriber.group!.name),
        filter_subject: this.log.subject,
        deliver_policy: "by_start_sequence",
        opt_start_seq: start + 1,
        ack_policy: "explicit",
        ack_wait: ACK_WAIT_MS * NANOS_PER_MS,
        max_ack_pending: 1,
      }),
    );
  }

  observe(info: ConsumerInfo): void {
    this.#terms.ackWait = info.config.ack_wait / NANOS_PER_MS;
    const floor = floorOf(info);
    if (floor < this.position && lagOf(info) > 0 && !this.#confirmed) return; // Out of date.
    this.unread = Math.max(0, lagOf(info) - (this.#lease?.state === "taken" ? 1 : 0));
    if (floor <= this.position || this.#lease) return;
    this.position = floor;
    this.wake();
  }

  expect(offset: number): void {
    const next = this.position + (this.#lease?.state === "taken" ? 1 : 0);
    this.unread = this.including(offset, this.unread, next);
  }

  pending(): boolean {
    return this.#lease ? this.#lease.state === "ready" : this.#pull === undefined;
  }

  next(limit: number): Entry | undefined {
    const lease = this.#lease;
    if (this.closed || !this.pending() || this.isPastLimit(this.position, limit)) {
      return undefined;
    }
    if (lease === undefined) return void this.#request();
    // After a freeze, another member may have it by now.
    if (realNow() - lease.at > this.#terms.ackWait / 2) {
      this.handBack(0);
      return void this.#request();
    }
    lease.state = "taken";
    this.unread = Math.max(0, this.unread - 1);
    const entry = this.entryOf(lease.message, lease.delivery);
    const { spent, error } = lease;
    return spent === 0 || entry.spent !== undefined ? entry : { ...entry, spent, error };
  }

  #request(): void {
    const { context: { api, scheduler }, stream } = this.topic;
    this.#pull = realNow() + PULL_MS + 1000;
    scheduler.start(this);
    try {
      this.#inbox ??= new Inbox(api, (message, inbox) => this.#onMessage(message, inbox.closed));
    } catch {
      return; // The connection is closed or closing, which a tick will report.
    }
    this.#wanted = this.#quick ? QUICK_BATCH : 1;
    const request = `{"batch":${this.#wanted},"expires":${PULL_MS * NANOS_PER_MS}}`;
    api.publish(
      `$JS.API.CONSUMER.MSG.NEXT.${stream.name}.${this.consumer}`,
      request,
      this.#inbox.subject,
    );
  }

  /** `closed` is given if the pull has been withdrawn. */
  #onMessage(message: NatsMessage, closed: Promise<unknown> | undefined): void {
    const wanted = closed === undefined;
    const code = message.headers?.code;
    if (code) {
      // Anything but an expiry may mean that the consumer is gone, which the next tick finds out.
      if (wanted) this.#pull = code === 408 ? undefined : 0;
      return this.wake();
    }
    const { api, scheduler } = this.topic.context;
    const lease = new Lease(message, this.#terms);
    const { delivery } = lease;
    if (wanted && --this.#wanted <= 0) this.#pull = undefined;
    const settled = delivery.offset === this.#settled?.offset && this.#settled;
    // The ack was lost, or a 2.9 server has sent a message that was given back a second time.
    if (settled && (delivery.count > 1 || delivery.sequence === settled.sequence + 1)) {
      api.publish(delivery.reply, "+ACK");
    } else if (closed || this.#lease) {
      scheduler.run(Promise.resolve(closed).then(() => lease.handBack(0)));
    } else {
      this.#lease = lease;
      this.position = delivery.offset;
      this.unread = this.behind(delivery) + 1;
      this.arrived(delivery.offset);
      if (lease.state === "counting") scheduler.run(lease.count()).then(() => this.wake());
    }
    this.wake();
  }

  failed({ spent = 0, error }: Entry): void {
    if (this.#lease && spent !== Infinity) Object.assign(this.#lease, { spent, error });
  }

  settled(): void {
    if (this.#lease === undefined) return;
    const delivery = this.#settled = this.#lease.delivery;
    this.#quick = realNow() - this.#lease.at < QUICK_MS;
    this.#lease = undefined;
    this.#confirmed = false;
    this.position = Math.max(this.position, delivery.offset + 1);
    this.topic.context.api.publish(delivery.reply, "+ACK");
    this.topic.released(this.log);
  }

  /** Each message is acknowledged as it is settled. */
  commit(): void {}

  /** The only uncommitted message is the one that is leased. */
  reread(): Entry | undefined {
    return this.#lease && this.entryOf(this.#lease.message, this.#lease.delivery);
  }

  sync(): Promise<unknown> | undefined {
    if (this.#confirmed) return undefined;
    const settled = this.#settled!;
    const confirm = async () => {
      const reply = await this.topic.context.api.request(settled.reply, "+ACK");
      if (reply && settled === this.#settled) this.#confirmed = true;
    };
    return confirm().catch(() => {});
  }

  /** Withdraws the pull, and gives back the message, to come again after `delay`. */
  handBack(delay: number): boolean {
    const { scheduler } = this.topic.context;
    const lease = this.#lease;
    const closed = this.#inbox?.close(
      lease === undefined && this.#pull !== undefined,
      () => this.#fetchInfo(),
    );
    this.#inbox = this.#pull = this.#lease = undefined;
    if (lease?.state === "taken") this.unread++;
    scheduler.run(Promise.resolve(closed).then(() => lease?.handBack(delay)));
    return true;
  }

  tick(now: number): void {
    const lease = this.#lease;
    if (lease?.state === "ready" && now - lease.at > SURPLUS_MS) {
      this.handBack(0);
      this.wake();
    } else if (lease?.state === "taken") {
      lease.renew(now);
    } else if (lease === undefined) {
      const overdue = now > (this.#pull ?? Infinity);
      if (overdue || this.subscriber.watched && this.position < this.end) {
        this.check(() => this.#probe(overdue));
      }
    }
  }

  /** Learns how far other members have come, or why a pull has not been answered. */
  async #probe(overdue: boolean): Promise<void> {
    await this.sync();
    // A server that is starting up can deny what it has.
    const info = await this.#fetchInfo() ??
      await this.topic.context.api.sleep(300).then(() => this.#fetchInfo());
    if (this.closed) return;
    if (info === undefined) {
      return void (await this.topic.refresh() && this.subscriber.deleted("group"));
    }
    this.observe(info);
    if (overdue) this.#pull = undefined;
    this.wake();
  }

  close(): void {
    const { scheduler } = this.topic.context;
    if (this.closed) return;
    this.closed = true;
    this.handBack(0);
    scheduler.run(Promise.resolve(this.sync()));
    scheduler.stop(this);
    this.log.cursors.delete(this);
  }
}
