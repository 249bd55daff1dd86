// The model of idempotency keys. It works on the records of the calls.
//
// A user cannot tell in which order two partitions stored their messages between one rest and the
// next. So a key at the very edge of the `keys` limit may or may not be remembered.

import { assert, assertEquals } from "@std/assert";

const DEFAULTS = { age: 86_400_000, keys: 1_000_000 };

const sameKey = (a, b) => a.topic === b.topic && a.idempotencyKey === b.idempotencyKey;

function surelyBefore(a, b) {
  if (a.logged && a.logged.partition === b.logged?.partition) {
    return a.logged.offset < b.logged.offset;
  }
  return a.stored.rests < b.stored.rests;
}

export class Keys {
  constructor(publishes, topics) {
    Object.assign(this, { publishes, topics });
  }

  #storedOn(topic) {
    return this.publishes.filter((p) => p.topic === topic && p.idempotencyKey && p.stored);
  }

  /** Whether the key of `first` is past a limit at `time`, with `newer` keys used after it. */
  #expired(first, time, newer) {
    const { age, keys } = { ...DEFAULTS, ...this.topics[first.topic].idempotency };
    return time - (first.logged ?? first.receipt).timestamp >= age || newer.length >= keys;
  }

  /** The messages that `repeat` may be a duplicate of, if it was looked up at `moment` or later. */
  originalsOf(repeat, { time, rests }) {
    if (!repeat.idempotencyKey) return [];
    const stored = this.#storedOn(repeat.topic);
    const known = stored.filter((other) => other.stored.rests < rests);
    return stored.filter((first) =>
      sameKey(first, repeat) &&
      !this.#expired(first, time, known.filter((other) => surelyBefore(first, other)))
    );
  }

  /** Whether `second` may have found the key of `first` forgotten. */
  #mayFollow(first, second, stored) {
    // A scheduled message is looked up when its turn comes, which only its storing shows.
    const { time, rests } = second.at === undefined ? second.called : second.stored;
    const newer = stored.filter((other) =>
      other !== first && other !== second && other.stored.rests <= rests &&
      !surelyBefore(other, first) && !surelyBefore(second, other)
    );
    return !surelyBefore(second, first) && this.#expired(first, time, newer);
  }

  /** A key is stored once while it is remembered, and its repeats get that receipt. */
  check() {
    for (const topic of Object.keys(this.topics)) {
      const stored = this.#storedOn(topic);
      for (const [index, a] of stored.entries()) {
        for (const b of stored.slice(index + 1).filter((b) => sameKey(a, b))) {
          assert(
            this.#mayFollow(a, b, stored) || this.#mayFollow(b, a, stored),
            `${a.payload} and ${b.payload} were both stored, with one key`,
          );
        }
      }
    }
    for (const repeat of this.publishes.filter(({ duplicate }) => duplicate)) {
      const { payload, duplicate, called } = repeat;
      const originals = this.originalsOf(repeat, called);
      assert(originals.length > 0, `${payload} is a duplicate of nothing that is remembered`);
      if (duplicate === true) continue; // `publishAll` gives no receipt.
      const { receipt } = originals.find(({ receipt }) => receipt.id === duplicate.id) ?? {};
      assertEquals(duplicate, { ...receipt, duplicate: true }, `The receipt of repeat ${payload}`);
    }
  }

  /**
   * When `publish` took its place in its partition's queue, or `undefined` if a user cannot tell.
   * A repeat inherits the place of the publish that it takes over from.
   */
  placeOf(publish) {
    const { called, partition, idempotencyKey, at } = publish;
    if (at !== undefined) return undefined;
    if (!idempotencyKey) return called.order;
    const rivals = this.publishes.filter((other) =>
      sameKey(other, publish) && other.payload < publish.payload &&
      other.withdrawn?.order > called.order
    );
    if (rivals.length === 0) return called.order;
    if (rivals.some(({ at }) => at <= called.time)) return undefined;
    const [last] = rivals.filter(({ at }) => at === undefined)
      .sort((a, b) => b.withdrawn.order - a.withdrawn.order);
    if (last === undefined) return called.order;
    return last.partition === partition ? this.placeOf(last) : last.withdrawn.order;
  }
}
