// The consumer of a group without order has many messages out, and each is acknowledged by itself.
// One that fails goes to the waiting stream, and comes back from there to any member once it is due.
//
// A pull asks for about as many jobs as the members here are expected to begin at once. So slow
// jobs are spread over all brokers, and quick ones cost no round trip each.

import { Heap } from "../../base/heap.ts";
import type { Subscriber } from "../../storage/engine.ts";
import { type Entry, UNDECODABLE } from "../../storage/entry.ts";
import { Acks } from "./acks.ts";
import type { NatsMessage } from "./client.ts";
import { realNow } from "../clock/clock.ts";
import { deliveryInfoOf, lastNumberOf } from "./format.ts";
import { GroupCursor, MAX_READY_MS } from "./group_cursor.ts";
import { type ConsumerInfo, floorOf, lagOf } from "./jetstream.ts";
import { Job, recordOf } from "./job.ts";
import { type AttemptsRecord, nak, waitOf } from "./lease.ts";
import type { Membership } from "./membership.ts";
import type { Partition } from "./partition.ts";
import { Pull } from "./pull.ts";
import type { NatsTopic } from "./topic.ts";
import type { WaitingStream } from "./waiting.ts";

const MAX_BATCH = 1000;
/** A pull stops at about this many bytes of jobs like the last. */
const MAX_BATCH_BYTES = 4 * 2 ** 20;
/** Listing the waiting jobs takes at most one part in this many of the time. */
const LIST_SPACING = 5;

export class UnorderedCursor extends GroupCursor {
  readonly waiting: WaitingStream;
  /** What the subjects of its jobs in the waiting stream begin with. */
  readonly root: string;
  readonly #retries: Pull;
  /** The jobs that this broker has, by offset, and those among them that wait for a member. */
  readonly #jobs = new Map<number, Job>();
  readonly #ready = new Heap<Job>();
  #taken = 0;
  /** The most that members have had in hand, since they last had no use for more. */
  #peak = 0;
  /** How many jobs were done with as soon as they came, in this tick and in the last. */
  #quick = 0;
  #quickBefore = 0;
  #jobBytes = 0;
  /** How many jobs the last pull of retries has brought that were not due. */
  #putOff = 0;
  /**
   * Until then it pulls only retries, because one has had to give way to a new job. It is `Infinity`
   * until a member next asks for a job, which starts the time.
   */
  #retriesFirstUntil: number | undefined;
  /** The offset of the last job that a member turned down, for being past the end that it reads to. */
  #unwantedFrom = Infinity;
  #position = 0;
  #unread = 0;
  /** Whether the group is known to still have no order. It may change while there is no member. */
  #verified = true;
  #listAt = 0;
  readonly #acks = new Acks(this);
  readonly #retryAcks = new Acks(this);

  constructor(topic: NatsTopic, log: Partition, subscriber: Subscriber, membership: Membership) {
    super(topic, log, subscriber, membership);
    this.waiting = topic.stream.waiting;
    this.root = this.waiting.rootOf(this.group, log);
    this.#retries = new Pull(topic.context, this.waiting.name, this.consumer, {
      message: (message, sentBy, closing) => this.#onRetry(message, sentBy, closing),
      expired: () => this.wake(),
    });
  }

  /** Everything before this is known to be settled, by whichever member. */
  get position(): number {
    return this.#position;
  }

  get unread(): number {
    return this.#unread;
  }

  override start(info: ConsumerInfo): void {
    this.#position = (info.config.opt_start_seq ?? 1) - 1;
    this.#unread = lagOf(info);
    this.#retries.configure(info);
    super.start(info);
  }

  update(info: ConsumerInfo, waiting: number): void {
    this.configure(info);
    this.#unread = Math.max(0, lagOf(info) + waiting - this.#taken);
    if (waiting === 0) this.#advanceTo(floorOf(info));
  }

  #advanceTo(position: number): void {
    if (position <= this.#position) return;
    this.#position = position;
    this.wake();
  }

  published(): void {
    this.#unread++;
  }

  override async endOfMoved(): Promise<number> {
    return (await this.waiting.span(this.root)).end;
  }

  // Reading.

  pending(): boolean {
    return this.#ready.size > 0 || !this.pull.open || !this.#retries.open;
  }

  next(limit = Infinity): Entry | undefined {
    if (!this.mayRead || this.isPastFrozenEnd(this.#position)) return undefined;
    const job = this.#ready.first;
    if (job === undefined) return void this.#ask();
    const { offset } = job.delivery;
    const wanted = offset < limit && !this.isPastFrozenEnd(offset);
    this.#unwantedFrom = wanted ? Infinity : offset;
    if (!wanted) return undefined;
    const now = realNow();
    if (job.isStale(now)) {
      this.#handBackWhere(({ state }) => state === "ready");
      return this.next(limit);
    }
    this.#ready.shift();
    this.#peak = Math.max(this.#peak, ++this.#taken);
    this.#unread = Math.max(0, this.#unread - 1);
    if (job.repeated) this.#retriesFirstUntil = undefined;
    return job.take(this.entryOf(job.message, job.delivery), now);
  }

  /** A member wants a job, and none is ready. */
  #ask(): void {
    if (!this.#verified) return this.runCheck(() => this.#check());
    // Members take up to `#peak` at once. If one asks even at the peak, the guess is doubled.
    const free = this.#peak - this.#taken || this.#taken;
    const wanted = Math.max(free, this.#quick, this.#quickBefore);
    const most = Math.min(MAX_BATCH, Math.floor(MAX_BATCH_BYTES / this.#jobBytes));
    const count = Math.max(1, Math.min(wanted, most));
    // Jobs that are not due take no member's time, and must not keep those that are waiting.
    if (!this.#retries.open) {
      this.#retries.send(Math.min(most, count + 2 * this.#putOff) || 1);
      this.#putOff = 0;
    }
    if (this.#retriesFirstUntil === Infinity) this.#retriesFirstUntil = realNow() + MAX_READY_MS;
    if (!this.pull.open && this.#retriesFirstUntil === undefined) this.pull.send(count);
  }

  protected onMessage(
    message: NatsMessage,
    sentBy: number,
    closing: Promise<unknown> | undefined,
  ): void {
    const delivery = deliveryInfoOf(message.reply!);
    this.arrived(delivery.offset);
    this.#receive(new Job(this, message, delivery, sentBy, this.#acks, undefined), closing);
  }

  #onRetry(message: NatsMessage, sentBy: number, closing: Promise<unknown> | undefined): void {
    const delivery = { ...deliveryInfoOf(message.reply!), offset: lastNumberOf(message.subject) };
    let record: AttemptsRecord;
    try {
      record = recordOf(message);
    } catch (error) {
      return this.topic.context.scheduler.report(error); // Only another client can have put it there.
    }
    const job = new Job(this, message, delivery, sentBy, this.#retryAcks, record);
    const wait = waitOf(record);
    if (wait <= 0) return this.#receive(job, closing);
    // The server keeps the time from here on. The record keeps it too, since a crash forgets it.
    // A job that has come early is stored anew, or the extra delivery would count as a loss.
    // One with losses may be in hand elsewhere, and only that member may replace it.
    if (delivery.count > 1 && !record.losses) this.track(job.handBack(wait));
    else this.topic.context.link.publish(delivery.reply, nak(wait));
    this.#putOff++;
    if (!this.#retries.open) this.wake();
  }

  #receive(job: Job, closing: Promise<unknown> | undefined): void {
    const { offset } = job.delivery;
    this.#jobBytes = job.message.data.length;
    // One that is here already has been sent again, and will be once more if it has to be.
    if (this.#jobs.has(offset)) return this.wake();
    if (closing) return this.#handBackAfter(closing, job);
    this.#jobs.set(offset, job);
    if (job.state === "ready") return this.#offer(job);
    this.topic.context.scheduler.run(job.prepare()).then(() => {
      if (this.#jobs.get(offset) === job) this.#offer(job);
    });
    this.wake();
  }

  #offer(job: Job): void {
    this.#ready.push(job, job.delivery.offset);
    this.wake();
  }

  // Verdicts.

  /** Takes a job out of a member's hands. */
  #takeBack(offset: number): Job | undefined {
    const job = this.#jobs.get(offset);
    if (job === undefined) return undefined;
    this.#jobs.delete(offset);
    this.#taken--;
    if (realNow() - job.takenAt < MAX_READY_MS / 2) this.#quick++;
    return job;
  }

  failed(entry: Entry): undefined {
    const job = this.#takeBack(entry.offset);
    if (job === undefined) return;
    if (entry.spent !== UNDECODABLE) job.failed(entry);
    this.#unread++;
    this.track(job.handBack(entry.backoff?.left ?? 0));
  }

  settled({ offset }: Pick<Entry, "offset">): void {
    const removing = this.#takeBack(offset)?.finish();
    if (removing) this.track(removing);
    this.topic.released(this.log);
    if (this.#jobs.size === 0 && this.#unread === 0 && this.#awaited) {
      this.runCheck(() => this.#check());
    }
  }

  flushAcks(): Promise<unknown> {
    const flush = () => Promise.all([this.#acks.flush(), this.#retryAcks.flush()]);
    return Promise.all(this.leaving).then(flush);
  }

  // Handing back.

  /** No member is left. Withdraws the pulls, and hands back the jobs that no member has. */
  handBack(): boolean {
    this.#verified = false;
    this.#handBackWhere(({ state }) => state !== "taken");
    this.wake(); // No pull is open now, so the next member has to ask for one.
    return true;
  }

  protected letGo(): void {
    this.#handBackWhere(() => true);
  }

  #handBackWhere(leaves: (job: Job) => boolean): void {
    const closing = Promise.all([this.pull.withdraw(), this.#retries.withdraw()]);
    while (this.#ready.size > 0) this.#ready.shift();
    for (const [offset, job] of this.#jobs) {
      if (!leaves(job)) continue;
      this.#jobs.delete(offset);
      this.#handBackAfter(closing, job);
    }
    this.track(closing);
  }

  /** Waits for the inboxes to close, so that a withdrawn pull does not get the job again. */
  #handBackAfter(closing: Promise<unknown>, job: Job): void {
    if (job.repeated && job.delivery.offset < this.#unwantedFrom) {
      this.#retriesFirstUntil = Infinity;
    }
    this.track(closing.then(() => job.handBack(0)));
  }

  // Checks.

  get #awaited(): boolean {
    return this.subscriber.watched && this.#position < this.end;
  }

  tick(now: number): void {
    this.catchUpIfReconnected();
    let overdue = false;
    for (const job of this.#jobs.values()) {
      if (job.state !== "ready") job.renew(now);
      else overdue ||= now - job.readyAt > MAX_READY_MS;
    }
    if (overdue) {
      this.#peak = this.#taken;
      this.#quick = 0;
      this.#handBackWhere(({ state }) => state === "ready");
      this.wake();
    } else if (now > (this.#retriesFirstUntil ?? Infinity)) {
      this.#retriesFirstUntil = undefined;
      this.wake();
    }
    // A member that has asked waits for a check, which may have failed or been under way already.
    if (!this.#verified) this.wake();
    this.#quickBefore = this.#quick;
    this.#quick = 0;
    const reconnected = this.#acks.interrupted || this.#retryAcks.interrupted;
    if (this.#awaited || reconnected || this.pull.failed(now) || this.#retries.failed(now)) {
      this.runCheck(() => this.#check());
    }
  }

  /** Learns how far the group has come, or why a pull has failed. */
  async #check(): Promise<void> {
    const start = realNow();
    const failed = [this.pull, this.#retries].filter((pull) => pull.failed(start));
    // The consumer may have a new leader, which has not had the latest acks.
    if (failed.length > 0) [this.#acks, this.#retryAcks].forEach((acks) => acks.repeat());
    const info = await this.fetchInfo();
    if (info === undefined) return;
    this.configure(info);
    this.#verified = true;
    for (const pull of failed) pull.retry();
    this.wake();
    if (!this.#awaited || start < this.#listAt) return;
    // Second, since a job is in the waiting stream before its ack moves the consumer past it.
    const listing = realNow();
    const { start: oldest } = await this.waiting.span(this.root);
    this.#listAt = listing + (realNow() - listing) * LIST_SPACING;
    this.#advanceTo(Math.min(floorOf(info), oldest));
  }
}
