// The server counts deliveries, not attempts. So a group keeps a record of the attempts at the
// message that it has out in each partition. A delivery that the record does not explain means that
// a member was lost. That spends no attempt, but losses make the message a suspect.
//
// A suspect has its attempt recorded before it is handed over, so that one that kills every member
// runs out of them. Suspects run one at a time, so that those beside it do not. One that
// outlasts its solo run gets the attempt back, the first few times.

import { Countdown } from "../../base/timer.ts";
import type { Entry } from "../../storage/entry.ts";
import { packThrown, type Thrown, unpackThrown } from "../codec/thrown.ts";
import type { NatsMessage } from "./client.ts";
import { realNow } from "../clock/clock.ts";
import type { DeliveryInfo } from "./format.ts";
import type { GroupCursor } from "./group_cursor.ts";
import { NANOS_PER_MS } from "./jetstream.ts";

/** About 30 years. The server counts nanoseconds in 64 bits. */
const MAX_DELAY_MS = 1e12;
/** How long a suspect keeps the others waiting, by how often it has run out of that time. */
const SOLO_MS = [2000, 8000, 32_000];

/** What is stored of a message's attempts. */
export interface AttemptsRecord {
  spent: number;
  error: Thrown;
  /** How many members were lost with it in hand, since its last attempt that came to an end. */
  losses?: number;
  /** How often a suspect has outlasted its solo run. */
  overruns?: number;
  /** A backoff that it is waiting out: when that began, and its length. */
  backoff?: [since: number, delay: number];
}

/** The record of the message that a group has out in one partition. */
export interface PartitionRecord extends AttemptsRecord {
  id: string;
  /** How many deliveries it explains. */
  deliveries: number;
  /** The consumer's sequence number for the last of them, if that one was handed back. */
  handedBack?: number;
}

/** What an entry tells of its earlier attempts. */
type Attempts = Pick<Entry, "error" | "backoff"> & { spent: number };

const NO_ATTEMPTS: Attempts = { spent: 0 };

/** Its earlier attempts are being looked up, it waits for a member, or a member has it. */
type LeaseState = "loading" | "ready" | "taken";

/** How much of a record's backoff is left. A clock that is behind makes it no longer. */
export function waitOf(record: AttemptsRecord | undefined): number {
  const [since, delay] = record?.backoff ?? [0, 0];
  return delay - Math.max(0, Date.now() - since);
}

export function withLosses(record: AttemptsRecord, more: number): AttemptsRecord {
  return more > 0 ? { ...record, losses: (record.losses ?? 0) + more } : record;
}

/** The verdict that has a message delivered again after `delay`. */
export function nak(delay: number): string {
  const nanos = Math.ceil(Math.min(delay, MAX_DELAY_MS)) * NANOS_PER_MS;
  return delay > 0 ? `-NAK {"delay":${nanos}}` : "-NAK";
}

/**
 * A group's message, while this broker has it. The server sends it to another member once it has
 * heard nothing of it for the consumer's ack wait.
 */
export class Lease {
  readonly message: NatsMessage;
  readonly delivery: DeliveryInfo;
  protected readonly cursor: GroupCursor;
  /** How many losses make it a suspect. */
  protected readonly suspectAt: number = 1;
  /** When it became ready for a member, and when one took it. */
  #readyAt: number;
  #takenAt = 0;
  #state: LeaseState;
  #attempts = NO_ATTEMPTS;
  #losses = 0;
  #overruns = 0;
  #loading: Promise<void> | undefined;
  /** Resolves once a suspect's solo run is over, or is not needed. */
  #soloRun: PromiseWithResolvers<void> | undefined;
  /** The last write of the record, and what the next is to store. Only the newest has to be. */
  #writing: Promise<unknown> | undefined;
  #unwritten: AttemptsRecord | undefined;
  #ended = false;
  /** When the server was last told that work goes on, and when it is last known to have heard. */
  #renewedAt: number;
  #heldAt: number;

  /** The server sent `message` no later than `sentBy`. */
  constructor(
    cursor: GroupCursor,
    message: NatsMessage,
    delivery: DeliveryInfo,
    sentBy: number,
    fresh: boolean = delivery.count === 1,
  ) {
    this.cursor = cursor;
    this.message = message;
    this.delivery = delivery;
    this.#readyAt = this.#renewedAt = this.#heldAt = sentBy;
    this.#state = fresh ? "ready" : "loading";
  }

  get state(): LeaseState {
    return this.#state;
  }

  get readyAt(): number {
    return this.#readyAt;
  }

  get takenAt(): number {
    return this.#takenAt;
  }

  protected get ended(): boolean {
    return this.#ended;
  }

  /** Whether another member may have the message by now. Nothing that is heard later undoes it. */
  get lost(): boolean {
    return this.cursor.moved || realNow() - this.#heldAt > this.cursor.ackWait;
  }

  /** Whether it is too late to begin it, as after a freeze of this process or of its link. */
  isStale(now: number): boolean {
    return now - this.#heldAt > this.cursor.ackWait / 2;
  }

  /** Another member is known to have had it. */
  lose(): void {
    this.#heldAt = -Infinity;
  }

  /**
   * Makes a message that has been delivered before ready for a member. Just before it is ready,
   * `check` may ask the server whether another member has settled it, and then call `lose`.
   */
  async prepare(check?: () => Promise<void>): Promise<void> {
    await this.#load();
    try {
      if (this.#suspect && !this.#ended) await this.#startSoloRun();
      if (!this.#ended) await check?.();
    } finally {
      this.#state = "ready";
      this.#readyAt = realNow();
    }
  }

  get #suspect(): boolean {
    return this.#losses >= this.suspectAt;
  }

  get #id(): string {
    return this.cursor.log.ids.at(this.delivery.offset);
  }

  /** Returns the record, with a loss for each delivery that it does not explain. */
  protected async read(): Promise<AttemptsRecord> {
    const { topic, recordKey } = this.cursor;
    const found = await topic.context.records.getJson<PartitionRecord>(recordKey).catch(() => {});
    const record = found?.id === this.#id ? found : { spent: 0, error: null, deliveries: 0 };
    return withLosses(record, this.delivery.count - record.deliveries - 1);
  }

  protected async write(record: AttemptsRecord): Promise<void> {
    const stored: PartitionRecord = { id: this.#id, deliveries: this.delivery.count, ...record };
    if (this.#ended) stored.handedBack = this.delivery.sequence;
    await this.cursor.topic.context.records.put(this.cursor.recordKey, JSON.stringify(stored));
  }

  /** Reads the record, once. Never rejects. */
  #load(): Promise<void> {
    return this.#loading ??= this.read().then((record) => {
      const left = waitOf(record);
      const backoff = left > 0 ? new Countdown(left) : undefined;
      this.#attempts = { spent: record.spent, error: unpackThrown(record.error), backoff };
      this.#overruns = record.overruns ?? 0;
      this.#losses = backoff === undefined ? record.losses ?? 0 : 0;
    });
  }

  async #startSoloRun(): Promise<void> {
    const { link, scheduler } = this.cursor.topic.context;
    const { spent } = this.#attempts;
    const { promise: over } = this.#soloRun = Promise.withResolvers();
    const started = Promise.withResolvers<void>();
    scheduler.inOrder("suspects", async (earlier) => {
      await earlier;
      started.resolve();
      await link.sleep(SOLO_MS[this.#overruns] ?? SOLO_MS[0]!, over);
      if (this.#suspect && !this.#ended && this.#overruns < SOLO_MS.length) {
        // It may be healthy and slow, and must not pay for the next suspect's crash.
        this.#overruns++;
        await scheduler.run(this.save());
      }
    });
    await Promise.race([started.promise, over]);
    if (this.#ended) return;
    const error = new Error("A member was lost while the message was in hand");
    await this.save({ spent: spent + 1, error });
  }

  /** A member takes the message. Returns its entry, with the attempts so far. */
  take(entry: Entry, now: number): Entry {
    const attempts = this.#attempts;
    this.#state = "taken";
    this.#takenAt = now;
    const fresh = attempts.spent === 0 && attempts.backoff === undefined;
    return fresh || entry.spent !== undefined ? entry : { ...entry, ...attempts };
  }

  /** It will be tried again, here or elsewhere. */
  failed({ spent = 0, error, backoff }: Entry): void {
    this.#attempts = { spent, error, backoff };
    this.#losses = 0;
  }

  /** Stores the attempts that `failed` has given it. */
  saveFailure(): void {
    this.cursor.topic.context.scheduler.run(this.save().finally(() => this.#soloRun?.resolve()));
  }

  /** Returns the write that is under way, if any. */
  settled(): Promise<unknown> | undefined {
    this.#unwritten = undefined;
    this.#ended = true;
    this.#soloRun?.resolve();
    return this.#writing;
  }

  protected save({ spent, error, backoff }: Attempts = this.#attempts): Promise<unknown> {
    return this.saveRecord({
      spent,
      error: packThrown(error),
      ...this.#losses > 0 && { losses: this.#losses, overruns: this.#overruns },
      ...backoff?.left && { backoff: [Date.now(), Math.min(backoff.left, MAX_DELAY_MS)] },
    });
  }

  protected saveRecord(record: AttemptsRecord): Promise<unknown> {
    this.#unwritten = record;
    const put = async () => {
      const record = this.#unwritten;
      this.#unwritten = undefined;
      // The record of a lost message is for whoever has it now.
      if (record && !this.lost) await this.write(record);
    };
    return this.#writing = this.#writing?.then(put, put) ?? put();
  }

  /** Tells the server that work goes on, five times in each ack wait. */
  renew(now: number): void {
    if (now - this.#renewedAt < this.cursor.ackWait / 5) return;
    this.#renewedAt = now;
    this.extend().then((heard) => heard && this.heard(now));
  }

  /** Resolves with whether the server has heard. Never rejects. */
  protected extend(): Promise<boolean> {
    return this.cursor.confirm(this.delivery.reply, "+WPI");
  }

  /** The server has confirmed what it was told at `time`. */
  protected heard(time: number): void {
    if (!this.lost) this.#heldAt = Math.max(this.#heldAt, time);
  }

  /** Records its attempts, and has the server deliver it again after `delay`, to any member. */
  async handBack(delay: number): Promise<void> {
    this.#ended = true;
    // It may have been on its way for longer than is known.
    if (this.#state !== "taken" && this.isStale(realNow())) this.lose();
    try {
      if (this.#state === "loading") await this.#load();
      await this.save();
    } finally {
      this.#soloRun?.resolve();
    }
    if (!this.lost) await this.redeliver(delay);
  }

  protected async redeliver(delay: number): Promise<void> {
    await this.cursor.confirm(this.delivery.reply, nak(delay));
  }
}
