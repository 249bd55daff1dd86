// Tells the repeats among a topic's publishes that have an idempotency key.
//
// A key is looked up just before its message is sent, and recorded once that is stored, before the
// publish resolves. In between, the server refuses a second message, since the `Nats-Msg-Id` is made
// from the key. A key that has been forgotten gets a new id, because the server may know the old.

import { Queue } from "../../base/queue.ts";
import { duplicateOf, type KeyUse, type Receipt } from "../../storage/entry.ts";
import type { PendingPublish } from "../../storage/publish_queue.ts";
import { RETRY_DELAY_MS } from "./api.ts";
import { mapFew } from "./consumers.ts";
import { RETRY_FOR_MS } from "./errors.ts";
import { lastNumberOf, metadataOf } from "./format.ts";
import { KeyRecords, msgIdOfKey } from "./key_records.ts";
import { type NatsEntry, type Outgoing, SENDER } from "./round.ts";
import type { NatsTopic } from "./topic.ts";

/** How many lookups are under way at once. */
const PARALLEL = 256;

/** It includes the epoch, so that a later topic of the same name starts afresh. */
function keyOf({ publish, partition }: Outgoing): string {
  return `${partition.epoch}.${(publish.entry as NatsEntry).keyHash}`;
}

/** Gives a message an id that none before `offset` has had. */
function renewId(outgoing: Outgoing, offset: number): undefined {
  const entry: NatsEntry = outgoing.publish.entry;
  entry.generation = Math.max(entry.generation ?? 0, offset);
  entry.msgId = msgIdOfKey(keyOf(outgoing), entry.generation);
}

export class Keys {
  readonly records: KeyRecords;
  readonly #topic: NatsTopic;
  /** Publishes that wait for room, and have yet to be looked up. */
  readonly #waiting = new Queue<Outgoing>();
  #lookingUpWaiting = false;
  readonly #underWay = new Set<Promise<unknown>>();

  constructor(topic: NatsTopic) {
    this.#topic = topic;
    this.records = new KeyRecords(topic);
  }

  flushing(): Promise<unknown> | undefined {
    return this.#underWay.size > 0 ? Promise.all(this.#underWay) : undefined;
  }

  #track(work: Promise<unknown>): void {
    const done = this.#topic.context.scheduler.run(work);
    this.#underWay.add(done);
    done.then(() => this.#underWay.delete(done));
  }

  /** Returns the receipt of each message that is a repeat, and gives the others their ids. */
  async lookUp(messages: readonly Outgoing[]): Promise<(Receipt | undefined)[]> {
    const hasKey = ({ publish }: Outgoing) => (publish.entry as NatsEntry).keyHash !== undefined;
    if (!messages.some(hasKey)) return [];
    await this.records.open();
    return await mapFew(
      messages,
      async (one) => hasKey(one) ? await this.#lookUpOne(one) : undefined,
      PARALLEL,
    );
  }

  async #lookUpOne(outgoing: Outgoing): Promise<Receipt | undefined> {
    const key = keyOf(outgoing);
    const recorded = await this.records.get(key);
    const recent = this.records.recent(key);
    if (recent && recent.offset > (recorded?.offset ?? -1)) {
      return await this.#afterUnrecorded(outgoing, recent);
    }
    return recorded ? this.#after(outgoing, recorded) : renewId(outgoing, 0);
  }

  /** Returns the receipt for a repeat of `use`, or renews the message's id if that is too old. */
  #after(outgoing: Outgoing, use: KeyUse): Receipt | undefined {
    const { name: topic, config, partitions } = this.#topic;
    if (Date.now() - use.timestamp >= config.idempotencyAge) {
      return renewId(outgoing, use.offset + 1);
    }
    const { ids } = partitions[use.partition] ?? outgoing.partition;
    return duplicateOf({ ...use, topic, id: ids.at(use.offset) });
  }

  /** The same for a use that may have no record. It gets one, unless the key is forgotten. */
  async #afterUnrecorded(outgoing: Outgoing, use: KeyUse): Promise<Receipt | undefined> {
    if (await this.records.isEvicted(use.offset)) return renewId(outgoing, use.offset + 1);
    const receipt = this.#after(outgoing, use);
    if (receipt) await this.records.put(keyOf(outgoing), use);
    return receipt;
  }

  /**
   * The server has a message with this one's id at `offset`. Returns:
   *
   * - `"own"` if that is this very message, from an earlier try;
   * - a receipt if this one is a repeat;
   * - nothing if the key is forgotten, and this one is to be sent again with its new id.
   */
  async resolveDuplicate(
    outgoing: Outgoing,
    offset: number,
    mayBeOwn: boolean,
  ): Promise<Receipt | "own" | undefined> {
    const { context: { link }, stream } = this.#topic;
    const entry: NatsEntry = outgoing.publish.entry;
    const message = await stream.read(offset);
    if (message) {
      if (message.headers.get(SENDER) === entry.sender) return "own";
      const { timestamp } = metadataOf(message, message);
      const use = { partition: lastNumberOf(message.subject), offset, timestamp };
      return await this.#afterUnrecorded(outgoing, use);
    }
    // It has been purged, so only its record can tell. Its broker may be cut off, and yet write that.
    const deadline = link.runningTime() + RETRY_FOR_MS;
    do {
      const recorded = await this.records.get(keyOf(outgoing));
      if (recorded?.offset === offset) return this.#after(outgoing, recorded);
      if (mayBeOwn) return "own";
      if (await this.records.isEvicted(offset)) return renewId(outgoing, offset + 1);
      await link.sleep(RETRY_DELAY_MS);
    } while (link.runningTime() < deadline);
    // To reject would have the caller try again until the server has forgotten the id.
    const guess = { partition: outgoing.partition.index, offset, timestamp: entry.timestamp };
    return await this.#afterUnrecorded(outgoing, guess);
  }

  /** Resolves a publish that has been stored, once its key is recorded or cannot be. */
  stored(outgoing: Outgoing): void {
    const { publish } = outgoing;
    this.#track(this.records.put(keyOf(outgoing), publish.entry).finally(() => publish.resolve()));
  }

  /** A publish has begun to wait for room, which a repeat does not need. */
  resolveIfRepeat(outgoing: Outgoing): void {
    this.#waiting.push(outgoing);
    if (this.#lookingUpWaiting) return;
    this.#lookingUpWaiting = true;
    this.#track(this.#lookUpWaiting());
  }

  async #lookUpWaiting(): Promise<void> {
    const waits = (publish: PendingPublish) => publish.position !== undefined;
    try {
      while (this.#waiting.size > 0) {
        const length = Math.min(this.#waiting.size, PARALLEL);
        const some = Array.from({ length }, () => this.#waiting.shift()!)
          .filter(({ publish }) => waits(publish));
        const receipts = await this.lookUp(some);
        for (const [index, { publish }] of some.entries()) {
          if (!receipts[index] || !waits(publish)) continue;
          publish.dequeue();
          publish.resolve(receipts[index]);
        }
        this.#topic.changed();
      }
    } finally {
      this.#lookingUpWaiting = false;
    }
  }
}
