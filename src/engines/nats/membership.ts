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
import { startBackgroundTimer } from "./clock.ts";
import { groupConsumerName, mapFew } from "./consumers.ts";
import type { NatsContext } from "./context.ts";
import type { GroupCursor } from "./group_cursor.ts";
import { changeGroup, readGroup } from "./groups.ts";
import { type ConsumerInfo, consumerInfo } from "./jetstream.ts";
import { OrderedCursor } from "./ordered_cursor.ts";
import type { NatsTopic } from "./topic.ts";
import { UnorderedCursor } from "./unordered_cursor.ts";

/** How often it reads the record unasked, in case it was taken for gone, and after a failure. */
const ROUTINE_MS = 30_000;
const RETRY_MS = 500;

/** The group's reading of one topic. */
interface Reading {
  readonly topic: NatsTopic;
  subscriber: Subscriber;
  /** The token of the seek that its cursors come after. */
  seek: string | undefined;
  /** Empty until the consumers are known to be of that seek. */
  cursors: GroupCursor[];
  /** The consumers as they were when it joined, which hold unless there has been a seek. */
  found: ConsumerInfo[] | undefined;
}

export class Membership {
  readonly inbox: string;
  readonly #context: NatsContext;
  readonly #group: string;
  readonly #key: string;
  readonly #subscription: NatsSubscription;
  readonly #readings = new Set<Reading>();
  /** The sequence number of its own record, once that is stored. */
  #version: number | undefined;
  /** The client's session when it last read the group's record. */
  #session: string | undefined;
  #current: Promise<unknown> | undefined;
  #next: Promise<void> | undefined;
  #timer: Cancel | undefined;
  /** Whether a sync that no one waits for is under way, or is about to be tried again. */
  #catchingUp = false;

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
    found: ConsumerInfo[],
  ): Promise<void> {
    const { context } = topic;
    const { name } = subscriber.group!;
    if (!context.memberships.has(name)) {
      context.memberships.set(name, new Membership(context, name));
      countBrokers(context, name).catch(() => {}); // It removes what crashes have left.
    }
    const membership = context.memberships.get(name)!;
    membership.#readings.add({ topic, subscriber, seek: undefined, cursors: [], found });
    await membership.attach();
  }

  leave(subscriber: Subscriber): void {
    const reading = [...this.#readings].find((reading) => reading.subscriber === subscriber);
    if (reading === undefined) return;
    this.#readings.delete(reading);
    if (this.#readings.size > 0) return;
    const { memberships, records, scheduler } = this.#context;
    memberships.delete(this.#group);
    this.#timer?.cancel();
    this.#subscription.unsubscribe();
    const removed = Promise.resolve(this.#current)
      .then(() => this.#version && records.delete(this.#version) || undefined);
    scheduler.run(removed.catch(() => {})); // The next broker to ask would remove it too.
  }

  async #answer(request: Uint8Array, reply: string): Promise<void> {
    if (textOf(request) === SYNC) await this.sync();
    const hasMembers = [...this.#readings].some(({ subscriber }) => subscriber.hasMembers);
    this.#context.link.publish(reply, hasMembers ? HAS_MEMBERS : "");
  }

  /** Whether it has been connected ever since it read the record. If not, it catches up. */
  isCurrent(): boolean {
    if (this.#context.link.session === this.#session) return true;
    this.#catchUp();
    return false;
  }

  #catchUp(): void {
    if (this.#catchingUp || this.#readings.size === 0) return;
    this.#catchingUp = true;
    this.#timer?.cancel();
    const { scheduler, link } = this.#context;
    this.attach().then(() => this.#catchingUp = false, (error) => {
      if (link.closedError || this.#readings.size === 0) return;
      scheduler.report(error);
      this.#timer?.cancel();
      this.#timer = startBackgroundTimer(RETRY_MS, () => {
        this.#catchingUp = false;
        this.#catchUp();
      });
    });
  }

  /** Syncs until every topic has its cursors, which takes as long as a seek is under way. */
  async attach(): Promise<void> {
    await this.sync();
    while ([...this.#readings].some(({ cursors }) => cursors.length === 0)) {
      await changeGroup(this.#context, this.#group, () => ({}));
      await this.sync();
    }
  }

  /** Resolves once it goes by the record as it is after this call. */
  sync(): Promise<void> {
    return this.#next ??= Promise.resolve(this.#current).then(() => {
      this.#next = undefined;
      const sync = this.#sync();
      this.#current = sync.catch(() => {});
      return sync;
    });
  }

  async #sync(): Promise<void> {
    const { link, records } = this.#context;
    if (this.#readings.size === 0) return;
    const { session } = link;
    if (this.#version === undefined || !await records.at(this.#version)) {
      this.#version = await records.append(this.#key, JSON.stringify({ inbox: this.inbox }));
    }
    const readings = [...this.#readings];
    const record = await readGroup(this.#context, this.#group);
    const seeks = new Map(record?.seeks);
    await mapFew(readings, async (reading) => {
      if (!this.#readings.has(reading)) return;
      reading.subscriber.setPaused(record?.paused ?? false);
      // A group that is gone, or has lost the topic, is for the cursors to find out.
      const seek = seeks.get(reading.topic.name) ?? reading.seek;
      if (seek !== reading.seek) await this.#moved(reading, seek);
      if (reading.cursors.length === 0 && !record?.moving) await this.#start(reading);
    });
    if (this.#readings.size === 0) return;
    this.#session = session;
    for (const { cursors } of this.#readings) cursors.forEach((cursor) => cursor.wake());
    this.#timer?.cancel();
    this.#catchingUp = false;
    const delay = record?.moving ? 0 : ROUTINE_MS;
    this.#timer = startBackgroundTimer(delay, () => this.#catchUp());
  }

  /** Resolves once the old cursors write no more. */
  async #moved(reading: Reading, seek: string | undefined): Promise<void> {
    const { topic, cursors } = reading;
    Object.assign(reading, { seek, cursors: [], found: undefined });
    if (cursors.length === 0) return;
    for (const cursor of cursors) cursor.markMoved();
    reading.subscriber.moved((successor) => topic.addSubscriber(reading.subscriber = successor));
    await this.#context.scheduler.latest(`consumers ${topic.stream.name}`);
  }

  async #start(reading: Reading): Promise<void> {
    const { topic, topic: { partitions, stream } } = reading;
    const consumers = reading.found ?? await mapFew(partitions, (partition) => {
      const name = groupConsumerName(this.#group, partition);
      return consumerInfo(this.#context.api, stream.name, name);
    });
    if (!this.#readings.has(reading)) return;
    if (consumers.length === 0 || consumers.includes(undefined)) {
      // Another seek has begun, or the group has lost the topic.
      const record = await readGroup(this.#context, this.#group);
      if (
        record?.moving || (new Map(record?.seeks).get(topic.name) ?? reading.seek) !== reading.seek
      ) return;
      if (await topic.refresh()) reading.subscriber.deleted(record ? "assignment" : "group");
      return this.leave(reading.subscriber);
    }
    const Cursor = reading.subscriber.order === "none" ? UnorderedCursor : OrderedCursor;
    reading.cursors = partitions.map((log) => new Cursor(topic, log, reading.subscriber, this));
    reading.cursors.forEach((cursor, index) => cursor.start(consumers[index]!));
  }
}
