// A subscription outside a group has one reader, so the server pushes a window of messages ahead,
// and one ack covers all before it. The server deletes the consumer once no one listens on its
// inbox. Nothing is ever redelivered: if a message is lost on the way, which shows as a gap in the
// consumer's sequence numbers, a new consumer takes over from the same place.

import { Ring } from "../../base/ring.ts";
import { show } from "../../base/show.ts";
import type { Entry } from "../../storage/entry.ts";
import { randomToken } from "../../storage/ids.ts";
import type { NatsHeaders, NatsMessage, NatsSubscription } from "./client.ts";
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

/** How many unsettled messages are read ahead, if the order is by partition. */
const WINDOW = 1024;
const HEARTBEAT_MS = 1000;
/** How long the server keeps the consumer after its reader has gone. */
const INACTIVE_MS = 10_000;
const NEVER_MS = 10 * 365 * 86_400_000;
/** Takes the place of the sequence number once the consumer has to be replaced. */
const GAP = -1;

export class LoneCursor extends NatsCursor {
  /** Empty while there is none. */
  #consumer = "";
  #subscription: NatsSubscription | undefined;
  /** The messages that have come and are not committed. The first `#read` have been read. */
  readonly #held = new Ring<{ message: NatsMessage; delivery: DeliveryInfo }>();
  #read = 0;
  /** What the current consumer has delivered, and is not acknowledged. */
  #unacked = new Ring<DeliveryInfo>();
  /** The subject of the newest ack, and the same again for as long as it is not confirmed. */
  #lastAck: string | undefined;
  #unconfirmedAck: string | undefined;
  /** The request that last carried an ack, while it is under way. */
  #ackRequest: Promise<unknown> | undefined;
  #flushScheduled = false;
  /** Everything before this offset has come. */
  #received = 0;
  /** The consumer's last sequence number, or `GAP`. */
  #sequence = 0;
  #heardAt = 0;
  /** How many messages the server has yet to send. */
  #undelivered = 0;
  #closed = false;

  /** Creates a consumer that begins at `start`, in place of any earlier one. */
  async open(start: number): Promise<void> {
    const { context: { api, scheduler }, stream } = this.topic;
    const { skips, name, order } = this.subscriber;
    const consumer = consumerName(skips ? "k" : "s", randomToken(), this.partition);
    const inbox = api.newInbox();
    this.#subscription?.unsubscribe();
    this.#subscription = api.subscribe(inbox, (message) => this.#onMessage(message));
    this.#received = Math.max(this.#received, start);
    this.#unacked = new Ring();
    this.#lastAck = undefined;
    this.#unconfirmedAck = undefined;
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
        max_ack_pending: order === "partition" ? WINDOW : -1,
        flow_control: true,
        idle_heartbeat: HEARTBEAT_MS * NANOS_PER_MS,
        inactive_threshold: INACTIVE_MS * NANOS_PER_MS,
      });
      if (this.#sequence === 0) this.update(info);
    } catch (error) {
      this.#subscription.unsubscribe();
      this.#sequence = GAP;
      throw error;
    }
    this.#deleteConsumer();
    this.#consumer = consumer;
    this.#heardAt = realNow();
    if (this.#closed) return this.close();
    this.log.attach(this);
    scheduler.startTicking(this);
  }

  get consumer(): string {
    return this.#consumer;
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

  next(): Entry | undefined {
    if (!this.pending() || this.isPastFrozenEnd(this.position)) return undefined;
    const { message, delivery } = this.#held.at(this.#read);
    this.#read++;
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

  // Attempts are not stored and nothing is handed back, since no other broker could take over.
  failed(entry: Entry): Entry {
    return entry;
  }

  settled(): void {}

  handBack(): boolean {
    return false;
  }

  commit(offset: number): void {
    const read = this.#read;
    while (this.#read > 0 && this.#held.at(0).delivery.offset < offset) {
      this.#held.shift();
      this.#read--;
    }
    if (this.#read === read || this.subscriber.skips) return;
    this.#scheduleFlush();
    this.topic.released(this.log);
  }

  published(offset: number): void {
    this.#undelivered = this.countWith(offset, this.#undelivered, this.#received);
  }

  update(info: ConsumerInfo): void {
    this.#undelivered = Math.max(
      0,
      info.num_pending + info.delivered.consumer_seq - this.#sequence,
    );
  }

  #onMessage(message: NatsMessage): void {
    this.#heardAt = realNow();
    if (message.headers?.code) return this.#onStatus(message.reply, message.headers);
    const delivery = deliveryInfoOf(message.reply!);
    this.#sequence = delivery.sequence === this.#sequence + 1 ? delivery.sequence : GAP;
    if (this.#sequence === GAP) return;
    this.#unacked.push(delivery);
    if (this.subscriber.skips || delivery.offset < this.#received) this.#scheduleFlush();
    if (delivery.offset < this.#received) return;
    this.#held.push({ message, delivery });
    this.#received = delivery.offset + 1;
    this.#undelivered = this.countAfter(delivery);
    this.arrived(delivery.offset);
    this.wake();
  }

  /** A heartbeat, or a flow control request, which asks whether the connection keeps up. */
  #onStatus(reply: string | undefined, headers: NatsHeaders): void {
    const { api } = this.topic.context;
    const flowControl = reply || headers.get("Nats-Consumer-Stalled");
    if (flowControl) api.publish(flowControl);
    const lastSequence = headers.get("Nats-Last-Consumer");
    if (!lastSequence) return;
    // A server that crashes can forget an ack that it has confirmed.
    if (this.#lastAck) api.publish(this.#lastAck, "+ACK");
    if (Number(lastSequence) !== this.#sequence) this.#sequence = GAP;
  }

  /** The oldest offset that the server has to keep. A subscriber that skips acks on arrival. */
  get #hold(): number {
    return this.#held.size > 0 && !this.subscriber.skips
      ? this.#held.at(0).delivery.offset
      : this.#received;
  }

  /**
   * Acknowledges on the event loop's next turn, so that one ack covers many messages. By then a
   * reader that does no I/O has caught up and is not skipped. If delivery was paused for that turn
   * it may not have, so it is allowed twice the backlog.
   */
  #scheduleFlush(): void {
    if (this.#flushScheduled) return;
    this.#flushScheduled = true;
    this.topic.context.host.nextTurn().then((paused) => {
      this.#flushScheduled = false;
      if (this.#closed) return;
      if (this.subscriber.skips) this.#skipOverflow(paused ? 2 : 1);
      this.flushAcks();
    });
  }

  /** Skips the oldest messages, if it holds more than `factor` times what a partition may. */
  #skipOverflow(factor: number): void {
    const { capacity, retainMessages } = this.topic.config;
    const excess = this.#held.size - (capacity + retainMessages) * factor;
    if (excess <= 0 || this.listener === undefined) return;
    const unread = Math.max(0, excess - this.#read);
    this.#read += unread;
    this.listener.skip(unread, this.#held.at(excess).delivery.offset);
  }

  flushAcks(): Promise<unknown> | undefined {
    const hold = this.#hold;
    let newest: string | undefined;
    while (this.#unacked.size > 0 && this.#unacked.at(0).offset < hold) {
      newest = this.#unacked.shift().reply;
    }
    if (newest === undefined && this.#ackRequest) return this.#ackRequest;
    const ack = newest ?? this.#unconfirmedAck;
    if (ack === undefined) return undefined;
    this.#lastAck = ack;
    this.#unconfirmedAck = ack;
    const request = this.requestAck(ack).then((reply) => {
      const confirmed = reply !== undefined && !reply.headers?.code;
      if (confirmed && this.#unconfirmedAck === ack) this.#unconfirmedAck = undefined;
      if (this.#ackRequest === request) this.#ackRequest = undefined;
    });
    this.#ackRequest = request;
    return request;
  }

  tick(now: number): void {
    if (this.#unconfirmedAck !== undefined) this.flushAcks();
    if (this.subscriber.skips && this.#held.size > 0) this.#scheduleFlush();
    if (this.#sequence === GAP || now - this.#heardAt > 3 * HEARTBEAT_MS) {
      this.runCheck(() => this.#recover());
    }
  }

  /** After a gap or a silence, replaces the consumer unless all that it sent has come. */
  async #recover(): Promise<void> {
    const { context: { api }, stream, name } = this.topic;
    const info = await consumerInfo(api, stream.name, this.#consumer);
    this.#heardAt = realNow();
    if (this.#closed || info?.delivered.consumer_seq === this.#sequence) return;
    const state = await this.topic.refresh();
    if (state === undefined || this.#closed) return;
    if (info || await this.#missedNothing(state)) return await this.open(this.#hold);
    this.subscriber.fail(
      new Error(
        `Cannot go on reading ${show(name)}: the subscription was out of touch with NATS ` +
          `for over ${INACTIVE_MS / 1000} s, and may have missed messages. ` +
          'A "group" keeps its place for good',
      ),
    );
  }

  /** Whether the partition is sure to still hold every message that has not come yet. */
  async #missedNothing(state: StreamState): Promise<boolean> {
    const start = await this.topic.stream.startOf(state, this.partition) ?? state.end;
    return start <= this.#received;
  }

  #deleteConsumer(): void {
    const { context: { api, scheduler }, stream } = this.topic;
    const consumer = this.#consumer;
    if (consumer === "") return;
    this.#consumer = "";
    const work = () => deleteConsumer(api, stream.name, consumer);
    // A sweep waits for the work under this key, so that it does not count the consumer.
    scheduler.run(scheduler.inOrder(`consumers ${stream.name}`, work));
  }

  close(): void {
    this.#closed = true;
    this.#subscription?.unsubscribe();
    this.log.detach(this);
    this.topic.context.scheduler.stopTicking(this);
    this.#deleteConsumer();
    this.topic.released(this.log);
  }
}
