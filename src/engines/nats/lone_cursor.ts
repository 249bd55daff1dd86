// A subscription outside a group has one owner, so the server pushes a window of messages ahead
// and one ack covers all before it. The consumer dies with its owner's interest. Nothing is ever
// redelivered: after a gap in the sequence, a new consumer takes over from the same place.

import { Ring } from "../../base/ring.ts";
import { show } from "../../base/show.ts";
import type { Entry } from "../../storage/entry.ts";
import { randomToken } from "../../storage/ids.ts";
import type { NatsMessage, NatsSubscription } from "./client.ts";
import { realNow } from "./clock.ts";
import { NatsCursor } from "./cursor.ts";
import { consumerName, type DeliveryInfo, deliveryInfoOf } from "./format.ts";
import {
  type ConsumerInfo,
  consumerInfo,
  createConsumer,
  deleteConsumer,
  NANOS_PER_MS,
} from "./jetstream.ts";
import type { StreamState } from "./stream.ts";

/** How many unsettled messages are read ahead, in partition order. */
const WINDOW = 1024;
const HEARTBEAT_MS = 1000;
/** How long the server keeps the consumer after its owner has gone. */
const ABSENCE_MS = 10_000;
const NEVER_MS = 10 * 365 * 86_400_000;

export class LoneCursor extends NatsCursor {
  consumer = "";
  #subscription: NatsSubscription | undefined;
  /** From the oldest that is not released. The first `#read` have been read. */
  readonly #held = new Ring<{ message: NatsMessage; delivery: DeliveryInfo }>();
  #read = 0;
  /** What the current consumer has delivered, and is not acknowledged. */
  #unacked = new Ring<DeliveryInfo>();
  /** The ack that the server has not confirmed, and the request that last carried it. */
  #ack: string | undefined;
  #acking: Promise<unknown> | undefined;
  #lastAck: string | undefined;
  #planned = false;
  /** Everything before this has come. */
  #received = 0;
  /** The consumer's last sequence number, or -1 after a gap. */
  #sequence = 0;
  #heardAt = 0;
  /** Messages that the server has yet to send. */
  #undelivered = 0;

  async open(start: number): Promise<void> {
    const { context: { api, scheduler }, stream } = this.topic;
    const { skips, name, order } = this.subscriber;
    const consumer = consumerName(skips ? "k" : "s", randomToken(), this.partition);
    const inbox = api.newInbox();
    this.#subscription?.unsubscribe();
    this.#subscription = api.subscribe(inbox, (message) => this.#onMessage(message));
    this.#received = Math.max(this.#received, start);
    this.#unacked = new Ring();
    this.#ack = this.#lastAck = undefined;
    this.#sequence = 0;
    try {
      const info = await createConsumer(api, stream.name, consumer, {
        description: JSON.stringify(name),
        filter_subject: this.log.subject,
        deliver_subject: inbox,
        deliver_policy: "by_start_sequence",
        opt_start_seq: start + 1,
        ack_policy: "all",
        ack_wait: NEVER_MS * NANOS_PER_MS,
        max_ack_pending: order === "key" ? -1 : WINDOW,
        flow_control: true,
        idle_heartbeat: HEARTBEAT_MS * NANOS_PER_MS,
        inactive_threshold: ABSENCE_MS * NANOS_PER_MS,
      });
      if (this.#sequence === 0) this.observe(info);
    } catch (error) {
      this.#subscription.unsubscribe();
      this.#sequence = -1;
      throw error;
    }
    this.#drop();
    this.consumer = consumer;
    this.#heardAt = realNow();
    if (this.closed) return this.close();
    this.log.cursors.add(this);
    scheduler.start(this);
  }

  get position(): number {
    return this.#read < this.#held.size
      ? this.#held.at(this.#read).delivery.offset
      : this.#received;
  }

  get unread(): number {
    return this.#held.size - this.#read + this.#undelivered;
  }

  get urgent(): boolean {
    return this.log.queue.size > 0 || this.#unacked.size >= WINDOW;
  }

  pending(): boolean {
    return this.#read < this.#held.size;
  }

  next(limit: number): Entry | undefined {
    if (!this.pending() || this.isPastLimit(this.position, limit)) return undefined;
    const { message, delivery } = this.#held.at(this.#read++);
    return this.entryOf(message, delivery);
  }

  reread(offset: number): Entry {
    let low = 0;
    let high = this.#read - 1;
    while (low < high) {
      const middle = (low + high) >>> 1;
      if (this.#held.at(middle).delivery.offset < offset) low = middle + 1;
      else high = middle;
    }
    const { message, delivery } = this.#held.at(low);
    return this.entryOf(message, delivery);
  }

  // Its attempts end with the process, and no other broker could take over.
  failed(): void {}
  settled(): void {}

  handBack(): boolean {
    return false;
  }

  commit(hold: number): void {
    const read = this.#read;
    while (this.#read > 0 && this.#held.at(0).delivery.offset < hold) {
      this.#held.shift(), this.#read--;
    }
    if (this.#read < read && !this.subscriber.skips) this.#plan(), this.topic.released(this.log);
  }

  expect(offset: number): void {
    this.#undelivered = this.including(offset, this.#undelivered, this.#received);
  }

  observe(info: ConsumerInfo): void {
    this.#undelivered = Math.max(
      0,
      info.num_pending + info.delivered.consumer_seq - this.#sequence,
    );
  }

  #onMessage(message: NatsMessage): void {
    const { reply, headers } = message;
    this.#heardAt = realNow();
    if (headers?.code) {
      // A heartbeat, or a request to confirm that the connection keeps up.
      const confirm = reply || headers.get("Nats-Consumer-Stalled");
      if (confirm) this.topic.context.api.publish(confirm);
      const last = headers.get("Nats-Last-Consumer");
      // A server that crashes can forget an ack that it has confirmed.
      if (last && this.#lastAck) this.topic.context.api.publish(this.#lastAck, "+ACK");
      if (last && Number(last) !== this.#sequence) this.#sequence = -1;
      return;
    }
    const delivery = deliveryInfoOf(reply!);
    this.#sequence = delivery.sequence === this.#sequence + 1 ? delivery.sequence : -1;
    if (this.#sequence < 0) return;
    this.#unacked.push(delivery);
    if (this.subscriber.skips || delivery.offset < this.#received) this.#plan();
    if (delivery.offset < this.#received) return;
    this.#held.push({ message, delivery });
    this.#received = delivery.offset + 1;
    this.#undelivered = this.behind(delivery);
    this.arrived(delivery.offset);
    this.wake();
  }

  /** What the server has to keep. One that skips needs nothing that has come. */
  get #hold(): number {
    return this.#held.size > 0 && !this.subscriber.skips
      ? this.#held.at(0).delivery.offset
      : this.#received;
  }

  /** Acks share a turn, and a reader that does no I/O has that turn to avoid being skipped. */
  #plan(): void {
    if (this.#planned) return;
    this.#planned = true;
    this.topic.context.host.nextTurn().then((cut) => {
      this.#planned = false;
      if (this.closed) return;
      if (this.subscriber.skips) this.#shed(cut ? 2 : 1);
      this.sync();
    });
  }

  #shed(slack: number): void {
    const { capacity, retainMessages } = this.topic.config;
    const excess = this.#held.size - (capacity + retainMessages) * slack;
    if (excess <= 0 || this.listener === undefined) return;
    const unread = Math.max(0, excess - this.#read);
    this.#read += unread;
    this.listener.skip(unread, this.#held.at(excess).delivery.offset);
  }

  sync(): Promise<unknown> | undefined {
    const { api } = this.topic.context;
    const [unacked, hold] = [this.#unacked, this.#hold];
    let ack: string | undefined;
    while (unacked.size > 0 && unacked.at(0).offset < hold) ack = unacked.shift().reply;
    if (ack === undefined && this.#acking) return this.#acking;
    ack = this.#ack = ack ?? this.#ack;
    if (ack === undefined) return undefined;
    this.#lastAck = ack;
    const confirmed = async () => await api.request(ack, "+ACK");
    const acking = this.#acking = confirmed().catch(() => {}).then((reply) => {
      if (reply && !reply.headers?.code && this.#ack === ack) this.#ack = undefined;
      if (this.#acking === acking) this.#acking = undefined;
    });
    return acking;
  }

  tick(now: number): void {
    if (this.#ack !== undefined) this.sync();
    if (this.subscriber.skips && this.#held.size > 0) this.#plan();
    if (this.#sequence < 0 || now - this.#heardAt > 3 * HEARTBEAT_MS) {
      this.check(() => this.#recover());
    }
  }

  async #recover(): Promise<void> {
    const { context: { api }, stream, name } = this.topic;
    const info = await consumerInfo(api, stream.name, this.consumer);
    this.#heardAt = realNow();
    if (this.closed || info?.delivered.consumer_seq === this.#sequence) return;
    const state = await this.topic.refresh();
    if (state === undefined || this.closed) return;
    if (info || await this.#intact(state)) return await this.open(this.#hold);
    this.subscriber.fail(
      new Error(
        `Cannot go on reading ${show(name)}: the subscription was out of touch with NATS ` +
          `for over ${ABSENCE_MS / 1000} s, and may have missed messages. ` +
          'A "group" keeps its place for good',
      ),
    );
  }

  /** Whether the partition is sure to have all that has not come. */
  async #intact(state: StreamState): Promise<boolean> {
    const start = await this.topic.stream.startOf(state, this.partition) ?? state.end;
    return start <= this.#received;
  }

  #drop(): void {
    const { context: { api, scheduler }, stream } = this.topic;
    const { consumer } = this;
    if (consumer === "") return;
    this.consumer = "";
    scheduler.run(
      scheduler.inOrder(`leave ${stream.name}`, () => deleteConsumer(api, stream.name, consumer)),
    );
  }

  close(): void {
    this.closed = true;
    this.#subscription?.unsubscribe();
    this.log.cursors.delete(this);
    this.topic.context.scheduler.stop(this);
    this.#drop();
    this.topic.released(this.log);
  }
}
