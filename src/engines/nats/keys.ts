// A topic's idempotency keys. A key is looked up just before its message is sent, and recorded once
// that is stored, before the publish resolves. Two things cover the time in between:
//
// - The message's `Nats-Msg-Id` is made from the key, so the server refuses a second one for as long
//   as its duplicate window lasts. A key that is used again once it is forgotten gets a new id, made
//   from the offset of its last use.
// - A broker may have died or given up in between. So before the first lookup, and after a publish
//   that got no answer, the newest messages are searched for such ids.

import { Queue } from "../../base/queue.ts";
import { duplicateOf, type KeyUse, type Receipt, receiptOf } from "../../storage/entry.ts";
import type { PendingPublish } from "../../storage/publish_queue.ts";
import { textOf } from "../codec/codec.ts";
import { CONFIRM_MS } from "./api.ts";
import { mapFew } from "./consumers.ts";
import { CODES } from "./errors.ts";
import { deliveryInfoOf, lastNumberOf, metadataOf } from "./format.ts";
import { NANOS_PER_MS } from "./jetstream.ts";
import type { NamedEntry, Outgoing } from "./round.ts";
import { SideStream } from "./side_stream.ts";
import { DUPLICATE_WINDOW_MS } from "./stream.ts";
import type { NatsTopic } from "./topic.ts";

/** How many of the newest messages are searched: two rounds. */
const SEARCHED = 2000;
/** How many lookups are under way at once. */
const PARALLEL = 256;
/** About 30 years. The server counts nanoseconds in 64 bits. */
const MAX_AGE_MS = 1e12;

export class Keys {
  readonly #topic: NatsTopic;
  #stream: SideStream | undefined;
  /** The epoch and limits that the stream was last set up for, and that work. */
  #setUp: { readonly for: string; readonly done: Promise<void> } | undefined;
  /** The uses that may have no record, by hash. */
  #recent = new Map<string, KeyUse>();
  /** Publishes that wait for room, and need none if they are repeats. */
  readonly #waiting = new Queue<Outgoing>();
  readonly #underWay = new Set<Promise<unknown>>();
  #lookingAhead = false;

  constructor(topic: NatsTopic) {
    this.#topic = topic;
  }

  get #name(): string {
    return `${this.#topic.context.prefix}_keys_${this.#topic.stream.token}`;
  }

  flushing(): Promise<unknown> | undefined {
    return this.#underWay.size > 0 ? Promise.all(this.#underWay) : undefined;
  }

  #track(work: Promise<unknown>): void {
    const done = this.#topic.context.scheduler.run(work);
    this.#underWay.add(done);
    done.then(() => this.#underWay.delete(done));
  }

  /** A message with a key may have been stored, and not recorded. */
  doubt(): void {
    this.#setUp = undefined;
  }

  #ready(): Promise<void> {
    const { config, state } = this.#topic;
    const wanted = `${state?.epoch} ${config.idempotencyAge} ${config.idempotencyKeys}`;
    if (this.#setUp?.for !== wanted) {
      this.#setUp = { for: wanted, done: this.#open() };
      this.#setUp.done.catch(() => this.doubt());
    }
    return this.#setUp.done;
  }

  async #open(): Promise<void> {
    const { context: { api, prefix }, config, stream: { token } } = this.#topic;
    const state = await this.#topic.refresh();
    if (state === undefined) return; // The topic was deleted, which has rejected its publishes.
    // A record outlives the server's memory of its id, so that the key is known to be forgotten.
    const age = Math.ceil(config.idempotencyAge) + 2 * DUPLICATE_WINDOW_MS;
    const limits = {
      max_msgs: Number.isSafeInteger(config.idempotencyKeys) ? config.idempotencyKeys : -1,
      max_age: age > MAX_AGE_MS ? 0 : age * NANOS_PER_MS,
    };
    const stream = this.#stream = new SideStream(api, `${prefix}.keys.${token}.`, {
      ...limits,
      name: this.#name,
      num_replicas: state.info.config.num_replicas,
      max_msgs_per_subject: 1,
      duplicate_window: 1000 * NANOS_PER_MS,
    }, 2);
    const existing = await stream.info();
    const actual = (existing ?? await stream.info(true))!.config;
    if (actual.max_msgs !== limits.max_msgs || actual.max_age !== limits.max_age) {
      await api.call(`STREAM.UPDATE.${stream.name}`, { ...actual, ...limits });
    }
    if (existing) await this.#search(state.end - SEARCHED);
  }

  async #search(offset: number): Promise<void> {
    const found = await this.#topic.stream.idsFrom(offset);
    for (const [id, message] of found) {
      const [, key] = /^k(\w+\.\w+)-\d+$/.exec(id) ?? [];
      if (key === undefined) continue;
      const delivery = deliveryInfoOf(message.reply!);
      const { timestamp } = metadataOf(message, delivery);
      const partition = lastNumberOf(message.subject);
      this.#keep(key, { partition, offset: delivery.offset, timestamp });
    }
  }

  #keep(key: string, use: KeyUse): void {
    this.#recent.delete(key);
    this.#recent.set(key, use);
    if (this.#recent.size > 4 * SEARCHED) this.#recent = new Map([...this.#recent].slice(SEARCHED));
  }

  async #recorded(key: string): Promise<KeyUse | undefined> {
    const found = await this.#stream?.last(key);
    return found && JSON.parse(textOf(found.data));
  }

  async #record(key: string, { partition, offset, timestamp }: KeyUse): Promise<void> {
    await this.#stream!.append(key, JSON.stringify({ partition, offset, timestamp }));
  }

  /** Returns the receipt of each message that is a repeat, and gives the others their ids. */
  async lookUp(messages: readonly Outgoing[]): Promise<(Receipt | undefined)[]> {
    await this.#ready();
    return await mapFew(messages, (outgoing) => this.#lookUpOne(outgoing), PARALLEL);
  }

  async #lookUpOne(outgoing: Outgoing): Promise<Receipt | undefined> {
    const entry: NamedEntry = outgoing.publish.entry;
    if (entry.keyHash === undefined) return undefined;
    const key = keyOf(outgoing);
    const recorded = await this.#recorded(key);
    const recent = this.#recent.get(key);
    entry.msgId ??= `k${key}-0`;
    if (recent && recent.offset > (recorded?.offset ?? -1)) return this.#judge(outgoing, recent);
    return recorded && this.#judge(outgoing, recorded, true);
  }

  /** Returns the receipt for a repeat of `use`. If that is forgotten, renews the message's id. */
  async #judge(outgoing: Outgoing, use: KeyUse, recorded = false): Promise<Receipt | undefined> {
    const { name: topic, config, partitions } = this.#topic;
    const key = keyOf(outgoing);
    const expired = Date.now() - use.timestamp >= config.idempotencyAge;
    if (expired || (!recorded && await this.#isEvicted(use.offset))) {
      const entry: NamedEntry = outgoing.publish.entry;
      const generation = Math.max(use.offset + 1, Number(entry.msgId!.split("-")[1]));
      entry.msgId = `k${key}-${generation}`;
      return undefined;
    }
    if (!recorded) await this.#record(key, use);
    const { ids } = partitions[use.partition] ?? outgoing.partition;
    return duplicateOf({ ...use, topic, id: ids.at(use.offset) });
  }

  /** Whether a use has no record because newer ones have taken its place. */
  async #isEvicted(offset: number): Promise<boolean> {
    const info = await this.#stream!.info();
    if (!info || info.state.messages < this.#topic.config.idempotencyKeys) return false;
    const oldest = await this.#stream!.first(">");
    return oldest !== undefined && JSON.parse(textOf(oldest.data)).offset > offset;
  }

  /**
   * The server has a message with this one's id at `offset`. Returns `"own"` if that may be and seems
   * to be this very one, the receipt for a repeat, or nothing if it is to be sent with a new id.
   */
  async resolveDuplicate(
    outgoing: Outgoing,
    offset: number,
    mayBeOwn: boolean,
  ): Promise<Receipt | "own" | undefined> {
    const entry: NamedEntry = outgoing.publish.entry;
    if (entry.keyHash === undefined) return mayBeOwn ? "own" : duplicateOf(entry);
    const { context: { link }, stream } = this.#topic;
    const message = await stream.read(offset);
    if (message) {
      const partition = lastNumberOf(message.subject);
      const { timestamp } = metadataOf(message, message);
      const same = timestamp === entry.timestamp && partition === outgoing.partition.index;
      if (mayBeOwn && same) return "own";
      return await this.#judge(outgoing, { partition, offset, timestamp });
    }
    // It has been purged, so only its record can tell, and that may be on its way.
    if (!mayBeOwn && !await this.#isEvicted(offset)) await link.sleep(CONFIRM_MS);
    const recorded = await this.#recorded(keyOf(outgoing));
    if (recorded?.offset === offset) return await this.#judge(outgoing, recorded, true);
    if (mayBeOwn) return "own";
    const guess = { partition: outgoing.partition.index, offset, timestamp: entry.timestamp };
    return await this.#judge(outgoing, guess);
  }

  /** Resolves a publish that has been stored, once its key is recorded or cannot be. */
  stored(outgoing: Outgoing): void {
    const { publish } = outgoing;
    const key = keyOf(outgoing);
    const use = receiptOf(publish.entry);
    const failed = (error: unknown) => {
      this.#keep(key, use);
      throw error;
    };
    this.#track(this.#record(key, use).catch(failed).finally(() => publish.resolve()));
  }

  /** Resolves a publish that waits for room at once, if it is a repeat. */
  lookAhead(outgoing: Outgoing): void {
    this.#waiting.push(outgoing);
    if (this.#lookingAhead) return;
    this.#lookingAhead = true;
    this.#track(this.#lookAtWaiting());
  }

  async #lookAtWaiting(): Promise<void> {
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
      this.#lookingAhead = false;
    }
  }

  async delete(): Promise<void> {
    await this.#topic.context.api.call(`STREAM.DELETE.${this.#name}`, undefined, CODES.noStream);
  }
}

/** It includes the epoch, so that a later topic of the same name starts afresh. */
function keyOf({ publish, partition }: Outgoing): string {
  return `${partition.epoch}.${(publish.entry as NamedEntry).keyHash}`;
}
