// The server counts deliveries, not attempts. So a group keeps a record of the attempts at the
// message that it has out in each partition. A delivery that the record does not explain means that
// a member was lost, which makes the message a suspect and spends no attempt.
//
// A suspect has its attempt recorded before it is handed over, so that one that kills every member
// runs out of them. Suspects run one at a time, so that those beside it do not. One that
// outlasts its solo run gets the attempt back, the first few times.

import { Countdown } from "../../base/timer.ts";
import type { Entry } from "../../storage/entry.ts";
import { packThrown, type Thrown, unpackThrown } from "../codec/thrown.ts";
import type { NatsMessage } from "./client.ts";
import { realNow } from "./clock.ts";
import type { NatsContext } from "./context.ts";
import { type DeliveryInfo, deliveryInfoOf } from "./format.ts";
import { NANOS_PER_MS } from "./jetstream.ts";
import type { Partition } from "./partition.ts";

/** About 30 years. The server counts nanoseconds in 64 bits. */
const MAX_DELAY_MS = 1e12;
/** How long a suspect keeps the others waiting, by how often it has run out of that time. */
const SOLO_MS = [2000, 8000, 32_000];

interface AttemptsRecord {
  id: string;
  deliveries: number;
  spent: number;
  error: Thrown;
  suspect?: boolean;
  /** How often a suspect has outlasted its solo run. */
  overruns?: number;
  /** A backoff that a member was waiting out: when it began, and its length. */
  backoff?: [since: number, delay: number];
}

/** What an entry tells of its earlier attempts. */
type Attempts = Pick<Entry, "error" | "backoff"> & { spent: number };

/** Its earlier attempts are being looked up, it waits for a member, or a member has it. */
type LeaseState = "loading" | "ready" | "taken";

/**
 * A group's message, while this broker has it. The server sends it to another member once it has
 * heard nothing of it for the consumer's `ackWait`.
 */
export class Lease {
  readonly message: NatsMessage;
  readonly delivery: DeliveryInfo;
  readonly #context: NatsContext;
  readonly #log: Partition;
  readonly #recordKey: string;
  #state: LeaseState;
  #attempts: Attempts = { spent: 0 };
  #suspect = false;
  #overruns = 0;
  #loading: Promise<void> | undefined;
  /** Resolves once a suspect's solo run is over, or is not needed. */
  #soloRun: PromiseWithResolvers<void> | undefined;
  /** The last write of the record, and what the next is to store. Only the newest has to be. */
  #writing: Promise<unknown> | undefined;
  #unwritten: AttemptsRecord | undefined;
  #ended = false;
  #renewedAt = realNow();

  constructor(message: NatsMessage, context: NatsContext, log: Partition, recordKey: string) {
    this.message = message;
    this.delivery = deliveryInfoOf(message.reply!);
    this.#context = context;
    this.#log = log;
    this.#recordKey = recordKey;
    this.#state = this.delivery.count === 1 ? "ready" : "loading";
  }

  get state(): LeaseState {
    return this.#state;
  }

  /** When the message came, or when the server was last told that work on it goes on. */
  get renewedAt(): number {
    return this.#renewedAt;
  }

  get #id(): string {
    return this.#log.ids.at(this.delivery.offset);
  }

  /** Makes a message that has been delivered before ready for a member. */
  async prepare(): Promise<void> {
    await this.#load();
    try {
      if (this.#suspect && !this.#ended) await this.#startSoloRun();
    } finally {
      this.#state = "ready";
    }
  }

  /** Reads the record, once. Never rejects. */
  #load(): Promise<void> {
    const reading = () => this.#context.records.getJson<AttemptsRecord>(this.#recordKey);
    return this.#loading ??= reading().catch(() => {}).then((found) => {
      const record = found?.id === this.#id ? found : undefined;
      const [since, delay] = record?.backoff ?? [0, 0];
      const left = delay - Math.max(0, Date.now() - since);
      const backoff = left > 0 ? new Countdown(left) : undefined;
      const lost = this.delivery.count > (record?.deliveries ?? 0) + 1;
      const error = unpackThrown(record?.error ?? null);
      this.#attempts = { spent: record?.spent ?? 0, error, backoff };
      this.#overruns = record?.overruns ?? 0;
      this.#suspect = backoff === undefined && (lost || record?.suspect === true);
    });
  }

  async #startSoloRun(): Promise<void> {
    const { api, scheduler, suspects } = this.#context;
    const { spent } = this.#attempts;
    const { promise: over } = this.#soloRun = Promise.withResolvers();
    const started = Promise.withResolvers<void>();
    suspects.add(async () => {
      started.resolve();
      await api.sleep(SOLO_MS[this.#overruns] ?? SOLO_MS[0]!, over);
      if (this.#suspect && !this.#ended && this.#overruns < SOLO_MS.length) {
        // It may be healthy and slow, and must not pay for the next suspect's crash.
        this.#overruns++;
        await scheduler.run(this.#write(this.#attempts));
      }
    });
    await Promise.race([started.promise, over]);
    if (this.#ended) return;
    const error = new Error("A member was lost while the message was in hand");
    await this.#write({ spent: spent + 1, error });
    this.#renewNow(); // The wait for a member is counted from here.
  }

  /** A member takes the message. */
  take(): Attempts {
    this.#state = "taken";
    return this.#attempts;
  }

  failed({ spent = 0, error, backoff }: Entry): void {
    this.#attempts = { spent, error, backoff };
    this.#suspect = false;
    this.#context.scheduler.run(
      this.#write(this.#attempts).finally(() => this.#soloRun?.resolve()),
    );
  }

  settled(): void {
    this.#unwritten = undefined;
    this.#ended = true;
    this.#soloRun?.resolve();
  }

  #write({ spent, error, backoff }: Attempts): Promise<unknown> {
    this.#unwritten = {
      id: this.#id,
      deliveries: this.delivery.count,
      spent,
      error: packThrown(error),
      ...this.#suspect && { suspect: true, overruns: this.#overruns },
      ...backoff?.left && { backoff: [Date.now(), Math.min(backoff.left, MAX_DELAY_MS)] },
    };
    const put = async () => {
      const record = this.#unwritten;
      this.#unwritten = undefined;
      if (record) await this.#context.records.put(this.#recordKey, JSON.stringify(record));
    };
    return this.#writing = this.#writing?.then(put, put) ?? put();
  }

  /** Tells the server that work goes on, at most five times in each `ackWait`. */
  renew(now: number, ackWait: number): void {
    if (now - this.#renewedAt >= ackWait / 5) this.#renewNow();
  }

  #renewNow(): void {
    this.#renewedAt = realNow();
    this.#context.api.publish(this.delivery.reply, "+WPI");
  }

  /** Records its attempts, and has the server deliver it again after `delay`, to any member. */
  async handBack(delay: number, ackWait: number): Promise<void> {
    this.#ended = true;
    try {
      if (this.#state === "loading") await this.#load();
      if (realNow() - this.#renewedAt > ackWait) return; // The server has taken it back already.
      await this.#write(this.#attempts);
    } finally {
      this.#soloRun?.resolve();
    }
    const nanos = Math.ceil(Math.min(delay, MAX_DELAY_MS)) * NANOS_PER_MS;
    const verdict = delay > 0 ? `-NAK {"delay":${nanos}}` : "-NAK";
    await this.#context.api.request(this.delivery.reply, verdict);
  }
}
