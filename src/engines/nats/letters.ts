// Dead letters are shared by all brokers. A letter's payload is kept apart from the rest, so that
// a message of the largest size still fits.

import type { DeadLetterFilter, LetterStore } from "../../storage/engine.ts";
import { type Entry, type Letter, type Receipt, receiptOf } from "../../storage/entry.ts";
import { bytesOf, decode, textOf } from "../codec/codec.ts";
import { packThrown, type Thrown, unpackThrown } from "../codec/thrown.ts";
import { realNow } from "./clock.ts";
import type { Context } from "./context.ts";
import { tokenOf } from "./format.ts";
import { KeyValue } from "./key_value.ts";

/** How long the knowledge that no broker has some subscription is trusted. */
const ABSENT_MS = 1000;

interface Stored extends Receipt {
  key?: string | undefined;
  headers: Entry["headers"];
  subscription: string;
  error: Thrown;
  attempts: number;
  failedAt: number;
}

function keyOf(topic?: string, subscription?: string, id?: string): string {
  return [topic, subscription, id].map((part) => part === undefined ? "*" : tokenOf(part)).join(
    ".",
  );
}

const keyOfLetter = ({ entry, subscription }: Letter) => keyOf(entry.topic, subscription, entry.id);

export class NatsLetters implements LetterStore {
  readonly #context: Context;
  readonly #store: KeyValue;
  readonly #absent = new Map<string, number>();
  #serving = false;

  constructor(context: Context) {
    this.#context = context;
    this.#store = new KeyValue(context.api, context.prefix, "letters", context.replicas);
  }

  /** Calls take turns, so that each sees what those before it did. */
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
    const stored: Stored = {
      ...receiptOf(entry),
      key,
      headers,
      subscription,
      error,
      attempts,
      failedAt,
    };
    const { records } = this.#context;
    const at = keyOfLetter(letter);
    return this.#serialize(async () => {
      for (let written = false;; written = true) {
        const { messages, last_seq } = (await this.#store.info(true))!.state;
        if (messages >= capacity && !await this.#store.get(at)) {
          if (written) await records.remove(`payload.${at}`);
          return false;
        }
        if (!written) await records.put(`payload.${at}`, bytesOf(encoded!));
        // Only if no other broker has taken the room meanwhile.
        const unchanged = { "Nats-Expected-Last-Sequence": String(last_seq) };
        if (await this.#store.put(at, JSON.stringify(stored), unchanged)) return true;
      }
    });
  }

  list({ topic, subscription, id }: DeadLetterFilter, limit: number): Promise<Letter[]> {
    return this.#serialize(async () => {
      const letters: Letter[] = [];
      for await (const stored of this.#store.scan<Stored>(keyOf(topic, subscription, id))) {
        if (letters.length >= limit) break;
        const letter = await this.#load(stored);
        if (letter) letters.push(letter);
      }
      return letters;
    });
  }

  async #load(
    { subscription, error, attempts, failedAt, key, headers, ...receipt }: Stored,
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

  delete(letters: readonly Letter[]): Promise<number> {
    return this.#serialize(async () => {
      let count = 0;
      for (const key of letters.map(keyOfLetter)) {
        count += await this.#store.remove(key);
        await this.#context.records.remove(`payload.${key}`);
      }
      return count;
    });
  }

  /** Asks every broker who has the subscription, and gives the letter to the first that answers. */
  async forward(letter: Letter): Promise<boolean> {
    const { api, prefix } = this.#context;
    const wanted = JSON.stringify([letter.subscription, letter.entry.topic]);
    for (const [key, until] of this.#absent) {
      if (realNow() > until) this.#absent.delete(key);
    }
    if (!this.#absent.has(wanted)) {
      const offer = await api.request(`${prefix}.redrive`, wanted);
      if (offer?.reply) {
        return (await api.request(offer.reply, keyOfLetter(letter)))?.data.length === 1;
      }
    }
    this.#absent.set(wanted, realNow() + ABSENT_MS);
    return false;
  }

  /** Takes the letters that other brokers forward, from now on. */
  serve(): void {
    const { api, prefix, host, scheduler } = this.#context;
    if (this.#serving || api.closedError) return;
    this.#serving = true;
    const inbox = api.newInbox();
    const take = async (key: string) => {
      const stored = await this.#store.getJson<Stored>(key);
      const letter = stored && await this.#load(stored);
      return letter !== undefined && host.redrive(letter);
    };
    // Anyone can publish on these subjects, so a request that makes no sense must not throw.
    const handle = (subject: string, answer: (request: string, reply: string) => unknown) =>
      api.subscribe(subject, ({ data, reply }) => {
        if (reply) scheduler.run((async () => await answer(textOf(data), reply))());
      });
    handle(
      inbox,
      async (key, reply) => api.publish(reply, await this.#serialize(() => take(key)) ? "1" : ""),
    );
    handle(`${prefix}.redrive`, (wanted, reply) => {
      const [subscription, topic] = JSON.parse(wanted);
      if (host.reads(subscription, topic)) api.publish(reply, "", inbox);
    });
  }
}
