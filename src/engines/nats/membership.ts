// This broker's part in one group. It makes the broker known to others, and keeps its subscribers in
// step with the group's record: whether that is paused, and where it was last moved.
//
// A broker records itself before it reads the group's record, and one that changes that record asks
// for the brokers afterwards. So at least one of the two sees the other.

import type { Cancel } from "../../base/queue.ts";
import type { Subscriber } from "../../storage/engine.ts";
import { randomToken } from "../../storage/ids.ts";
import { textOf } from "../codec/codec.ts";
import { brokerKey, countBrokers, HAS_MEMBERS, SYNC } from "./brokers.ts";
import type { NatsSubscription } from "./client.ts";
import { startBackgroundTimer } from "../clock/clock.ts";
import { groupConsumerName, mapFew } from "./consumers.ts";
import type { NatsContext } from "./context.ts";
import { Refused } from "./errors.ts";
import type { GroupCursor } from "./group_cursor.ts";
import { changeGroup, type GroupRecord, readGroup } from "./groups.ts";
import { type ConsumerInfo, consumerInfo } from "./jetstream.ts";
import { OrderedCursor } from "./ordered_cursor.ts";
import type { NatsTopic } from "./topic.ts";
import { UnorderedCursor } from "./unordered_cursor.ts";

/** How often it reads the record unasked, in case it has been taken for gone. */
const RESYNC_MS = 30_000;
const RETRY_MS = 500;

/** The group's reading of one topic. */
interface Reading {
  readonly topic: NatsTopic;
  subscriber: Subscriber;
  /** The token of the seek that its cursors come after. */
  seek: string | undefined;
  /** Empty until the consumers are known to be of that seek. */
  cursors: GroupCursor[];
  /** They hold unless there has been a seek. */
  consumersAtJoin: ConsumerInfo[] | undefined;
}

/** The token of the last seek. That the group is gone, or has lost the topic, changes nothing here. */
function seekOf(record: GroupRecord | undefined, { topic, seek }: Reading): string | undefined {
  return record?.seeks?.find(([name]) => name === topic.name)?.[1] ?? seek;
}

export class Membership {
  readonly inbox: string;
  readonly #context: NatsContext;
  readonly #group: string;
  readonly #key: string;
  readonly #subscription: NatsSubscription;
  readonly #readings = new Set<Reading>();
  /** The sequence number of its own record, once that is stored. */
  #recordSeq: number | undefined;
  /** The client's session when it last read the group's record. */
  #session: string | undefined;
  #runningSync: Promise<unknown> | undefined;
  #queuedSync: Promise<void> | undefined;
  /** Whether it is catching up in the background, or is about to try that again. */
  #catchingUp = false;
  #timer: Cancel | undefined;

  private constructor(context: NatsContext, group: string) {
    const { link, scheduler } = context;
    this.inbox = link.newInbox();
    this.#context = context;
    this.#group = group;
    this.#key = brokerKey(group, randomToken());
    this.#subscription = link.subscribe(this.inbox, ({ data, reply }) => {
      if (reply) scheduler.run(this.#answer(data, reply));
    });
  }

  /** Attaches cursors for a group's `consumers` on `topic`, and resolves once they are. */
  static async join(
    topic: NatsTopic,
    subscriber: Subscriber,
    consumers: ConsumerInfo[],
  ): Promise<void> {
    const { context } = topic;
    const { name } = subscriber.group!;
    let membership = context.memberships.get(name);
    if (membership === undefined) {
      membership = new Membership(context, name);
      context.memberships.set(name, membership);
      membership.#catchUpAfter(RESYNC_MS);
      countBrokers(context, name).catch(() => {}); // It removes what crashes have left.
    }
    const reading = { topic, subscriber, seek: undefined, cursors: [], consumersAtJoin: consumers };
    membership.#readings.add(reading);
    await membership.attach();
    if (membership.#recordSeq === undefined) membership.#catchUpAfter(RETRY_MS);
  }

  leave(subscriber: Subscriber): void {
    const reading = [...this.#readings].find((reading) => reading.subscriber === subscriber);
    if (reading === undefined) return;
    this.#readings.delete(reading);
    if (this.#readings.size > 0) return;
    const { memberships, scheduler } = this.#context;
    memberships.delete(this.#group);
    this.#timer?.cancel();
    this.#subscription.unsubscribe();
    scheduler.run(this.#removeRecord().catch(() => {})); // The next broker to ask would do it too.
  }

  async #removeRecord(): Promise<void> {
    await this.#runningSync;
    if (this.#recordSeq !== undefined) await this.#context.records.delete(this.#recordSeq);
  }

  async #answer(request: Uint8Array, reply: string): Promise<void> {
    if (textOf(request) === SYNC) await this.sync();
    const hasMembers = [...this.#readings].some(({ subscriber }) => subscriber.hasMembers);
    this.#context.link.publish(reply, hasMembers ? HAS_MEMBERS : "");
  }

  /** Whether it has been connected ever since it read the record. If not, it catches up. */
  isInSync(): boolean {
    if (this.#context.link.session === this.#session) return true;
    this.#catchUp();
    return false;
  }

  /** Without a record it would not be told of a change. */
  get #resyncMs(): number {
    return this.#recordSeq === undefined ? RETRY_MS : RESYNC_MS;
  }

  get #attached(): boolean {
    return [...this.#readings].every(({ cursors }) => cursors.length > 0);
  }

  async #catchUp(): Promise<void> {
    const { scheduler, link } = this.#context;
    if (this.#catchingUp) return;
    this.#catchingUp = true;
    this.#timer?.cancel();
    try {
      await this.attach();
      this.#catchingUp = false;
      // A sync that began before the client had reconnected does not count.
      const caughtUp = this.#attached && link.session === this.#session;
      this.#catchUpAfter(caughtUp ? this.#resyncMs : 0);
    } catch (error) {
      if (link.closedError || this.#readings.size === 0) return;
      scheduler.report(error);
      this.#catchUpAfter(RETRY_MS);
    }
  }

  #catchUpAfter(delay: number): void {
    this.#timer?.cancel();
    if (this.#context.memberships.get(this.#group) !== this) return;
    this.#timer = startBackgroundTimer(delay, () => {
      this.#catchingUp = false;
      this.#catchUp();
    });
  }

  /** Syncs until every topic has its cursors, which takes as long as a seek is under way. */
  async attach(): Promise<void> {
    await this.sync();
    while (!this.#attached) {
      await changeGroup(this.#context, this.#group, () => ({})); // It waits for the seek's end.
      await this.sync();
    }
  }

  /** Resolves once it goes by the record as it is after this call. */
  sync(): Promise<void> {
    return this.#queuedSync ??= Promise.resolve(this.#runningSync).then(() => {
      this.#queuedSync = undefined;
      const sync = this.#sync();
      this.#runningSync = sync.catch(() => {});
      return sync;
    });
  }

  async #sync(): Promise<void> {
    const { link, records } = this.#context;
    if (this.#readings.size === 0) return;
    const { session } = link;
    if (this.#recordSeq === undefined || !await records.at(this.#recordSeq)) {
      this.#recordSeq = await records.append(this.#key, JSON.stringify({ inbox: this.inbox }))
        .catch((error) => {
          // If storage is full, it takes a member to make room. No one can store a pause either.
          if (error instanceof Refused) return undefined;
          throw error;
        });
    }
    const readings = [...this.#readings];
    const record = await readGroup(this.#context, this.#group);
    await mapFew(readings, async (reading) => {
      if (!this.#readings.has(reading)) return;
      reading.subscriber.setPaused(record?.paused ?? false);
      const seek = seekOf(record, reading);
      if (seek !== reading.seek) await this.#moved(reading, seek);
      if (reading.cursors.length === 0 && !record?.moving) await this.#start(reading);
    });
    this.#session = session;
    for (const { cursors } of this.#readings) cursors.forEach((cursor) => cursor.wake());
  }

  /** Resolves once the old cursors write no more. */
  async #moved(reading: Reading, seek: string | undefined): Promise<void> {
    const { topic, cursors } = reading;
    reading.seek = seek;
    reading.cursors = [];
    reading.consumersAtJoin = undefined;
    if (cursors.length === 0) return;
    for (const cursor of cursors) cursor.markMoved();
    reading.subscriber.moved((successor) => {
      reading.subscriber = successor;
      topic.addSubscriber(successor);
    });
    this.#catchUp();
    await this.#context.scheduler.latest(`consumers ${topic.stream.name}`);
  }

  async #start(reading: Reading): Promise<void> {
    const { topic, topic: { partitions, stream } } = reading;
    const consumers = reading.consumersAtJoin ?? await mapFew(partitions, (partition) => {
      const name = groupConsumerName(this.#group, partition);
      return consumerInfo(this.#context.api, stream.name, name);
    });
    if (!this.#readings.has(reading)) return;
    if (consumers.length === 0 || consumers.includes(undefined)) {
      return await this.#missing(reading);
    }
    const Cursor = reading.subscriber.order === "none" ? UnorderedCursor : OrderedCursor;
    reading.cursors = partitions.map((log) => new Cursor(topic, log, reading.subscriber, this));
    reading.cursors.forEach((cursor, index) => cursor.start(consumers[index]!));
  }

  /** Consumers are missing. Unless another seek has begun, the group no longer reads the topic. */
  async #missing(reading: Reading): Promise<void> {
    const record = await readGroup(this.#context, this.#group);
    if (record?.moving || seekOf(record, reading) !== reading.seek) return;
    if (await reading.topic.refresh()) reading.subscriber.deleted(record ? "assignment" : "group");
    this.leave(reading.subscriber);
  }
}
