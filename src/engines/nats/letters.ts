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
import { bytesOf, decode, textOf } from "../codec/codec.ts";
import { packThrown, type Thrown, unpackThrown } from "../codec/thrown.ts";
import { realNow } from "./clock.ts";
import type { NatsContext } from "./context.ts";
import { tokenOf } from "./format.ts";
import { KeyValue } from "./key_value.ts";

/** Once no broker has answered for a subscription, how long it is before they are asked again. */
const ABSENT_MS = 1000;

interface StoredLetter extends Receipt {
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

const keyOfLetter = ({ topic, subscription, id }: LetterRef) => keyOf(topic, subscription, id);

export class NatsLetters implements LetterStore {
  readonly #context: NatsContext;
  readonly #store: KeyValue;
  /** The subscriptions that no broker has answered for, and until when that is trusted. */
  readonly #absent = new Map<string, number>();
  #serving = false;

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
    const { records } = this.#context;
    const letterKey = keyOfLetter(refOf(letter));
    return this.#serialize(async () => {
      let payloadWritten = false;
      while (true) {
        const { messages, last_seq } = (await this.#store.info(true))!.state;
        if (messages >= capacity && !await this.#store.get(letterKey)) {
          if (payloadWritten) await records.remove(`payload.${letterKey}`);
          return false;
        }
        if (!payloadWritten) await records.put(`payload.${letterKey}`, bytesOf(encoded!));
        payloadWritten = true;
        // The put fails if another broker has added a letter since, perhaps taking the room.
        const unchanged = { "Nats-Expected-Last-Sequence": String(last_seq) };
        if (await this.#store.put(letterKey, JSON.stringify(stored), unchanged)) return true;
      }
    });
  }

  find({ topic, subscription, id }: DeadLetterFilter, limit: number): Promise<LetterRef[]> {
    return this.#serialize(async () => {
      const letters: LetterRef[] = [];
      for await (const stored of this.#store.scan<StoredLetter>(keyOf(topic, subscription, id))) {
        if (letters.length >= limit) break;
        letters.push({ id: stored.id, topic: stored.topic, subscription: stored.subscription });
      }
      return letters;
    });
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
    return this.#serialize(async () => {
      let count = 0;
      for (const key of letters.map(keyOfLetter)) {
        count += await this.#store.remove(key);
        await this.#context.records.remove(`payload.${key}`);
      }
      return count;
    });
  }

  /** Asks which brokers have the subscription, and hands the letter to the first that answers. */
  async forward(letter: LetterRef): Promise<boolean> {
    const { api, prefix } = this.#context;
    const target = JSON.stringify([letter.subscription, letter.topic]);
    for (const [key, until] of this.#absent) {
      if (realNow() > until) this.#absent.delete(key);
    }
    if (!this.#absent.has(target)) {
      const offer = await api.request(`${prefix}.redrive`, target);
      if (offer?.reply) {
        const taken = await api.request(offer.reply, keyOfLetter(letter));
        return taken?.data.length === 1;
      }
    }
    this.#absent.set(target, realNow() + ABSENT_MS);
    return false;
  }

  /** Takes the letters that other brokers forward, from now on. */
  serve(): void {
    const { api, prefix, host } = this.#context;
    if (this.#serving || api.closedError) return;
    this.#serving = true;
    const inbox = api.newInbox();
    this.#answer(inbox, async (key, reply) => {
      const taken = await this.#serialize(() => this.#redrive(key));
      api.publish(reply, taken ? "1" : "");
    });
    this.#answer(`${prefix}.redrive`, (target, reply) => {
      const [subscription, topic] = JSON.parse(target);
      if (host.reads(subscription, topic)) api.publish(reply, "", inbox);
    });
  }

  /** Returns whether a subscription in this broker took the letter that is stored under `key`. */
  async #redrive(key: string): Promise<boolean> {
    const stored = await this.#store.getJson<StoredLetter>(key);
    if (stored === undefined) return false;
    const { id, topic, subscription } = stored;
    return this.#context.host.redrive({ id, topic, subscription });
  }

  /** Anyone can publish on `subject`, so a malformed request is reported rather than thrown. */
  #answer(subject: string, handler: (request: string, reply: string) => unknown): void {
    const { api, scheduler } = this.#context;
    const handle = async (data: Uint8Array, reply: string) => await handler(textOf(data), reply);
    api.subscribe(subject, ({ data, reply }) => {
      if (reply) scheduler.run(handle(data, reply));
    });
  }
}
