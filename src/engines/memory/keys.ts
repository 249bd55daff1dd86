// The idempotency keys of one topic, oldest first, each with where it was used.
//
// It is a hash table of its own, because a large `Map` costs four times as much as a publish, and an
// object for each key costs several times the memory. Keys are numbered as they come, and kept in a
// ring. Those of one bucket are linked from newer to older, so a chain simply ends at the first number
// that has left the ring, and forgetting a key unlinks nothing.

import type { TopicConfig } from "../../storage/config.ts";
import type { KeyUse } from "../../storage/entry.ts";

const MIN_SLOTS = 8;
/** Keys are numbered afresh before their numbers outgrow an `Int32Array`. */
const MAX_NUMBER = 2 ** 30;

// What `#links` has for each slot.
const HASH = 0;
const OLDER = 1;
const LINK_STRIDE = 2;
// What `#uses` has for each slot.
const PARTITION = 0;
const OFFSET = 1;
const TIMESTAMP = 2;
const USE_STRIDE = 3;

export class MemoryKeys {
  /** Keys may come from outside, and must not be able to choose their buckets. */
  readonly #seed = crypto.getRandomValues(new Int32Array(1))[0]!;
  #keys: (string | undefined)[] = [];
  #links = new Int32Array();
  #uses = new Float64Array();
  /** The number of each bucket's newest key. */
  #buckets = new Int32Array();
  /** The number of the oldest key, and that of the next. No key has 0. */
  #first = 1;
  #next = 1;
  /** The last key that was hashed, since one that is not found is added next. */
  #hashed = "";
  #hash = 0;

  get size(): number {
    return this.#next - this.#first;
  }

  #hashOf(key: string): number {
    if (key === this.#hashed) return this.#hash;
    let hash = this.#seed;
    for (let i = 0; i < key.length; i++) {
      hash = Math.imul(hash ^ key.charCodeAt(i), 0x5bd1e995);
      hash ^= hash >>> 15;
    }
    this.#hashed = key;
    return this.#hash = hash;
  }

  get(key: string, config: TopicConfig): KeyUse | undefined {
    const hash = this.#hashOf(key);
    const mask = this.#keys.length - 1;
    let number = this.size === 0 ? 0 : this.#buckets[hash & mask]!;
    while (number >= this.#first) {
      const slot = number & mask;
      if (this.#links[slot * LINK_STRIDE + HASH] === hash && this.#keys[slot] === key) {
        const use = this.#useAt(slot);
        const young = Date.now() - use.timestamp < config.idempotencyAge;
        return young && this.#next - number <= config.idempotencyKeys ? use : undefined;
      }
      number = this.#links[slot * LINK_STRIDE + OLDER]!;
    }
  }

  #useAt(slot: number): KeyUse {
    const at = slot * USE_STRIDE;
    const uses = this.#uses;
    return {
      partition: uses[at + PARTITION]!,
      offset: uses[at + OFFSET]!,
      timestamp: uses[at + TIMESTAMP]!,
    };
  }

  add(key: string, { partition, offset, timestamp }: KeyUse, config: TopicConfig): void {
    const slots = this.#keys.length;
    const wasteful = slots > MIN_SLOTS && this.size * 8 < slots;
    if (this.size === slots || wasteful || this.#next === MAX_NUMBER) this.#rebuild();
    const at = this.#link(key, this.#hashOf(key)) * USE_STRIDE;
    this.#uses[at + PARTITION] = partition;
    this.#uses[at + OFFSET] = offset;
    this.#uses[at + TIMESTAMP] = timestamp;
    this.trim(config, timestamp);
  }

  /** Adds a key as the newest, and returns its slot. */
  #link(key: string, hash: number): number {
    const mask = this.#keys.length - 1;
    const slot = this.#next & mask;
    this.#keys[slot] = key;
    this.#links[slot * LINK_STRIDE + HASH] = hash;
    this.#links[slot * LINK_STRIDE + OLDER] = this.#buckets[hash & mask]!;
    this.#buckets[hash & mask] = this.#next++;
    return slot;
  }

  /** Moves the keys to a ring that they fill from a quarter to half of. */
  #rebuild(): void {
    const keys = this.#keys;
    const links = this.#links;
    const uses = this.#uses;
    const first = this.#first;
    const next = this.#next;
    const slots = Math.max(MIN_SLOTS, 2 ** Math.ceil(Math.log2(this.size * 2)));
    this.#keys = new Array(slots);
    this.#links = new Int32Array(slots * LINK_STRIDE);
    this.#uses = new Float64Array(slots * USE_STRIDE);
    this.#buckets = new Int32Array(slots);
    this.#first = this.#next = 1;
    for (let number = first; number < next; number++) {
      const from = number & (keys.length - 1);
      const to = this.#link(keys[from]!, links[from * LINK_STRIDE + HASH]!);
      for (let i = 0; i < USE_STRIDE; i++) {
        this.#uses[to * USE_STRIDE + i] = uses[from * USE_STRIDE + i]!;
      }
    }
  }

  trim({ idempotencyAge, idempotencyKeys }: TopicConfig, now: number): void {
    while (this.size > 0) {
      const slot = this.#first & (this.#keys.length - 1);
      const young = now - this.#uses[slot * USE_STRIDE + TIMESTAMP]! < idempotencyAge;
      if (young && this.size <= idempotencyKeys) return;
      this.#keys[slot] = undefined;
      this.#first++;
    }
  }
}
