// Sends a topic's publishes in the order they were made, one round at a time.

import { onAbort } from "../../base/abort.ts";
import { cannot } from "../../base/check.ts";
import { RESOLVED } from "../../base/pace.ts";
import { type Cancel, Place, Queue } from "../../base/queue.ts";
import type { PendingPublish } from "../../storage/publish_queue.ts";
import { RETRY_DELAY_MS } from "./api.ts";
import { realNow } from "../clock/clock.ts";
import { checkForDuplicates, settleDuplicates } from "./duplicates.ts";
import { CODES, isRefusal, Refused, RETRY_FOR_MS, Unanswered } from "./errors.ts";
import { fieldsOf, sizeOf } from "./format.ts";
import type { Partition } from "./partition.ts";
import type { Producer } from "./producer.ts";
import {
  hasOwnId,
  type Outcome,
  type Outgoing,
  Parcel,
  type Protocol,
  protocolOf,
  ROUND_SIZE,
} from "./round.ts";
import type { NatsTopic } from "./topic.ts";

/** A batch is answered only at its end, and a link that is silent for long counts as dead. */
const ROUND_BYTES = 2 ** 20;

interface Queued extends Outgoing {
  abortWatch?: Cancel | undefined;
}

/** A repeat of a torn batch may be refused as a duplicate, which does not name the cause. */
function tornBatchError(refusal: unknown): unknown {
  if (!isRefusal(refusal, CODES.duplicateBatch)) return refusal;
  return new Error("NATS stored only part of a batch, as it does when its storage is full");
}

export class Outbox {
  readonly #topic: NatsTopic;
  readonly #producer: Producer;
  readonly #queue = new Queue<Queued>();
  /** The parcels of the round that are neither stored nor refused. */
  #round: Parcel[] = [];
  #protocol: Protocol = "single";
  #busy = false;
  /** Shrinks when a round is refused, as when another publisher has come between or taken room. */
  #roundSize = ROUND_SIZE;
  /** The least that a batch has taken, and about what one message takes. Both are 0 until known. */
  #batchMs = 0;
  #singleMs = 0;
  /** If set, the round is rejected with this error instead of being tried again. */
  #rejection: (() => unknown) | undefined;
  /** What the server last said when it neither stored nor refused a parcel. */
  #said: string | undefined;

  constructor(topic: NatsTopic, producer: Producer) {
    this.#topic = topic;
    this.#producer = producer;
  }

  /** Whether publishes are queued here or in flight. */
  get busy(): boolean {
    return this.#busy;
  }

  add(publish: PendingPublish, partition: Partition): void {
    partition.countAdmitted();
    this.#enqueue({ publish, partition, abortWatch: undefined });
    if (this.#busy) return;
    this.#busy = true;
    RESOLVED.then(() => this.#run());
  }

  #enqueue(queued: Queued, front = false): void {
    const { signal } = queued.publish.options;
    if (signal?.aborted) return this.#fail(queued, signal.reason);
    const place = new Place(queued);
    if (front) this.#queue.prepend(place);
    else this.#queue.append(place);
    queued.abortWatch = signal && onAbort(signal, () => {
      place.cancel();
      this.#fail(queued, signal.reason);
    });
  }

  /** The queue must not be empty. */
  #dequeue(): Outgoing {
    const queued = this.#queue.shift()!;
    queued.abortWatch?.cancel();
    return queued;
  }

  #fail({ publish, partition }: Outgoing, cause: unknown): void {
    partition.countFinished(1);
    publish.reject(cause);
  }

  #unsure(cause: unknown): Error {
    const reason = cause instanceof Error ? cause.message : "it was aborted";
    const message = `${cannot("publish to", this.#topic.name)}: ${reason}`;
    return new Error(`${message}. It may still have been stored`, { cause });
  }

  /** They are `unsure` if they may have been stored. */
  #failAll(messages: readonly Outgoing[], cause: unknown, unsure: boolean): void {
    const error = unsure ? this.#unsure(cause) : cause;
    if (unsure && messages.some(({ publish }) => hasOwnId(publish.entry))) {
      this.#topic.keys.records.searchAgain();
    }
    for (const outgoing of messages) this.#fail(outgoing, error);
  }

  /** Rejects what is queued. What is in flight is rejected unless it turns out to be stored. */
  rejectPending(error: () => unknown): void {
    this.#rejection = error;
    while (this.#queue.size > 0) this.#fail(this.#dequeue(), error());
  }

  async #run(): Promise<void> {
    let deadline = Infinity;
    while (this.#queue.size + this.#round.length > 0) {
      const start = realNow();
      try {
        if (this.#round.length === 0) {
          const { messages, batch } = this.#takeRound();
          const fresh = hasOwnId(messages[0]!.publish.entry)
            ? await this.#dropRepeats(messages)
            : messages;
          if (fresh.length === 0) continue;
          const parcels = batch ? [fresh] : fresh.map((one) => [one]);
          this.#round = parcels.map((messages) => new Parcel(this.#topic, messages));
        }
        const answered = await this.#sendRound(start > deadline);
        deadline = answered ? Infinity : Math.min(deadline, start + RETRY_FOR_MS);
        if (this.#rejection) this.#rejectAll(this.#rejection);
        else if (start > deadline) throw new Unanswered(this.#said);
        else if (!answered) await this.#prepareRetry();
      } catch (error) {
        this.#rejectAll(() => error);
        this.#topic.calls.giveUp(error);
        deadline = Infinity;
      }
      this.#topic.changed();
    }
    this.#busy = false;
    this.#topic.changed();
  }

  #rejectAll(error: () => unknown): void {
    for (const parcel of this.#round.splice(0)) {
      this.#failAll(parcel.messages, error(), parcel.inDoubt);
    }
    this.rejectPending(error);
  }

  /** Takes the next round's messages out of the queue. */
  #takeRound(): { messages: Outgoing[]; batch: boolean } {
    this.#protocol = protocolOf(this.#topic.state!);
    this.#rejection = undefined;
    const messages: Outgoing[] = [];
    // On one replica a batch costs the server a file, and takes as long as ten messages.
    const worthIt = this.#queue.size * this.#singleMs >= this.#batchMs;
    const protocol = this.#protocol === "batch" && !worthIt ? "single" : this.#protocol;
    const partitions = protocol === "single" ? new Set<Partition>() : undefined;
    const ownIds = hasOwnId(this.#queue.first!.value.publish.entry);
    let bytes = 0;
    while (this.#queue.size > 0 && messages.length < this.#roundSize && bytes < ROUND_BYTES) {
      const { partition, publish: { entry } } = this.#queue.first!.value;
      if (partitions?.has(partition) || hasOwnId(entry) !== ownIds) break;
      partitions?.add(partition);
      messages.push(this.#dequeue());
      bytes += entry.encoded!.length + sizeOf(fieldsOf(entry));
    }
    return { messages, batch: protocol === "batch" };
  }

  /** Resolves the publishes whose keys are used up, and returns the rest. */
  async #dropRepeats(messages: Outgoing[]): Promise<Outgoing[]> {
    let receipts;
    try {
      receipts = await this.#topic.keys.lookUp(messages);
    } catch (error) {
      this.#failAll(messages, error, false);
      if (error instanceof Unanswered) throw error; // Only an outage fails those behind them too.
      return [];
    }
    return messages.filter((outgoing, index) => {
      const { signal } = outgoing.publish.options;
      if (receipts[index]) this.#producer.repeated(outgoing, receipts[index]);
      else if (this.#rejection) this.#fail(outgoing, this.#rejection());
      else if (signal?.aborted) this.#fail(outgoing, signal.reason);
      else return true;
    });
  }

  /** Returns whether the server had an answer for every parcel. */
  async #sendRound(lastTry: boolean): Promise<boolean> {
    const round = this.#round;
    const chained = this.#protocol === "chain";
    const start = realNow();
    const outcomes = await Promise.all(
      round.map((parcel, index) => parcel.send(chained ? round[index - 1] : undefined)),
    );
    const ms = realNow() - start;
    if (round[0]!.messages.length > 1) this.#batchMs = Math.min(ms, this.#batchMs || ms);
    else this.#singleMs = Math.min(ms, 2 * this.#singleMs || ms);
    const full = new Set<Partition>();
    const left: Parcel[] = [];
    let answered = true;
    for (const [index, parcel] of round.entries()) {
      let outcome = outcomes[index]!;
      if (parcel.ownIds) {
        outcome = await checkForDuplicates(
          this.#topic,
          parcel,
          outcome,
          this.#protocol === "batch",
        );
      }
      if (outcome.kind !== "stored") outcome = await this.#resolveRefusal(parcel, outcome, lastTry);
      if (outcome.kind === "stored") {
        this.#stored(parcel, outcome.end);
      } else if (outcome.kind === "duplicates") {
        if (outcome.rest.length > 0) left.push(new Parcel(this.#topic, outcome.rest));
      } else if (outcome.kind === "torn") {
        this.#failAll(parcel.messages, outcome.error, true);
      } else if (outcome.kind === "refused" && (parcel.messages.length === 1 || parcel.inDoubt)) {
        this.#failAll(parcel.messages, outcome.error, parcel.inDoubt);
      } else if (outcome.kind === "unknown" || outcome.kind === "unavailable") {
        answered = false;
        this.#said = outcome.said ?? this.#said;
        left.push(parcel);
      } else {
        // A smaller batch may fit, or show which message it is that the server refuses.
        if (left.length === 0) this.#roundSize = Math.max(1, index || parcel.messages.length >> 1);
        if (outcome.kind === "full") {
          parcel.messages.forEach(({ partition }) => full.add(partition));
        }
        left.push(new Parcel(this.#topic, parcel.messages));
      }
    }
    if (left.length === 0) this.#roundSize = Math.min(ROUND_SIZE, this.#roundSize * 2);
    // While a parcel may be stored, none goes back to wait, and lose its place behind that one.
    this.#round = left.some((parcel) => parcel.inDoubt) ? left : [];
    if (this.#round.length > 0) return false;
    for (const outgoing of left.flatMap(({ messages }) => messages).reverse()) {
      this.#enqueue(outgoing, true);
    }
    for (const partition of full) this.#requeue(partition);
    return answered;
  }

  /** Returns what the refusal of a batch means, since this try or an earlier may have stored some. */
  async #resolveRefusal(parcel: Parcel, outcome: Outcome, lastTry: boolean): Promise<Outcome> {
    const refused = outcome.kind === "refused" && outcome.error instanceof Refused;
    if (this.#protocol !== "batch" || !(refused || outcome.kind === "full")) return outcome;
    // A repeat of a batch is refused without a sequence number, and may be refused for room first.
    const found = parcel.inDoubt && !parcel.ownIds &&
      await parcel.probe().catch((): Outcome => ({ kind: "unknown" }));
    if (found) return found;
    if (refused && !parcel.ownIds && await parcel.isTorn()) {
      return { kind: "torn", error: tornBatchError(outcome.error) };
    }
    if (!parcel.inDoubt || lastTry) return outcome;
    // The earlier try may yet come, from a node that was frozen, so this one keeps its id for now.
    this.#topic.purger.sweepNow();
    return { kind: "unavailable" };
  }

  /** Waits until the stream answers, and gives up the parcels that it would be unsafe to repeat. */
  async #prepareRetry(): Promise<void> {
    await this.#topic.context.link.sleep(RETRY_DELAY_MS);
    let state = await this.#topic.refresh(); // If the stream is gone, this sets `#rejection`.
    if (state && this.#protocol === "chain" && this.#round.length > 0) {
      // An older server that has restarted collects the ids of what it holds only when first asked.
      // The state has to be read after that, or a purge in between would go unnoticed.
      await this.#round[0]!.probe();
      state = await this.#topic.refresh();
    }
    for (const parcel of this.#round) {
      for (const { publish } of parcel.messages) {
        const { signal } = publish.options;
        if (signal?.aborted) publish.reject(this.#unsure(signal.reason));
      }
      if (state === undefined || await parcel.isSafeToRepeat(state)) continue;
      const unknown = await this.#settleKnown(parcel);
      this.#round = this.#round.filter((other) => other !== parcel);
      this.#failAll(unknown, new Error("NATS can no longer tell whether it came"), true);
    }
    if (this.#rejection) this.#rejectAll(this.#rejection);
  }

  /** Settles what the server still knows of a parcel, and returns the rest. */
  async #settleKnown(parcel: Parcel): Promise<readonly Outgoing[]> {
    const { messages, ownIds } = parcel;
    if (ownIds) {
      return await settleDuplicates(this.#topic, messages, await parcel.probeEach(), true);
    }
    const found = await parcel.probe();
    if (found?.kind !== "stored") return messages;
    this.#stored(parcel, found.end);
    return [];
  }

  /** A parcel's messages have consecutive offsets, up to `end`. */
  #stored({ messages, partition, id, ownIds }: Parcel, end: number): void {
    let offset = end - messages.length;
    if (!ownIds) partition.storedWithId(id);
    for (const outgoing of messages) this.#producer.stored(outgoing, offset++);
  }

  /** Sends the publishes for a full partition back to wait in its queue. */
  #requeue(partition: Partition): void {
    const publishes: PendingPublish[] = [];
    let place = this.#queue.first;
    while (place !== undefined) {
      const { value: queued, next } = place;
      if (queued.partition === partition) {
        place.cancel();
        queued.abortWatch?.cancel();
        publishes.push(queued.publish);
      }
      place = next;
    }
    partition.countFinished(publishes.length);
    this.#producer.requeue(publishes, partition);
  }
}
