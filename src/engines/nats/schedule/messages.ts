// The scheduled messages of all topics. Each is stored under its topic and id, and then gets a timer.
//
// Whether one is published or cancelled is settled by the order of the stream, with no lock. Whoever
// wants to do either appends a _claim_ for it, and the first claim stands for good. So whatever a broker
// has claimed, another can finish. A message that never got its timer is not scheduled: it stays
// until its id is next used, or its topic is deleted.
//
// Invariant: a message is removed after its timer, and before its claims. So a first claim counts
// only if the message is seen to be there afterwards.

import type { Entry } from "../../../storage/entry.ts";
import { randomToken } from "../../../storage/ids.ts";
import { bytesOf, textOf } from "../../codec/codec.ts";
import type { Api } from "../api.ts";
import { Refused, Unanswered } from "../errors.ts";
import { fieldsOf, hashOf, lastNumberOf, metadataOf } from "../format.ts";
import { NANOS_PER_MS, type StoredMessage } from "../jetstream.ts";
import { SideStream } from "../side_stream.ts";
import { DUPLICATE_WINDOW_MS } from "../stream.ts";
import { type Timer, TimerIndex } from "./timers.ts";

const CANNOT_TELL = "NATS can no longer tell whether the scheduled message was cancelled";

/** What the header `Sluice-Scheduled` has. */
interface ScheduledHeader {
  readonly at: number;
  /** Sets it apart from every other scheduled message. */
  readonly uid: string;
  readonly keyHash?: string | undefined;
}

export interface StoredScheduled extends Timer, ScheduledHeader, Pick<Entry, "key" | "headers"> {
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
  const header: ScheduledHeader = JSON.parse(message.headers.get("Sluice-Scheduled"));
  const { key, headers } = metadataOf(message, message);
  return {
    ...header,
    seq: message.seq,
    size: message.data.length,
    key,
    headers,
    data: message.data,
  };
}

/** Each `token` is that of a topic. */
export class ScheduledMessages {
  readonly timers: TimerIndex;
  readonly #stream: SideStream;

  constructor(api: Api, prefix: string, replicas: number) {
    this.timers = new TimerIndex(api, prefix, replicas);
    this.#stream = new SideStream(api, `${prefix}.scheduled.`, {
      name: `${prefix}_scheduled`,
      num_replicas: replicas,
      duplicate_window: DUPLICATE_WINDOW_MS * NANOS_PER_MS,
    }, 2);
  }

  /** Stores a message, and cancels the earlier ones of its id that are not due by then. */
  async add(token: string, id: string, at: number, entry: Entry): Promise<void> {
    const { idempotencyKey, encoded } = entry;
    const header: ScheduledHeader = {
      at,
      uid: randomToken(),
      keyHash: idempotencyKey && hashOf(idempotencyKey),
    };
    const fields = { "Nats-Msg-Id": header.uid, "Sluice-Scheduled": JSON.stringify(header) };
    const seq = await this.#stream.append(keyOf(token, id), encoded!, fieldsOf(entry, fields));
    const timer = { at, seq, size: bytesOf(encoded!).length };
    await this.timers.add(token, timer).catch(async (error) => {
      if (error instanceof Refused) await this.#stream.delete(seq);
      throw error;
    });
    for await (const other of this.withId(token, id)) {
      if (other.seq === seq) return;
      if (other.seq < seq && other.at > Date.now()) await this.cancel(token, other);
    }
    // It has been cancelled or published already, perhaps before it had a timer.
    await this.removeStrayTimer(token, timer);
  }

  /** Yields the messages of an id, oldest first. */
  async *withId(token: string, id: string): AsyncGenerator<StoredScheduled> {
    for await (const found of this.#stream.matching(keyOf(token, id))) yield parse(found);
  }

  async read({ seq }: Pick<Timer, "seq">): Promise<StoredScheduled | undefined> {
    const found = await this.#stream.at(seq);
    return found && parse(found);
  }

  /** Returns whether it was this call that kept the message from being published. */
  async cancel(token: string, message: Timer): Promise<boolean> {
    let claimed;
    try {
      claimed = await this.claim(token, message, {});
    } catch (error) {
      if (error instanceof Refused) return await this.#cancelUnclaimed(token, message);
      throw error;
    }
    if (claimed?.own) await this.remove(token, message, claimed.first);
    return claimed?.own === true;
  }

  /** With storage full no claim can be stored, and cancelling is a way to make room. */
  async #cancelUnclaimed(token: string, message: Timer): Promise<boolean> {
    if (await this.firstClaim(token, message) || !await this.read(message)) return false;
    await this.timers.remove(token, message);
    await this.#stream.delete(message.seq);
    if (await this.firstClaim(token, message)) throw new Error(CANNOT_TELL);
    return true;
  }

  async lastSeq(): Promise<number> {
    return (await this.#stream.info())?.state.last_seq ?? 0;
  }

  async firstClaim(token: string, { seq }: Pick<Timer, "seq">): Promise<Claim | undefined> {
    const found = await this.#stream.first(`${token}.claim.${seq}`);
    return found && parseClaim(found);
  }

  /** Yields a topic's claims, oldest first, each with its message's sequence number. */
  async *claims(token: string): AsyncGenerator<[Claim, number]> {
    for await (const found of this.#stream.matching(`${token}.claim.*`)) {
      yield [parseClaim(found), lastNumberOf(found.subject)];
    }
  }

  /** Its message is gone. */
  async removeStrayClaim({ seq }: Claim): Promise<void> {
    await this.#stream.delete(seq);
  }

  /** Returns the claim that stands and whether it is this one, or nothing if the message is gone. */
  async claim(
    token: string,
    message: Timer,
    claim: Omit<Claim, "seq">,
  ): Promise<{ first: Claim; own: boolean } | undefined> {
    const key = `${token}.claim.${message.seq}`;
    const fields = { "Nats-Msg-Id": randomToken() };
    const seq = await this.#stream.append(key, JSON.stringify(claim), fields);
    const first = await this.firstClaim(token, message);
    const exists = await this.#stream.at(message.seq) !== undefined;
    if (exists && first === undefined) throw new Unanswered();
    const own = first?.seq === seq;
    if (!exists && !claim.by && !await this.#stream.at(seq)) {
      // Another broker seems to have finished this cancel, which had stood for long.
      throw new Error(CANNOT_TELL);
    }
    if (!exists || !own) await this.#stream.delete(seq);
    return exists ? { first: first!, own } : undefined;
  }

  /** The message has been published, or has a cancel for its first claim. */
  async remove(token: string, message: Timer, first: Claim): Promise<void> {
    await this.timers.remove(token, message);
    await this.#stream.delete(message.seq);
    await this.#stream.delete(first.seq);
  }

  /** Removes a timer if its message is gone. */
  async removeStrayTimer(token: string, timer: Timer): Promise<void> {
    if (await this.timers.find(token, timer) === undefined) return;
    // A new leader may not have the message yet. Once it has stored this dummy, it has all before.
    const dummy = await this.#stream.append(`${token}.claim.0`, "{}");
    await this.#stream.delete(dummy);
    if (!await this.#stream.at(timer.seq)) await this.timers.remove(token, timer);
  }

  async removeAll(token: string): Promise<void> {
    await this.timers.removeAll(token);
    await this.#stream.deleteAll(`${token}.>`);
  }
}

export function msgIdOf({ uid }: StoredScheduled): string {
  return `s${uid}`;
}

function keyOf(token: string, id: string): string {
  return `${token}.id.${hashOf(id)}`;
}

function parseClaim({ data, seq }: StoredMessage): Claim {
  return { ...JSON.parse(textOf(data)), seq };
}
