import { Ring } from "../../base/ring.ts";
import type { TopicConfig } from "../../storage/config.ts";
import type { Receipt } from "../../storage/entry.ts";

/** A `Map` throws once it has about twice as many. */
const MAX_KEYS = 8_000_000;

interface Used extends Omit<Receipt, "duplicate"> {
  readonly key: string;
}

/** The idempotency keys of one topic, each with its first receipt. */
export class MemoryKeys {
  readonly #byKey = new Map<string, Used>();
  /** Oldest first. A map finds its first key slowly once many have been deleted. */
  readonly #order = new Ring<Used>();

  get size(): number {
    return this.#order.size;
  }

  get(key: string, config: TopicConfig): Receipt | undefined {
    if (!this.#byKey.has(key)) return undefined;
    this.trim(config, Date.now());
    return this.#byKey.get(key);
  }

  add(key: string, receipt: Omit<Receipt, "duplicate">, config: TopicConfig): void {
    const { id, topic, partition, offset, timestamp } = receipt;
    const used = { key, id, topic, partition, offset, timestamp };
    this.#byKey.set(key, used);
    this.#order.push(used);
    this.trim(config, timestamp);
  }

  trim({ idempotencyAge, idempotencyKeys }: TopicConfig, now: number): void {
    const order = this.#order;
    const most = Math.min(idempotencyKeys, MAX_KEYS);
    while (order.size > most || (order.size > 0 && now - order.at(0).timestamp >= idempotencyAge)) {
      this.#byKey.delete(order.shift().key);
    }
  }
}
