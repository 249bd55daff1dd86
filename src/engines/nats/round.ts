// A round is what a topic has in flight. Whatever fails, the server stores a partition's messages in
// their order, and once. How depends on what the stream can do:
//
//   "batch"    The round is one atomic batch.
//   "chain"    Each message names the one before it as the last that the stream must have stored.
//              A replicated stream checks that too late, and from 2.14 on it dies of a mismatch.
//   "single"   The round has one message for each partition.
//
// What may have been stored is sent again as it was, with the id by which the server tells a repeat.
// What was refused gets a new id, since a server may remember even the id of a refused message.
//
// A message with an idempotency key, or one that was scheduled, brings its own id, which other
// brokers may send too. Such an id says nothing of the rest of its batch, so in a batch either every
// message has its own id or none does.

import type { Entry } from "../../storage/entry.ts";
import { randomToken } from "../../storage/ids.ts";
import type { PendingPublish } from "../../storage/publish_queue.ts";
import { type ApiResponse, isBefore, responseOf } from "./api.ts";
import type { NatsMessage } from "./client.ts";
import { realNow } from "../clock/clock.ts";
import { CODES, Denied, describeError, Refused, TRANSIENT } from "./errors.ts";
import { fieldsOf } from "./format.ts";
import { NANOS_PER_MS, refusesSafely } from "./jetstream.ts";
import type { HeaderFields } from "./link.ts";
import type { Partition } from "./partition.ts";
import { FIRST_WITH_BATCHES, type StreamState } from "./stream.ts";
import type { NatsTopic } from "./topic.ts";

/** The most that the server takes in a batch, unless it is told otherwise. */
export const ROUND_SIZE = 1000;
/** Its name starts so because no release takes such a header for a user's. */
export const SENDER = "Nats-Sluice-By";

export type Protocol = "batch" | "chain" | "single";

export function protocolOf({ info: { config }, version }: StreamState): Protocol {
  if (config.allow_atomic && !isBefore(version, FIRST_WITH_BATCHES)) return "batch";
  return config.num_replicas === 1 && isBefore(version, "2.12") ? "chain" : "single";
}

export interface NatsEntry extends Entry {
  /** The hash of its idempotency key. */
  keyHash?: string;
  /** Its `Nats-Msg-Id`. One with a key gets it when that is looked up. */
  msgId?: string;
  /** Part of `msgId`, so that the server takes a key anew once it has been forgotten. */
  generation?: number;
  /** Tells it from other publishes of its key. */
  sender?: string;
}

export function hasOwnId({ keyHash, msgId }: NatsEntry): boolean {
  return keyHash !== undefined || msgId !== undefined;
}

function msgIdOf({ publish }: Outgoing): string | undefined {
  return (publish.entry as NatsEntry).msgId;
}

export interface Outgoing {
  readonly publish: PendingPublish;
  readonly partition: Partition;
}

/**
 * What became of one try. Only `"unknown"` and `"torn"` leave open what it has stored. After
 * `"duplicates"`, the messages whose own ids the server had are settled, and the `rest` is not stored.
 */
export type Outcome =
  | { readonly kind: "stored"; readonly end: number; readonly duplicate?: boolean | undefined }
  | { readonly kind: "duplicates"; readonly rest: readonly Outgoing[] }
  | { readonly kind: "full" | "out of order" }
  | { readonly kind: "refused" | "torn"; readonly error: unknown }
  | { readonly kind: "unavailable" | "unknown"; readonly said?: string };

/** How things stood when a parcel was sent that got no answer. */
interface Doubt {
  readonly sentAt: number;
  /** If the client was reconnecting, it is the session that came next. */
  session: string | undefined;
  /** It can have no offset before this. */
  readonly end: number;
}

let ids = 0;
const PROCESS = randomToken();

function newId(): string {
  return PROCESS + (ids++).toString(36);
}

/** Messages that the server stores or refuses together: a batch, or one message. */
export class Parcel {
  readonly messages: readonly Outgoing[];
  /** The `Nats-Msg-Id` of its last message. */
  readonly id: string;
  readonly ownIds: boolean;
  readonly #topic: NatsTopic;
  #doubt: Doubt | undefined;

  constructor(topic: NatsTopic, messages: readonly Outgoing[]) {
    this.#topic = topic;
    this.messages = messages;
    const id = msgIdOf(messages.at(-1)!);
    this.id = id ?? newId();
    this.ownIds = id !== undefined;
    const now = Date.now();
    for (const { publish } of messages) publish.entry.timestamp = now;
  }

  /** Whether an earlier try may have been stored, or may yet be. */
  get inDoubt(): boolean {
    return this.#doubt !== undefined;
  }

  /** The partition of the message that has the id. */
  get partition(): Partition {
    return this.messages.at(-1)!.partition;
  }

  get #firstId(): string {
    return `${this.id}-`;
  }

  /** Tries once. In a chain, it follows `previous`. Never rejects. */
  async send(previous: Parcel | undefined): Promise<Outcome> {
    const { link } = this.#topic.context;
    const sentAt = realNow();
    const { session } = link;
    const end = Math.max(this.partition.end, this.#topic.state?.end ?? 0);
    let outcome: Outcome;
    try {
      const reply = await this.#transmit(previous);
      outcome = reply?.headers?.code ? { kind: "unavailable" } : this.#read(responseOf(reply));
    } catch (error) {
      // A reply that this user may not listen for says nothing of the request.
      const sent = error instanceof Denied && error.operation === "subscribe";
      outcome = sent ? { kind: "unknown" } : { kind: "refused", error };
    }
    if (outcome.kind === "unknown") this.#doubt ??= { sentAt, session, end };
    return outcome;
  }

  #transmit(previous: Parcel | undefined): Promise<NatsMessage | undefined> {
    const { link } = this.#topic.context;
    const count = this.messages.length;
    // Each try is a batch of its own, since the server may still hold part of an earlier one.
    const batch = count > 1 ? newId() : undefined;
    for (let index = 0;; index++) {
      const { publish, partition: { subject } } = this.messages[index]!;
      const entry: NatsEntry = publish.entry;
      const last = index === count - 1;
      const fields: HeaderFields = {};
      if (this.ownIds) fields["Nats-Msg-Id"] = entry.msgId!;
      else if (last || index === 0) fields["Nats-Msg-Id"] = last ? this.id : this.#firstId;
      if (previous) fields["Nats-Expected-Last-Msg-Id"] = previous.id;
      if (batch) {
        fields["Nats-Batch-Id"] = batch;
        fields["Nats-Batch-Sequence"] = String(index + 1);
        if (last) fields["Nats-Batch-Commit"] = "1";
      }
      if (entry.keyHash !== undefined) fields[SENDER] = entry.sender ??= newId();
      fields["Sluice-Time"] = String(entry.timestamp);
      if (last) return link.request(subject, entry.encoded!, fieldsOf(entry, fields));
      link.send(subject, entry.encoded!, fieldsOf(entry, fields));
    }
  }

  #read(response: ApiResponse<{ seq: number; duplicate?: boolean }> | undefined): Outcome {
    const { seq, duplicate, error } = response ?? {};
    // A 2.10 cluster calls it a duplicate of sequence 0 while the first is not stored.
    if (error === undefined) {
      if (seq) return { kind: "stored", end: seq, duplicate };
      return { kind: duplicate && this.ownIds && !this.inDoubt ? "unavailable" : "unknown" };
    }
    const { err_code: code, description } = error;
    const said = describeError(error);
    if (code === CODES.wrongLastId) return { kind: "out of order" };
    if (code === CODES.storeFailed && description.includes("per subject")) return { kind: "full" };
    // A server that is shutting down or has just lost the lead may have got part of the way.
    const interrupted = !code || (code === CODES.storeFailed && description.includes("closed"));
    // On a first try, it is another publish with the same id that is being stored.
    if (code === CODES.idInProcess && this.ownIds && !this.inDoubt) {
      return { kind: "unavailable", said };
    }
    if (code === CODES.idInProcess || interrupted) return { kind: "unknown", said };
    if (TRANSIENT.includes(code)) return { kind: "unavailable", said };
    return { kind: "refused", error: new Refused(error) };
  }

  /**
   * Asks whether the server knows an id, and returns `undefined` if it does not or cannot be asked.
   * The question is a message with that id and an invalid rollup. The server answers "duplicate" if
   * it knows the id, refuses the rollup if not, and stores nothing either way.
   */
  async probe(id: string = this.id): Promise<Outcome | undefined> {
    const { context: { api }, state } = this.#topic;
    if (state === undefined || !refusesSafely(api, state.info)) return undefined;
    const fields = { "Nats-Msg-Id": id, "Nats-Rollup": "probe" };
    const outcome = this.#read(await api.request(this.partition.subject, "", fields));
    return outcome.kind === "refused" ? undefined : outcome;
  }

  /** For each of its messages, the offset at which the server has one with the same own id. */
  probeEach(): Promise<(number | undefined)[]> {
    return Promise.all(this.messages.map(async (outgoing) => {
      const outcome = await this.probe(msgIdOf(outgoing));
      return outcome?.kind === "stored" ? outcome.end - 1 : undefined;
    }));
  }

  /**
   * Whether a refused batch may be stored in part. With one replica, the server keeps the messages
   * that it has written by the time it runs out of bytes.
   */
  async isTorn(): Promise<boolean> {
    return this.messages.length > 1 && await this.probe(this.#firstId).then(Boolean, () => true);
  }

  /**
   * Whether the server would tell a repeat. It forgets an id after the duplicate window, and in a
   * restart if the message has been purged.
   */
  async isSafeToRepeat(state: StreamState): Promise<boolean> {
    if (this.#doubt === undefined) return true;
    const { sentAt, end } = this.#doubt;
    const { context: { api, link: { session } }, stream } = this.#topic;
    const window = state.info.config.duplicate_window! / NANOS_PER_MS;
    this.#doubt.session ??= session;
    if (state.end <= end) return true; // Nothing at all has been stored since.
    if (realNow() - sentAt > window * 0.9) return false;
    // With the link up all along, no node has had the time to purge it, restart and then lead.
    // But before 2.12, a restarted replica reads the ids from its messages only when it first needs
    // them, so a purge after the restart loses them too.
    if (session === this.#doubt.session && refusesSafely(api, state.info)) return true;
    const gapless = state.info.state.messages === state.end - state.start;
    if (gapless && state.start <= end) return true; // Nothing since has been purged.
    if ((await stream.startOf(state, this.partition.index) ?? state.end) <= end) return true;
    // A server that still knows an older id of the partition has not forgotten this one.
    const { lastId } = this.partition;
    return lastId !== undefined && (await this.probe(lastId))?.kind === "stored";
  }
}
