// What a subscriber is given. Data lives in own fields and everything else on the prototype, so a
// message prints as its data. The verdicts are getters of functions, so that they survive
// destructuring and cost nothing until they are used. What only the broker may call is static.

import { checkOptions, DELAY, type Rules } from "../base/check.ts";
import { type Entry, payloadOf } from "../storage/entry.ts";
import type { Lane } from "./lane.ts";
import type * as Public from "./types.ts";

const NACK_OPTIONS: Rules = { delay: DELAY };

/** The number of the attempt that delivers `entry`. */
export function attemptOf(entry: Entry): number {
  return (entry.spent ?? 0) + 1;
}

/** One attempt at a message or a batch. It is open while it is its lane's current delivery. */
export class Delivery implements Public.Verdicts {
  readonly #lane: Lane;
  #controller: AbortController | undefined;
  #acknowledged = false;

  constructor(lane: Lane) {
    this.#lane = lane;
  }

  static laneOf(delivery: Delivery): Lane {
    return delivery.#lane;
  }

  /** Whether a call of its own `ack` has settled it. */
  static wasAcknowledged(delivery: Delivery): boolean {
    return delivery.#acknowledged;
  }

  static abort(delivery: Delivery, reason: unknown): void {
    delivery.#controller ??= new AbortController();
    delivery.#controller.abort(reason);
  }

  get signal(): AbortSignal {
    this.#controller ??= new AbortController();
    return this.#controller.signal;
  }

  get ack(): Public.Verdicts["ack"] {
    return () => {
      if (!this.#lane.ack(this)) return false;
      this.#acknowledged = true;
      return true;
    };
  }

  get nack(): Public.Verdicts["nack"] {
    return (error, options) => {
      checkOptions(options, NACK_OPTIONS, "nack");
      return this.#lane.nack(this, error, options?.delay);
    };
  }

  get deadLetter(): Public.Verdicts["deadLetter"] {
    return (error) => this.#lane.deadLetter(this, error);
  }
}

type Data = Omit<Public.BatchMessage, "signal" | "deadLetter">;

function copyData(message: { -readonly [Name in keyof Data]: Data[Name] }, entry: Entry): void {
  message.id = entry.id;
  message.topic = entry.topic;
  message.partition = entry.partition;
  message.offset = entry.offset;
  message.timestamp = entry.timestamp;
  message.key = entry.key;
  message.headers = entry.headers;
  message.payload = payloadOf(entry);
  message.attempt = attemptOf(entry);
  message.skipped = entry.skipped ?? 0;
}

export interface Message extends Data {}

export class Message extends Delivery implements Public.Message {
  constructor(lane: Lane, entry: Entry) {
    super(lane);
    copyData(this, entry);
  }
}

export class BatchDelivery extends Delivery {
  readonly batch: Public.Batch;

  /** Delivers the first `size` of `entries`. */
  constructor(lane: Lane, entries: readonly Entry[], size: number) {
    super(lane);
    const messages = new Array<BatchMessage>(size);
    for (let i = 0; i < size; i++) messages[i] = new BatchMessage(this, entries[i]!);
    // Not enumerable, so that a batch compares and prints as the plain array that it is.
    this.batch = Object.defineProperties(messages, {
      ack: { value: this.ack },
      nack: { value: this.nack },
      deadLetter: { value: this.deadLetter },
    }) as unknown as Public.Batch;
  }
}

interface BatchMessage extends Data {}

class BatchMessage implements Public.BatchMessage {
  readonly #delivery: Delivery;
  readonly #entry: Entry;

  constructor(delivery: Delivery, entry: Entry) {
    this.#delivery = delivery;
    this.#entry = entry;
    copyData(this, entry);
  }

  get signal(): AbortSignal {
    return this.#delivery.signal;
  }

  get deadLetter(): Public.Verdicts["deadLetter"] {
    const delivery = this.#delivery;
    return (error) => Delivery.laneOf(delivery).deadLetterOne(delivery, this.#entry, error);
  }
}
