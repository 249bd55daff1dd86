// A subscription outside a group has one reader, so the server pushes a window of messages ahead,
// and one ack covers all before it. The server deletes the consumer once no one listens on its
// inbox. Nothing is ever redelivered: if a message is lost on the way, which shows as a gap in the
// consumer's sequence numbers, a new consumer takes over from the same place.
//
// If the old consumer was gone by then, nothing held messages back for a while, and a purge that was
// decided in that time may still be on its way. So a message that was stored by then is read only
// after a check that nothing before it has been purged unread.

import { Ring } from "../../base/ring.ts";
import { show } from "../../base/show.ts";
import type { Entry } from "../../storage/entry.ts";
import type { Subscriber } from "../../storage/engine.ts";
import { randomToken } from "../../storage/ids.ts";
import type { NatsHeaders, NatsMessage, NatsSubscription } from "./client.ts";
import { ACK, NatsCursor } from "./cursor.ts";
import { consumerName, type DeliveryInfo, deliveryInfoOf, metadataOf } from "./format.ts";
import {
  type ConsumerInfo,
  consumerInfo,
  createConsumer,
  deleteConsumer,
  NANOS_PER_MS,
} from "./jetstream.ts";
import type { Partition } from "./partition.ts";
import { TICK_MS } from "./scheduler.ts";
import type { NatsTopic } from "./topic.ts";

/** How many unsettled messages are read ahead, if the order is by partition. */
const WINDOW = 1024;
const HEARTBEAT_MS = 1000;
/** The subscription fails after this many checks in a row that cannot rule out a lost message. */
const MAX_DOUBTS = 5;
/** How long the server keeps the consumer after its reader has gone. */
const INACTIVE_MS = 10_000;
const NEVER_MS = 10 * 365 * 86_400_000;
/** Takes the place of the sequence number once the consumer has to be replaced. */
const GAP = -1;

/** How many messages from the offset `since` on have come, to all cursors of one subscription. */
interface Tally {
  readonly since: number;
  count: number;
}

export class LoneCursor extends NatsCursor {
  readonly #tally: Tally;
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
  #silentTicks = 0;
  /** How many messages the server has yet to send. */
  #undelivered = 0;
  /** Nothing before this offset was missed. It is finite only after the consumer was lost. */
  #verified = Infinity;
  /** Where the partition ended once the consumer had been replaced. */
  #endAtRisk: number | undefined;
  /** How many checks in a row could not rule out a loss. */
  #doubts = 0;
  readonly #failures = new Map<number, Entry>();
  #window = WINDOW;
  #closed = false;

  constructor(topic: NatsTopic, log: Partition, subscriber: Subscriber, tally: Tally) {
    super(topic, log, subscriber);
    this.#tally = tally;
  }

  /** Creates a consumer that begins at `start`, in place of any earlier one. */
  async open(start: number): Promise<void> {
    const { context: { api, link, scheduler }, stream } = this.topic;
    const { skips, peeks, name, order } = this.subscriber;
    const consumer = consumerName(peeks ? "x" : skips ? "k" : "s", randomToken(), this.partition);
    const inbox = link.newInbox();
    this.#subscription?.unsubscribe();
    this.#subscription = link.subscribe(inbox, (message) => this.#onMessage(message));
    this.#received = Math.max(this.#received, start);
    this.#unacked = new Ring();
    this.#lastAck = undefined;
    this.#unconfirmedAck = undefined;
    this.#sequence = 0;
    const verified = this.#verified;
    this.#verified = Math.min(verified, this.#received);
    this.#endAtRisk = undefined;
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
      if (order === "partition") this.#window = info.config.max_ack_pending;
      // If the old consumer outlived the making of this one, no purge has missed both.
      const covered = this.#consumer === "" || await consumerInfo(api, stream.name, this.#consumer);
      if (covered && verified === Infinity) this.#verified = Infinity;
    } catch (error) {
      this.#subscription.unsubscribe();
      this.#sequence = GAP;
      if (this.#received <= this.#verified) this.#verified = verified;
      this.#deleteConsumer(consumer); // The server may have made it after all.
      throw error;
    }
    this.#deleteConsumer(this.#consumer);
    this.#consumer = consumer;
    this.#silentTicks = 0;
    if (this.#closed) return this.close();
    this.log.attach(this);
    scheduler.startTicking(this);
    this.wake();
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
    return this.log.queue.size > 0 || this.#unacked.size >= this.#window;
  }

  override get oldestAt(): number | undefined {
    if (this.#held.size === 0) return undefined;
    const { message, delivery } = this.#held.at(0);
    return metadataOf(message, delivery).timestamp;
  }

  override get failures(): Iterable<Entry> {
    return this.#failures.values();
  }

  pending(): boolean {
    return this.#read < this.#held.size && this.position < this.#verified;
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
    if (entry.spent !== undefined) this.#failures.set(entry.offset, entry);
    return entry;
  }

  settled({ offset }: Pick<Entry, "offset">): void {
    if (this.#failures.size > 0) this.#failures.delete(offset);
  }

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
    this.#silentTicks = 0;
    if (message.headers?.code) return this.#onStatus(message.reply, message.headers);
    const delivery = deliveryInfoOf(message.reply!);
    this.#sequence = delivery.sequence === this.#sequence + 1 ? delivery.sequence : GAP;
    if (this.#sequence === GAP) return;
    this.#unacked.push(delivery);
    if (this.subscriber.skips || delivery.offset < this.#received) this.#scheduleFlush();
    if (delivery.offset < this.#received) return;
    this.#held.push({ message, delivery });
    const passed = delivery.offset - this.#received;
    this.#received = delivery.offset + 1;
    // With several partitions, the offsets between may be another's.
    if (passed > 0 && this.subscriber.peeks && this.topic.partitions.length === 1) {
      this.listener?.skip(passed, this.position);
    }
    if (delivery.offset >= this.#tally.since) this.#tally.count++;
    this.#undelivered = this.countAfter(delivery);
    this.arrived(delivery.offset);
    this.wake();
  }

  /** A heartbeat, or a flow control request, which asks whether the connection keeps up. */
  #onStatus(reply: string | undefined, headers: NatsHeaders): void {
    const { link } = this.topic.context;
    const flowControl = reply || headers.get("Nats-Consumer-Stalled");
    if (flowControl) link.publish(flowControl);
    const lastSequence = headers.get("Nats-Last-Consumer");
    if (!lastSequence) return;
    // A server that crashes can forget an ack that it has confirmed.
    if (this.#lastAck) link.publish(this.#lastAck, ACK);
    if (Number(lastSequence) !== this.#sequence) this.#sequence = GAP;
  }

  /** The oldest offset that is still wanted. A subscriber that skips acks on arrival. */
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
    // The last verified message has to stay, to show that no purge has passed it.
    const hold = Math.min(this.#hold, this.#verified - 1);
    let newest: string | undefined;
    while (this.#unacked.size > 0 && this.#unacked.at(0).offset < hold) {
      newest = this.#unacked.shift().reply;
    }
    if (newest === undefined && this.#ackRequest) return this.#ackRequest;
    const ack = newest ?? this.#unconfirmedAck;
    if (ack === undefined) return undefined;
    this.#lastAck = ack;
    this.#unconfirmedAck = ack;
    const request = this.confirm(ack).then((confirmed) => {
      if (confirmed && this.#unconfirmedAck === ack) this.#unconfirmedAck = undefined;
      if (this.#ackRequest === request) this.#ackRequest = undefined;
    });
    this.#ackRequest = request;
    return request;
  }

  tick(): void {
    if (this.#unconfirmedAck !== undefined) this.flushAcks();
    if (this.subscriber.skips && this.#held.size > 0) this.#scheduleFlush();
    if (this.#sequence === GAP || ++this.#silentTicks * TICK_MS > 3 * HEARTBEAT_MS) {
      this.runCheck(() => this.#recover());
    } else if (this.#verified !== Infinity) {
      this.runCheck(() => this.#verify());
    }
  }

  /** After a gap or a silence, replaces the consumer unless all that it sent has come. */
  async #recover(): Promise<void> {
    const { context: { api }, stream } = this.topic;
    const info = await consumerInfo(api, stream.name, this.#consumer);
    this.#silentTicks = 0;
    if (this.#closed || info?.delivered.consumer_seq === this.#sequence) return;
    if (await this.topic.refresh() && !this.#closed) await this.open(this.#hold);
  }

  /** Lets what has come be read, or fails if a purge may have taken something before it. */
  async #verify(): Promise<void> {
    const { stream, name } = this.topic;
    const received = this.#received;
    const { since, count } = this.#tally;
    const state = await this.topic.refresh();
    if (state === undefined) return;
    this.#endAtRisk ??= await stream.endOf(state, this.partition) ?? 0;
    const start = await stream.startOf(state, this.partition) ?? state.end;
    if (this.#closed) return;
    // If the subscription has had every offset from `since` on, in any partition, none is missing.
    const hasAll = this.#verified >= since && since + count === state.end;
    if (hasAll || start <= this.#verified) {
      this.#doubts = 0;
      this.#verified = received < this.#endAtRisk ? received : Infinity;
      this.#scheduleFlush();
      return this.wake();
    }
    // What is on its way to another partition may yet make the count complete.
    if (++this.#doubts < MAX_DOUBTS) return;
    this.subscriber.fail(
      new Error(
        `Cannot go on reading ${show(name)}: the subscription was out of touch with NATS ` +
          `for over ${INACTIVE_MS / 1000} s, and may have missed messages. ` +
          'A "group" keeps its place for good',
      ),
    );
  }

  #deleteConsumer(consumer: string): void {
    const { context: { api, scheduler }, stream } = this.topic;
    if (consumer === "") return;
    const work = () => deleteConsumer(api, stream.name, consumer);
    // A sweep waits for the work under this key, so that it does not count the consumer.
    scheduler.run(scheduler.inOrder(`consumers ${stream.name}`, work));
  }

  close(): void {
    this.#closed = true;
    this.#subscription?.unsubscribe();
    this.log.detach(this);
    this.topic.context.scheduler.stopTicking(this);
    this.#deleteConsumer(this.#consumer);
    this.#consumer = "";
    this.topic.released(this.log);
  }
}
