// Dead letters are shared by all brokers. A letter's payload is kept apart from the rest, so that
// a message of the largest size still fits.

import type { DeadLetterFilter, LetterStore } from "../../storage/engine.ts";
import {
  type Entry,
  type Letter,
  type LetterRef,
  type Receipt,
  receiptOf,
  refOf,
} from "../../storage/entry.ts";
import { bytesOf, decode } from "../codec/codec.ts";
import { packThrown, type Thrown, unpackThrown } from "../codec/thrown.ts";
import { mapFew } from "./consumers.ts";
import type { NatsContext } from "./context.ts";
import { tokenOf } from "./format.ts";
import { refusesSafely } from "./jetstream.ts";
import { KeyValue } from "./key_value.ts";

/** With more room than this, it is safe for brokers to add letters at the same time. */
const MAX_RIVALS = 100;

interface StoredLetter extends Omit<Receipt, "duplicate"> {
  key?: string | undefined;
  headers: Entry["headers"];
  subscription: string;
  error: Thrown;
  attempts: number;
  failedAt: number;
}

/** A part that is left out matches any. */
function keyOf(topic?: string, subscription?: string, id?: string): string {
  const parts = [topic, subscription, id];
  return parts.map((part) => part === undefined ? "*" : tokenOf(part)).join(".");
}

export function keyOfLetter({ topic, subscription, id }: LetterRef): string {
  return keyOf(topic, subscription, id);
}

export class NatsLetters implements LetterStore {
  readonly #context: NatsContext;
  readonly #store: KeyValue;
  /** The version that each letter had when `scan` came upon it. */
  readonly #versions = new WeakMap<LetterRef, number>();
  /** The keys of the letters that are being deleted. */
  readonly #deleting = new Set<string>();

  constructor(context: NatsContext) {
    this.#context = context;
    this.#store = new KeyValue(context.api, context.prefix, "letters", context.replicas);
  }

  /** Runs calls one at a time, so that each sees what those before it did. */
  #serialize<T>(work: () => Promise<T>): Promise<T> {
    return this.#context.scheduler.inOrder("letters", (earlier) => earlier?.then(work) ?? work());
  }

  count(): Promise<number> {
    return this.#serialize(async () => (await this.#store.info())?.state.messages ?? 0);
  }

  put(letter: Letter, capacity: number): Promise<boolean> {
    const { entry, subscription, attempts, failedAt } = letter;
    const { key, headers, encoded } = entry;
    const error = packThrown(letter.error);
    const stored: StoredLetter = {
      ...receiptOf(entry),
      key,
      headers,
      subscription,
      error,
      attempts,
      failedAt,
    };
    const { api, records } = this.#context;
    const letterKey = keyOfLetter(refOf(letter));
    return this.#serialize(async () => {
      let payloadWritten = false;
      while (true) {
        const info = (await this.#store.info(true))!;
        const { messages, last_seq } = info.state;
        if (messages >= capacity && !await this.#store.get(letterKey)) {
          if (payloadWritten) await records.remove(`payload.${letterKey}`);
          return false;
        }
        if (!payloadWritten) await records.put(`payload.${letterKey}`, bytesOf(encoded!));
        payloadWritten = true;
        // The put fails if another broker has added a letter since, perhaps taking the room.
        const guarded = capacity - messages < MAX_RIVALS && refusesSafely(api, info);
        const unchanged = guarded ? { "Nats-Expected-Last-Sequence": String(last_seq) } : undefined;
        if (await this.#store.put(letterKey, JSON.stringify(stored), unchanged)) return true;
      }
    });
  }

  async *scan(
    { topic, subscription, id }: DeadLetterFilter,
    size: () => number,
  ): AsyncIterable<LetterRef[]> {
    const newest = (await this.#serialize(() => this.#store.info()))?.state.last_seq;
    if (newest === undefined) return;
    let page: LetterRef[] = [];
    const found = this.#store.scan<StoredLetter>(keyOf(topic, subscription, id));
    for await (const [stored, version] of found) {
      if (version > newest) break;
      if (page.push(this.#refOf(stored, version)) < size()) continue;
      yield page;
      page = [];
    }
    yield page;
  }

  /** Like `scan`, for one key. */
  async lookUp(key: string): Promise<LetterRef | undefined> {
    const [stored, version] = await this.#store.getVersion<StoredLetter>(key);
    return stored && this.#refOf(stored, version);
  }

  #refOf({ id, topic, subscription }: StoredLetter, version: number): LetterRef {
    const letter = { id, topic, subscription };
    this.#versions.set(letter, version);
    return letter;
  }

  /** Whether two finds of a letter saw the same one, which has not failed again in between. */
  isSame(letter: LetterRef, other: LetterRef): boolean {
    return this.#versions.get(letter) === this.#versions.get(other);
  }

  isDeleting(key: string): boolean {
    return this.#deleting.has(key);
  }

  get(letter: LetterRef): Promise<Letter | undefined> {
    return this.#serialize(async () => {
      const stored = await this.#store.getJson<StoredLetter>(keyOfLetter(letter));
      return stored && await this.#load(stored);
    });
  }

  async #load(
    { subscription, error, attempts, failedAt, key, headers, ...receipt }: StoredLetter,
  ): Promise<Letter | undefined> {
    const { records, codec, host } = this.#context;
    const encoded = await records.get(`payload.${keyOf(receipt.topic, subscription, receipt.id)}`);
    if (encoded === undefined) return undefined; // Another broker has just removed it.
    const entry = decode(
      { ...receipt, key, headers: Object.freeze(headers), encoded },
      codec,
      host.clones(receipt.topic),
    );
    return { entry, subscription, error: unpackThrown(error), attempts, failedAt };
  }

  delete(letters: readonly LetterRef[]): Promise<number> {
    const keys = letters.map(keyOfLetter);
    for (const key of keys) this.#deleting.add(key);
    return this.#serialize(async () => {
      const counts = await mapFew(keys, async (key) => {
        const count = await this.#store.remove(key);
        await this.#context.records.remove(`*.${key}`); // Its payload, and any claim on it.
        return count;
      });
      return counts.reduce((sum, count) => sum + count, 0);
    }).finally(() => keys.forEach((key) => this.#deleting.delete(key)));
  }
}
