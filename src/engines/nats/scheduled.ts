// The scheduled messages of all topics. Each is stored under its topic and id, and then gets a timer.
//
// Whether one is published or cancelled is settled by the order of the stream, with no lock. Whoever
// wants to do either appends a _claim_ for it, and the first claim stands for good. So a broker that
// dies half way leaves nothing that another cannot finish.
//
// Invariant: a message is removed after its timer, and before its claims. So a first claim counts
// only if the message is seen to be there afterwards.

import type { Entry } from "../../storage/entry.ts";
import { randomToken } from "../../storage/ids.ts";
import { textOf } from "../codec/codec.ts";
import type { Api } from "./api.ts";
import { Unanswered } from "./errors.ts";
import { fieldsOf, hashOf, metadataOf } from "./format.ts";
import { NANOS_PER_MS, type StoredMessage } from "./jetstream.ts";
import { SideStream } from "./side_stream.ts";
import { DUPLICATE_WINDOW_MS } from "./stream.ts";
import { type Timer, Timers } from "./timers.ts";

/** What the header `Sluice-Scheduled` has. */
interface Label {
  readonly at: number;
  /** Sets it apart from every other scheduled message. */
  readonly token: string;
  readonly keyHash?: string | undefined;
}

export interface StoredScheduled extends Timer, Label, Pick<Entry, "key" | "headers"> {
  readonly data: Uint8Array;
}

export interface Claim {
  /** Its sequence number. */
  readonly seq: number;
  /** The broker that is to publish the message. Without one, it is cancelled. */
  readonly by?: string;
  /** The topic's end before that broker began. */
  readonly end?: number;
}

function parse(message: StoredMessage): StoredScheduled {
  const label: Label = JSON.parse(message.headers.get("Sluice-Scheduled"));
  const { key, headers } = metadataOf(message, message);
  return { ...label, seq: message.seq, key, headers, data: message.data };
}

/** A `topic` is always a topic's token here. */
export class ScheduledMessages {
  readonly timers: Timers;
  readonly #stream: SideStream;

  constructor(api: Api, prefix: string, replicas: number) {
    this.timers = new Timers(api, prefix, replicas);
    this.#stream = new SideStream(api, `${prefix}.scheduled.`, {
      name: `${prefix}_scheduled`,
      num_replicas: replicas,
      duplicate_window: DUPLICATE_WINDOW_MS * NANOS_PER_MS,
    }, 2);
  }

  /** Stores a message, and cancels the earlier ones of its id that are due after `now`. */
  async add(topic: string, id: string, at: number, entry: Entry, now: number): Promise<void> {
    const { idempotencyKey, encoded } = entry;
    const label: Label = {
      at,
      token: randomToken(),
      keyHash: idempotencyKey && hashOf(idempotencyKey),
    };
    const fields = { "Nats-Msg-Id": label.token, "Sluice-Scheduled": JSON.stringify(label) };
    const seq = await this.#stream.append(keyOf(topic, id), encoded!, fieldsOf(entry, fields));
    await this.timers.add(topic, { at, seq });
    for await (const other of this.withId(topic, id)) {
      if (other.seq === seq) return;
      if (other.seq < seq && other.at > now) await this.cancel(topic, other);
    }
    // It has been cancelled or published already, perhaps before it had a timer.
    await this.removeStrayTimer(topic, { at, seq });
  }

  /** Yields the messages of an id, oldest first. */
  async *withId(topic: string, id: string): AsyncGenerator<StoredScheduled> {
    let found = await this.#stream.first(keyOf(topic, id));
    while (found) {
      yield parse(found);
      found = await this.#stream.first(keyOf(topic, id), found.seq + 1);
    }
  }

  async read({ seq }: Timer): Promise<StoredScheduled | undefined> {
    const found = await this.#stream.at(seq);
    return found && parse(found);
  }

  /** Returns whether it was this call that kept the message from being published. */
  async cancel(topic: string, message: Timer): Promise<boolean> {
    const claimed = await this.claim(topic, message, {});
    if (claimed === undefined) return false;
    if (claimed.own) await this.remove(topic, message, claimed.first);
    return claimed.own;
  }

  async firstClaim(topic: string, { seq }: Timer): Promise<Claim | undefined> {
    const found = await this.#stream.first(`${topic}.claim.${seq}`);
    return found && { ...JSON.parse(textOf(found.data)), seq: found.seq };
  }

  /** Returns the claim that stands and whether it is this one, or nothing if the message is gone. */
  async claim(
    topic: string,
    message: Timer,
    claim: Omit<Claim, "seq">,
  ): Promise<{ first: Claim; own: boolean } | undefined> {
    const key = `${topic}.claim.${message.seq}`;
    const fields = { "Nats-Msg-Id": randomToken() };
    const seq = await this.#stream.append(key, JSON.stringify(claim), fields);
    const first = await this.firstClaim(topic, message);
    const exists = await this.#stream.at(message.seq) !== undefined;
    if (exists && first === undefined) throw new Unanswered();
    const own = first?.seq === seq;
    if (!exists || !own) await this.#stream.delete(seq);
    return exists ? { first: first!, own } : undefined;
  }

  /** The message has been published, or has a cancel for its first claim. */
  async remove(topic: string, message: Timer, first: Claim): Promise<void> {
    await this.timers.remove(topic, message);
    await this.#stream.delete(message.seq);
    await this.#stream.delete(first.seq);
  }

  /** Removes a timer whose message seems to be gone, once a write has shown that reads are current. */
  async removeStrayTimer(topic: string, timer: Timer): Promise<void> {
    if (await this.timers.find(topic, timer) === undefined) return;
    await this.#stream.delete(await this.#stream.append(`${topic}.claim.0`, "{}"));
    if (!await this.#stream.at(timer.seq)) await this.timers.remove(topic, timer);
  }

  async removeAll(topic: string): Promise<void> {
    await this.timers.removeAll(topic);
    await this.#stream.deleteAll(`${topic}.>`);
  }
}

function keyOf(topic: string, id: string): string {
  return `${topic}.id.${hashOf(id)}`;
}
