// Sends a topic's publishes in batches, and keeps their order whatever fails.
//
// In a batch, each message names the one before it as the last that the stream must have stored.
// So the server stores a prefix of the batch, and the rest is sent again. A message that may have
// been stored keeps its id, by which the server detects a duplicate. One that was refused gets a
// new id, since a cluster may remember the id of a message that it did not store.

import { onAbort } from "../../base/abort.ts";
import { cannot } from "../../base/check.ts";
import { RESOLVED } from "../../base/pace.ts";
import { type Cancel, Place, Queue } from "../../base/queue.ts";
import { randomToken } from "../../storage/ids.ts";
import type { PendingPublish } from "../../storage/publish_queue.ts";
import {
  type Api,
  CODES,
  Refused,
  responseOf,
  RETRY_DELAY_MS,
  RETRY_FOR_MS,
  unanswered,
} from "./api.ts";
import type { NatsMessage } from "./client.ts";
import { realNow } from "./clock.ts";
import { fieldsOf } from "./format.ts";
import type { Partition } from "./partition.ts";
import type { Producer } from "./producer.ts";
import type { NatsTopic } from "./topic.ts";

const BATCH_SIZE = 1024;
const BATCH_BYTES = 4 * 2 ** 20;

/** A publish in the outbox. */
interface Outgoing {
  readonly publish: PendingPublish;
  readonly partition: Partition;
  /** Its `Nats-Msg-Id`, from the moment it is sent until it is known not to be stored. */
  id: string | undefined;
  /** Whether an earlier try may have been stored. */
  maybeStored: boolean;
  abortWatch: Cancel | undefined;
}

/** What became of one try. A message that is stored or rejected for good is `"finished"`. */
type Outcome = "finished" | "full" | "out of order" | "unknown";

export class Outbox {
  readonly #api: Api;
  readonly #topic: NatsTopic;
  readonly #producer: Producer;
  readonly #queue = new Queue<Outgoing>();
  readonly #idPrefix = randomToken();
  #idCount = 0;
  #busy = false;
  /** Shrinks when another publisher's message comes between ours, wasting the rest of a batch. */
  #batchSize = BATCH_SIZE;
  /** If set, the batch in flight is rejected with this error instead of being tried again. */
  #rejection: (() => unknown) | undefined;

  constructor(topic: NatsTopic, producer: Producer) {
    this.#api = topic.context.api;
    this.#topic = topic;
    this.#producer = producer;
  }

  /** Whether publishes are queued here or in flight. */
  get busy(): boolean {
    return this.#busy;
  }

  add(publish: PendingPublish, partition: Partition): void {
    partition.countAdmitted();
    this.#enqueue({ publish, partition, id: undefined, maybeStored: false, abortWatch: undefined });
    if (this.#busy) return;
    this.#busy = true;
    RESOLVED.then(() => this.#run());
  }

  #enqueue(outgoing: Outgoing, front = false): void {
    const { signal } = outgoing.publish.options;
    if (signal?.aborted) return this.#fail(outgoing, signal.reason);
    const place = new Place(outgoing);
    if (front) this.#queue.prepend(place);
    else this.#queue.append(place);
    outgoing.abortWatch = signal && onAbort(signal, () => {
      place.cancel();
      this.#fail(outgoing, signal.reason);
    });
  }

  /** The queue must not be empty. */
  #dequeue(): Outgoing {
    const outgoing = this.#queue.shift()!;
    outgoing.abortWatch?.cancel();
    return outgoing;
  }

  #fail({ publish, partition, maybeStored }: Outgoing, cause: unknown): void {
    partition.countFinished(1);
    if (!maybeStored) return publish.reject(cause);
    const reason = cause instanceof Error ? cause.message : "it was aborted";
    const message = `${cannot("publish to", this.#topic.name)}: ${reason}`;
    publish.reject(new Error(`${message}. It may still have been stored`, { cause }));
  }

  /** Rejects what is queued. What is in flight is rejected unless it turns out to be stored. */
  rejectPending(error: () => unknown): void {
    this.#rejection = error;
    while (this.#queue.size > 0) this.#fail(this.#dequeue(), error());
  }

  async #run(): Promise<void> {
    let deadline = Infinity;
    while (this.#queue.size > 0) {
      const start = realNow();
      try {
        const answered = await this.#sendBatch();
        deadline = answered ? Infinity : Math.min(deadline, start + RETRY_FOR_MS);
        if (start > deadline) throw unanswered();
        if (!answered && this.#queue.size > 0) {
          await this.#api.sleep(RETRY_DELAY_MS);
          await this.#topic.refresh(); // This rejects the publishes if the stream is gone.
        }
      } catch (error) {
        this.rejectPending(() => error);
      }
      this.#topic.changed();
    }
    this.#busy = false;
    this.#topic.changed();
  }

  /** Returns whether the server answered for every message. */
  async #sendBatch(): Promise<boolean> {
    const batch: Outgoing[] = [];
    const replies: Promise<NatsMessage | undefined>[] = [];
    let bytes = 0;
    this.#rejection = undefined;
    while (this.#queue.size > 0 && batch.length < this.#batchSize && bytes < BATCH_BYTES) {
      const outgoing = this.#dequeue();
      try {
        replies.push(this.#send(outgoing, batch.at(-1)));
        batch.push(outgoing);
        bytes += outgoing.publish.entry.encoded!.length;
      } catch (error) {
        this.#fail(outgoing, error);
      }
    }
    const retries: Outgoing[] = [];
    const full = new Set<Partition>();
    let answered = true;
    for (let i = 0; i < batch.length; i++) {
      const outgoing = batch[i]!;
      const outcome = this.#onReply(outgoing, await replies[i]);
      if (outcome === "finished") continue;
      if (outcome === "full") full.add(outgoing.partition);
      else if (outcome === "unknown") answered = false;
      else if (retries.length === 0) this.#batchSize = Math.max(1, i);
      retries.push(outgoing);
    }
    if (retries.length === 0) this.#batchSize = Math.min(BATCH_SIZE, this.#batchSize * 2);
    for (const outgoing of retries.reverse()) this.#enqueue(outgoing, true);
    if (this.#rejection) this.rejectPending(this.#rejection);
    // While a message may be stored already, none goes back to wait for room.
    if (!answered) return false;
    for (const partition of full) this.#requeue(partition);
    return true;
  }

  #send(outgoing: Outgoing, previous: Outgoing | undefined): Promise<NatsMessage | undefined> {
    const { entry } = outgoing.publish;
    if (outgoing.id === undefined) {
      outgoing.id = this.#idPrefix + (this.#idCount++).toString(36);
      entry.timestamp = Date.now();
    }
    const fields = fieldsOf(entry);
    fields["Sluice-Time"] = String(entry.timestamp);
    fields["Nats-Msg-Id"] = outgoing.id;
    if (previous) fields["Nats-Expected-Last-Msg-Id"] = previous.id!;
    return this.#api.request(outgoing.partition.subject, entry.encoded!, fields);
  }

  #onReply(outgoing: Outgoing, reply: NatsMessage | undefined): Outcome {
    const { seq, error } = responseOf<{ seq: number }>(reply) ?? {};
    if (error === undefined && seq) {
      outgoing.partition.countFinished(1);
      this.#producer.stored(outgoing.publish, outgoing.partition, seq - 1);
      return "finished";
    }
    if (error === undefined || error.err_code === CODES.idInProcess) {
      // A reply with a status code means "no responders", so this try was not stored.
      if (!reply?.headers?.code) outgoing.maybeStored = true;
      return "unknown";
    }
    const full = error.err_code === CODES.storeFailed && error.description.includes("per subject");
    if (!full && error.err_code !== CODES.wrongLastId) {
      this.#fail(outgoing, new Refused(error));
      return "finished";
    }
    // The server checks for a duplicate before room and order, so no earlier try was stored.
    outgoing.id = undefined;
    outgoing.maybeStored = false;
    return full ? "full" : "out of order";
  }

  /** Sends the publishes for a full partition back to wait in its queue. */
  #requeue(partition: Partition): void {
    const publishes: PendingPublish[] = [];
    let place = this.#queue.first;
    while (place !== undefined) {
      const { value: outgoing, next } = place;
      if (outgoing.partition === partition) {
        place.cancel();
        outgoing.abortWatch?.cancel();
        publishes.push(outgoing.publish);
      }
      place = next;
    }
    partition.countFinished(publishes.length);
    this.#producer.requeue(publishes, partition);
  }
}
