// The consumer of a group in partition order has one message out at a time, which is what keeps
// order across processes. The message is retried here, as on any engine, while the server is told
// that work is in progress.

import { type Entry, type Stub, UNDECODABLE } from "../../storage/entry.ts";
import type { NatsMessage } from "./client.ts";
import { realNow } from "../clock/clock.ts";
import { ACK } from "./cursor.ts";
import { type DeliveryInfo, deliveryInfoOf } from "./format.ts";
import { GroupCursor, MAX_READY_MS } from "./group_cursor.ts";
import { type ConsumerInfo, floorOf, lagOf } from "./jetstream.ts";
import { Lease } from "./lease.ts";
import { TICK_MS } from "./scheduler.ts";
import { deliversUnreplicated } from "./stream.ts";

/** After an ack this quick, a pull asks for many messages, so that each ack brings the next. */
const QUICK_MS = 1;
const QUICK_BATCH = 256;

export class OrderedCursor extends GroupCursor {
  #position = 0;
  #unread = 0;
  /** Whether the last message was settled as soon as it came. */
  #quick = false;
  #lease: Lease | undefined;
  /** The lease's entry as it last failed. */
  #failure: Entry | undefined;
  /** A delivery that becomes the lease only if the server stands by it. */
  #unverified: Lease | undefined;
  /** The last message that was settled here, and whether the server is known to have the ack. */
  #lastSettled: DeliveryInfo | undefined;
  #ackConfirmed = true;
  #confirming: Promise<unknown> | undefined;

  /** Everything before this is settled, by whichever member. */
  get position(): number {
    return this.#position;
  }

  get unread(): number {
    return this.#unread;
  }

  override get failures(): Entry[] {
    return this.#failure ? [this.#failure] : [];
  }

  /** How many messages a member has in hand here: one or none. */
  get #taken(): number {
    return this.#lease?.state === "taken" ? 1 : 0;
  }

  override start(info: ConsumerInfo): void {
    this.update(info);
    super.start(info);
  }

  update(info: ConsumerInfo): void {
    this.configure(info);
    const floor = floorOf(info);
    const missesLastAck = floor < this.#position && lagOf(info) > 0 && !this.#ackConfirmed;
    if (missesLastAck) return;
    this.#unread = Math.max(0, lagOf(info) - this.#taken);
    if (floor <= this.#position) return;
    if (this.#lease) return this.#lease.lose(); // A member that had it before has settled it.
    this.#position = floor;
    this.wake();
  }

  published(offset: number): void {
    this.#unread = this.countWith(offset, this.#unread, this.#position + this.#taken);
  }

  pending(): boolean {
    return this.#lease ? this.#lease.state === "ready" : !this.pull.open && !this.#unverified;
  }

  next(): Entry | Stub | undefined {
    if (!this.mayRead || !this.pending() || this.isPastFrozenEnd(this.#position)) return undefined;
    const now = realNow();
    if (this.#lease?.isStale(now)) this.handBack(0);
    const lease = this.#lease;
    if (lease === undefined) {
      this.pull.send(this.#quick ? QUICK_BATCH : 1);
      return undefined;
    }
    this.#unread = Math.max(0, this.#unread - 1);
    const entry = lease.take(this.entryOf(lease.message, lease.delivery), now);
    return entry.backoff ? this.#stubOf(entry, lease) : entry;
  }

  /**
   * By the time of its next attempt, another member may have the message, or be past it. If one may
   * have had it before, that one's ack can come late, so the server is asked first. On an older
   * cluster, a new leader may count a repeat as the first delivery.
   */
  #stubOf(entry: Entry, lease: Lease): Stub {
    const { offset, key, backoff, spent = 0 } = entry;
    let checked = lease.delivery.count === 1 && !deliversUnreplicated(this.topic.state!);
    let checking: Promise<unknown> | undefined;
    const check = () => this.topic.context.scheduler.run(this.#check()).then(() => checked = true);
    return {
      offset,
      key,
      backoff,
      spent,
      prepare: () => checked ? undefined : checking ??= check(),
      load: () => lease.lost ? void this.listener!.rest() : { ...entry, spent },
    };
  }

  protected onMessage(
    message: NatsMessage,
    sentBy: number,
    closing: Promise<unknown> | undefined,
  ): void {
    const delivery = deliveryInfoOf(message.reply!);
    const lease = new Lease(this, message, delivery, sentBy);
    if (this.#repeatsLastSettled(delivery)) {
      this.#lastSettled = delivery;
      this.#ackConfirmed = false;
      this.flushAcks();
    } else if (closing || this.#lease) {
      // If the server has only sent again what is in hand, to hand it back would start it twice.
      const inHand = this.#lease?.delivery.offset === delivery.offset && !this.#lease.lost;
      if (!inHand) this.#handBackAfter(closing, lease, 0);
    } else if (delivery.offset < this.#position || deliversUnreplicated(this.topic.state!)) {
      // One that is behind is stale, or of a consumer that was made again. Only the server knows.
      this.#unverified = lease;
      this.topic.context.scheduler.run(this.#verify(lease)).then(() => {
        if (this.#unverified === lease) this.#unverified = undefined;
        this.wake();
      });
    } else {
      this.#hold(lease);
    }
    this.wake();
  }

  #hold(lease: Lease): void {
    const { delivery } = lease;
    this.#lease = lease;
    this.#unverified = undefined;
    this.#position = delivery.offset;
    this.#unread = this.countAfter(delivery) + 1;
    this.#ackConfirmed ||= delivery.offset > this.#lastSettled!.offset;
    this.arrived(delivery.offset);
    if (lease.state === "loading") {
      // Reading its attempts can take seconds, in which an earlier member's ack may come through.
      this.topic.context.scheduler.run(lease.prepare(() => this.#check())).then(() => this.wake());
    }
  }

  /**
   * Makes a delivery the lease once the consumer's state, which its replicas agree on, includes it.
   * No later leader can then go back to an earlier message. Acks one that the group is past, such
   * as a node may send after a freeze. If neither happens in time, the ack wait brings it back.
   */
  async #verify(lease: Lease): Promise<void> {
    const { link } = this.topic.context;
    const { offset, reply } = lease.delivery;
    for (let delay = 0; !lease.isStale(realNow()); delay = Math.min(2 * delay + 1, TICK_MS)) {
      const info = await this.pull.fetchInfo();
      if (info === undefined || this.#unverified !== lease) return;
      if (floorOf(info) > offset) return link.publish(reply, ACK);
      if (info.delivered.stream_seq > offset) return this.#hold(lease);
      if (delay > 0) await link.sleep(delay);
    }
  }

  /** It does if the ack was lost, or if a 2.9 server sends a handed-back message twice. */
  #repeatsLastSettled({ offset, count, sequence }: DeliveryInfo): boolean {
    const settled = this.#lastSettled;
    return offset === settled?.offset && (count > 1 || sequence === settled.sequence + 1);
  }

  failed(entry: Entry): Entry | Stub {
    const lease = this.#lease;
    if (lease === undefined || entry.spent === UNDECODABLE) return entry;
    this.#failure = entry.spent === undefined ? undefined : entry;
    lease.failed(entry);
    lease.saveFailure();
    return this.#stubOf(entry, lease);
  }

  settled(): void {
    if (this.#lease === undefined) return;
    const { delivery, readyAt } = this.#lease;
    this.#lease.settled();
    this.#lease = this.#failure = undefined;
    this.#lastSettled = delivery;
    this.#ackConfirmed = false;
    this.#position = Math.max(this.#position, delivery.offset + 1);
    this.topic.context.link.publish(delivery.reply, ACK);
    this.#quick = realNow() - readyAt < QUICK_MS;
    this.topic.released(this.log);
  }

  flushAcks(): Promise<unknown> | undefined {
    if (this.#ackConfirmed) return undefined;
    const delivery = this.#lastSettled!;
    return this.confirm(delivery.reply).then((confirmed) => {
      if (confirmed && delivery === this.#lastSettled) this.#ackConfirmed = true;
    });
  }

  /** Withdraws the pull, and hands back the message, to be delivered again after `delay`. */
  handBack(delay: number): boolean {
    const lease = this.#lease ?? this.#unverified;
    const closing = this.pull.withdraw(lease === undefined ? 1 : 0);
    this.#unread += this.#taken;
    this.#lease = this.#unverified = this.#failure = undefined;
    this.#handBackAfter(closing, lease, delay);
    return true;
  }

  protected letGo(): void {
    this.handBack(0);
  }

  /** Waits for the inbox to close, so that the withdrawn pull does not get the message again. */
  #handBackAfter(
    closing: Promise<unknown> | undefined,
    lease: Lease | undefined,
    delay: number,
  ): void {
    this.track(Promise.resolve(closing).then(() => lease?.handBack(delay)));
  }

  tick(now: number): void {
    this.catchUpIfReconnected();
    const lease = this.#lease;
    if (lease === undefined) {
      // A lost ack would hold the partition up for the ack wait, and then repeat the message.
      this.#confirming ??= this.flushAcks()?.then(() => this.#confirming = undefined);
      const awaited = this.subscriber.watched && this.#position < this.end;
      if (awaited || this.pull.failed(now)) this.runCheck(() => this.#check(this.pull.failed(now)));
    } else if (lease.state === "ready") {
      if (now - lease.readyAt <= MAX_READY_MS) return;
      this.handBack(0);
      this.wake();
    } else {
      lease.renew(now);
      if (lease.state === "taken" && lease.lost) this.listener!.rest();
    }
  }

  /** Learns how far other members have come, or why a pull has failed. */
  async #check(pullFailed = false): Promise<void> {
    const info = await this.fetchInfo();
    if (info === undefined) return;
    this.update(info);
    if (pullFailed) this.pull.retry();
    this.wake();
  }
}
