// The server counts deliveries, not attempts. So a message that is handed back leaves a record of
// its attempts, and only deliveries after that record count as crashes. The first of those is not
// counted, since it may never have reached a member.

import { packThrown, type Thrown, unpackThrown } from "../codec/thrown.ts";
import type { NatsMessage } from "./client.ts";
import { realNow } from "./clock.ts";
import type { NatsContext } from "./context.ts";
import { type DeliveryInfo, deliveryInfoOf } from "./format.ts";
import { NANOS_PER_MS } from "./jetstream.ts";
import type { Partition } from "./partition.ts";

/** About 30 years. The server counts nanoseconds in 64 bits. */
const MAX_DELAY_MS = 1e12;

/** What is stored of the message that a group last handed back in a partition. */
interface AttemptsRecord {
  id: string;
  deliveries: number;
  spent: number;
  error: Thrown;
}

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
  #spent = 0;
  #error: unknown;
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

  /** Finds out how many attempts earlier deliveries have spent. Never rejects. */
  async loadAttempts(): Promise<void> {
    const { records } = this.#context;
    const found = await records.getJson<AttemptsRecord>(this.#recordKey).catch(() => {});
    const record = found?.id === this.#log.ids.at(this.delivery.offset) ? found : undefined;
    const crashes = Math.max(0, this.delivery.count - (record?.deliveries ?? 0) - 2);
    this.#spent = (record?.spent ?? 0) + crashes;
    this.#error = crashes > 0
      ? new Error("A member was lost while the message was in hand")
      : unpackThrown(record?.error ?? null);
    this.#state = "ready";
  }

  /** A member takes the message. Returns the attempts spent on it, and why the last one failed. */
  take(): { spent: number; error: unknown } {
    this.#state = "taken";
    return { spent: this.#spent, error: this.#error };
  }

  failed(spent: number, error: unknown): void {
    this.#spent = spent;
    this.#error = error;
  }

  /** Tells the server that work goes on, at most five times in each `ackWait`. */
  renew(now: number, ackWait: number): void {
    if (now - this.#renewedAt < ackWait / 5) return;
    this.#renewedAt = now;
    this.#context.api.publish(this.delivery.reply, "+WPI");
  }

  /** Records its attempts, and has the server deliver it again after `delay`, to any member. */
  async handBack(delay: number, ackWait: number): Promise<void> {
    const { api, records } = this.#context;
    if (this.#state === "loading") await this.loadAttempts();
    if (realNow() - this.#renewedAt > ackWait) return; // The server has taken it back already.
    const { offset, count, reply } = this.delivery;
    const record: AttemptsRecord = {
      id: this.#log.ids.at(offset),
      deliveries: count,
      spent: this.#spent,
      error: packThrown(this.#error),
    };
    await records.put(this.#recordKey, JSON.stringify(record));
    const nanos = Math.ceil(Math.min(delay, MAX_DELAY_MS)) * NANOS_PER_MS;
    await api.request(reply, delay > 0 ? `-NAK {"delay":${nanos}}` : "-NAK");
  }
}
