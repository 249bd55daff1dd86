// Sends a topic's publishes in rounds, and keeps their order whatever fails.
//
// In a round, each message names the one before it as the last that the stream must have stored.
// So the server stores a prefix of the round, and the rest is sent again. A message whose fate
// is unknown keeps its id, by which the server tells a repeat; one that was refused gets a new
// one, since a cluster may remember the id of a message that it did not store.

import { onAbort } from "../../base/abort.ts";
import { cannot } from "../../base/check.ts";
import { SETTLED } from "../../base/pace.ts";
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

const ROUND_SIZE = 1024;
const ROUND_BYTES = 4 * 2 ** 20;

interface Outgoing {
  readonly publish: PendingPublish;
  readonly partition: Partition;
  /** Set from the moment it is sent until it is known not to be stored. */
  id: string | undefined;
  /** Whether an earlier try may have been stored. */
  unsure: boolean;
  watch: Cancel | undefined;
}

export class Outbox {
  busy = false;
  readonly #api: Api;
  readonly #topic: NatsTopic;
  readonly #producer: Producer;
  readonly #queue = new Queue<Outgoing>();
  readonly #idPrefix = randomToken();
  #idCount = 0;
  /** Shrinks when other publishers break the chain, which wastes the rest of a round. */
  #size = ROUND_SIZE;
  /** What the publishes of the current round get instead of another try. */
  #refusal: (() => unknown) | undefined;

  constructor(api: Api, topic: NatsTopic, producer: Producer) {
    this.#topic = topic;
    this.#api = api;
    this.#producer = producer;
  }

  add(publish: PendingPublish, partition: Partition): void {
    partition.room--;
    partition.admitted++;
    this.#enqueue({ publish, partition, id: undefined, unsure: false, watch: undefined }, false);
    if (this.busy) return;
    this.busy = true;
    SETTLED.then(() => this.#run());
  }

  #enqueue(outgoing: Outgoing, first: boolean): void {
    const { signal } = outgoing.publish.options;
    if (signal?.aborted) return this.#fail(outgoing, signal.reason);
    const place = new Place(outgoing);
    this.#queue[first ? "prepend" : "append"](place);
    outgoing.watch = signal &&
      onAbort(signal, () => (place.cancel(), this.#fail(outgoing, signal.reason)));
  }

  #dequeue(): Outgoing | undefined {
    const outgoing = this.#queue.shift();
    outgoing?.watch?.cancel();
    return outgoing;
  }

  #fail({ publish, partition, unsure }: Outgoing, cause: unknown): void {
    partition.finished++;
    if (!unsure) return publish.reject(cause);
    const reason = cause instanceof Error ? cause.message : "it was aborted";
    const message = `${cannot("publish to", this.#topic.name)}: ${reason}`;
    publish.reject(new Error(`${message}. It may still have been stored`, { cause }));
  }

  /** Rejects what is queued. What is in flight is rejected unless it turns out to be stored. */
  rejectPending(error: () => unknown): void {
    this.#refusal = error;
    for (let outgoing; (outgoing = this.#dequeue());) this.#fail(outgoing, error());
  }

  async #run(): Promise<void> {
    for (let deadline = Infinity; this.#queue.size > 0; this.#topic.changed()) {
      const start = realNow();
      try {
        if (await this.#round()) deadline = Infinity;
        else if (start > (deadline = Math.min(deadline, start + RETRY_FOR_MS))) throw unanswered();
        else if (this.#queue.size > 0) {
          await this.#api.sleep(RETRY_DELAY_MS).then(() => this.#topic.refresh());
        }
      } catch (error) {
        this.rejectPending(() => error);
      }
    }
    this.busy = false;
    this.#topic.changed();
  }

  /** Returns whether the server answered for all of it. */
  async #round(): Promise<boolean> {
    const round: Outgoing[] = [];
    const replies: Promise<NatsMessage | undefined>[] = [];
    this.#refusal = undefined;
    for (
      let bytes = 0, outgoing;
      round.length < this.#size && bytes < ROUND_BYTES && (outgoing = this.#dequeue());
    ) {
      try {
        replies.push(this.#send(outgoing, round.at(-1)));
        round.push(outgoing);
        bytes += outgoing.publish.entry.encoded!.length;
      } catch (error) {
        this.#fail(outgoing, error);
      }
    }
    const again: Outgoing[] = [];
    const full = new Set<Partition>();
    let answered = true;
    for (let i = 0; i < round.length; i++) {
      const outgoing = round[i]!;
      const fate = this.#judge(outgoing, await replies[i]);
      if (fate === "over") continue;
      if (fate === "full") full.add(outgoing.partition);
      else if (fate === "unknown") answered = false;
      else if (again.length === 0) this.#size = Math.max(1, i);
      again.push(outgoing);
    }
    if (again.length === 0) this.#size = Math.min(ROUND_SIZE, this.#size * 2);
    for (const outgoing of again.reverse()) this.#enqueue(outgoing, true);
    if (this.#refusal) this.rejectPending(this.#refusal);
    // What may be stored already has to be settled before anything moves.
    if (answered) { for (const partition of full) this.#bounce(partition); }
    return answered;
  }

  #send(outgoing: Outgoing, before: Outgoing | undefined): Promise<NatsMessage | undefined> {
    const { entry } = outgoing.publish;
    if (outgoing.id === undefined) entry.timestamp = Date.now();
    const fields = fieldsOf(entry);
    fields["Sluice-Time"] = String(entry.timestamp);
    fields["Nats-Msg-Id"] = outgoing.id ??= this.#idPrefix + (this.#idCount++).toString(36);
    if (before) fields["Nats-Expected-Last-Msg-Id"] = before.id!;
    return this.#api.request(outgoing.partition.subject, entry.encoded!, fields);
  }

  #judge(
    outgoing: Outgoing,
    reply: NatsMessage | undefined,
  ): "over" | "full" | "passed" | "unknown" {
    const { seq, error } = responseOf<{ seq: number }>(reply) ?? {};
    if (error === undefined ? !seq : error.err_code === CODES.idInProcess) {
      outgoing.unsure ||= !reply?.headers?.code; // A status means that no one was listening.
      return "unknown";
    }
    if (error === undefined) {
      outgoing.partition.finished++;
      this.#producer.stored(outgoing.publish, outgoing.partition, seq! - 1);
      return "over";
    }
    // The server looks for a repeat before it checks these, so the message is not stored.
    const full = error.err_code === CODES.storeFailed && error.description.includes("per subject");
    if (!full && error.err_code !== CODES.wrongLastId) {
      return this.#fail(outgoing, new Refused(error)), "over";
    }
    outgoing.id = undefined;
    outgoing.unsure = false;
    return full ? "full" : "passed";
  }

  #bounce(partition: Partition): void {
    const publishes: PendingPublish[] = [];
    for (let place = this.#queue.first, next; place; place = next) {
      next = place.next;
      if (place.value.partition !== partition) continue;
      place.cancel();
      place.value.watch?.cancel();
      publishes.push(place.value.publish);
    }
    partition.finished += publishes.length;
    this.#producer.bounced(publishes, partition);
  }
}
