// Where each of a topic's idempotency keys was used. A broker may have died or given up between storing
// a message and recording its key. So before the first lookup, and after a publish that got no answer,
// the topic's newest messages are searched for the ids that are made from keys.

import type { KeyUse } from "../../storage/entry.ts";
import { textOf } from "../codec/codec.ts";
import { CODES } from "./errors.ts";
import { deliveryInfoOf, lastNumberOf, metadataOf } from "./format.ts";
import { NANOS_PER_MS } from "./jetstream.ts";
import { ROUND_SIZE } from "./round.ts";
import { SideStream } from "./side_stream.ts";
import { DUPLICATE_WINDOW_MS } from "./stream.ts";
import type { NatsTopic } from "./topic.ts";

/** How many of the newest messages are searched. */
const SEARCHED = 2 * ROUND_SIZE;
/** About 30 years. The server counts nanoseconds in 64 bits. */
const MAX_AGE_MS = 1e12;

/** The `Nats-Msg-Id` for a key. `generation` is 0, or the offset after its last, forgotten use. */
export function msgIdOfKey(key: string, generation: number): string {
  return `k${key}-${generation}`;
}

/** A `key` is the topic's epoch and the hash of an idempotency key. All but `open` need it open. */
export class KeyRecords {
  readonly #topic: NatsTopic;
  #stream: SideStream | undefined;
  /** The epoch and limits that the stream was last set up for, and that work. */
  #setUp: { readonly for: string; readonly done: Promise<void> } | undefined;
  /** The uses that may have no record, oldest first. */
  #recent = new Map<string, KeyUse>();

  constructor(topic: NatsTopic) {
    this.#topic = topic;
  }

  get #name(): string {
    return `${this.#topic.context.prefix}_keys_${this.#topic.stream.token}`;
  }

  /** A message with a key may have been stored, and not recorded. */
  searchAgain(): void {
    this.#setUp = undefined;
  }

  /** Makes the stream or gives it the topic's limits, if need be. */
  open(): Promise<void> {
    const { config, state } = this.#topic;
    const wanted = `${state?.epoch} ${config.idempotencyAge} ${config.idempotencyKeys}`;
    if (this.#setUp?.for !== wanted) {
      this.#setUp = { for: wanted, done: this.#open() };
      this.#setUp.done.catch(() => this.searchAgain());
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

  /** The last use that has a record. */
  async get(key: string): Promise<KeyUse | undefined> {
    const found = await this.#stream?.last(key);
    return found && JSON.parse(textOf(found.data));
  }

  /** The last use that this broker has come across in the topic itself, or has failed to record. */
  recent(key: string): KeyUse | undefined {
    return this.#recent.get(key);
  }

  async put(key: string, { partition, offset, timestamp }: KeyUse): Promise<void> {
    const use = { partition, offset, timestamp };
    try {
      await this.#stream!.append(key, JSON.stringify(use));
    } catch (error) {
      this.#keep(key, use);
      throw error;
    }
  }

  /** Whether the use at `offset` has no record because newer ones have taken its place. */
  async isEvicted(offset: number): Promise<boolean> {
    const info = await this.#stream!.info();
    if (!info || info.state.messages < this.#topic.config.idempotencyKeys) return false;
    const oldest = await this.#stream!.first(">");
    return oldest !== undefined && JSON.parse(textOf(oldest.data)).offset > offset;
  }

  async delete(): Promise<void> {
    await this.#topic.context.api.call(`STREAM.DELETE.${this.#name}`, undefined, CODES.noStream);
  }
}
