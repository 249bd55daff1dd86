// The server counts deliveries, not attempts. So a message that is given back leaves a record of
// its attempts, and only deliveries beyond that record count as crashes. The first of those is
// forgiven, since it may never have reached a member.

import { packThrown, type Thrown, unpackThrown } from "../codec/thrown.ts";
import type { NatsMessage } from "./client.ts";
import { realNow } from "./clock.ts";
import type { Context } from "./context.ts";
import { type DeliveryInfo, deliveryInfoOf } from "./format.ts";
import { NANOS_PER_MS } from "./jetstream.ts";
import type { Partition } from "./partition.ts";

/** About 30 years. The server counts nanoseconds in 64 bits. */
const MAX_DELAY_MS = 1e12;

interface Attempts {
  id: string;
  deliveries: number;
  spent: number;
  error: Thrown;
}

/** What the leases of one group's partition have in common. */
export interface Terms {
  readonly context: Context;
  readonly log: Partition;
  readonly recordKey: string;
  /** How long the server waits for word of a message before it gives it to another member. */
  ackWait: number;
}

/** A group's message, while this broker has it. */
export class Lease {
  readonly message: NatsMessage;
  readonly delivery: DeliveryInfo;
  state: "counting" | "ready" | "taken";
  spent = 0;
  error: unknown;
  /** When it came, or once it is taken, when the server last heard of it. */
  at: number = realNow();
  readonly #terms: Terms;

  constructor(message: NatsMessage, terms: Terms) {
    this.message = message;
    this.delivery = deliveryInfoOf(message.reply!);
    this.state = this.delivery.count === 1 ? "ready" : "counting";
    this.#terms = terms;
  }

  /** Finds out how many attempts earlier deliveries have spent. Never rejects. */
  async count(): Promise<void> {
    const { context: { records }, recordKey, log } = this.#terms;
    const found = await records.getJson<Attempts>(recordKey).catch(() => {});
    const record = found?.id === log.ids.at(this.delivery.offset) ? found : undefined;
    const crashes = Math.max(0, this.delivery.count - (record?.deliveries ?? 0) - 2);
    this.spent = (record?.spent ?? 0) + crashes;
    this.error = crashes > 0
      ? new Error("A member was lost while the message was in hand")
      : unpackThrown(record?.error ?? null);
    this.state = "ready";
  }

  /** Tells the server, often enough, that work on it goes on. */
  renew(now: number): void {
    if (now - this.at < this.#terms.ackWait / 5) return;
    this.at = now;
    this.#terms.context.api.publish(this.delivery.reply, "+WPI");
  }

  /** Has it come again after `delay`, to any member. */
  async handBack(delay: number): Promise<void> {
    const { context: { api, records }, recordKey, log, ackWait } = this.#terms;
    if (this.state === "counting") await this.count();
    if (realNow() - this.at > ackWait) return; // It is no longer ours.
    const { delivery: { offset, count, reply }, spent, error } = this;
    const record: Attempts = {
      id: log.ids.at(offset),
      deliveries: count,
      spent,
      error: packThrown(error),
    };
    await records.put(recordKey, JSON.stringify(record));
    const nanos = Math.ceil(Math.min(delay, MAX_DELAY_MS)) * NANOS_PER_MS;
    await api.request(reply, delay > 0 ? `-NAK {"delay":${nanos}}` : "-NAK");
  }
}
