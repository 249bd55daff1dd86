// What a subscriber is given. Data lives in own fields and everything else on the prototype,
// so a message prints as its data. Methods are getters of bound functions, so that they
// survive destructuring and cost nothing until they are used.

import { checkOptions, DELAY, type Rules } from "../base/check.ts";
import { type Entry, payloadOf } from "../engine/entry.ts";
import type { Attempt } from "./attempt.ts";
import type * as Public from "./types.ts";

const NACK_OPTIONS: Rules = { delay: DELAY };

function nackOf(attempt: Attempt): Public.Verdicts["nack"] {
  return (error, options) => {
    checkOptions(options, NACK_OPTIONS, "nack");
    return attempt.nack(error, options?.delay);
  };
}

abstract class Delivery {
  // Only declared: a field definition would write each of these twice.
  declare readonly id: string;
  declare readonly topic: string;
  declare readonly partition: number;
  declare readonly offset: number;
  declare readonly timestamp: number;
  declare readonly key: string | undefined;
  declare readonly headers: Entry["headers"];
  declare readonly payload: unknown;
  declare readonly attempt: number;
  declare readonly skipped: number;

  constructor(entry: Entry, attempt: number) {
    this.id = entry.id;
    this.topic = entry.topic;
    this.partition = entry.partition;
    this.offset = entry.offset;
    this.timestamp = entry.timestamp;
    this.key = entry.key;
    this.headers = entry.headers;
    this.payload = payloadOf(entry);
    this.attempt = attempt;
    this.skipped = entry.skipped ?? 0;
  }
}

export class Message extends Delivery implements Public.Message {
  readonly #attempt: Attempt;

  constructor(attempt: Attempt) {
    super(attempt.lane.entries[0]!, attempt.number);
    this.#attempt = attempt;
  }

  get signal(): AbortSignal {
    return this.#attempt.signal;
  }

  get ack(): Public.Verdicts["ack"] {
    return () => this.#attempt.ack();
  }

  get nack(): Public.Verdicts["nack"] {
    return nackOf(this.#attempt);
  }

  get deadLetter(): Public.Verdicts["deadLetter"] {
    return (error) => this.#attempt.deadLetter(error);
  }
}

class BatchMessage extends Delivery implements Public.BatchMessage {
  readonly #attempt: Attempt;
  readonly #entry: Entry;

  constructor(attempt: Attempt, entry: Entry) {
    super(entry, attempt.number);
    this.#attempt = attempt;
    this.#entry = entry;
  }

  get signal(): AbortSignal {
    return this.#attempt.signal;
  }

  get deadLetter(): Public.Verdicts["deadLetter"] {
    return (error) => this.#attempt.deadLetterOne(this.#entry, error);
  }
}

export function batchOf(attempt: Attempt): Public.Batch {
  const { size, lane: { entries } } = attempt;
  const messages = new Array<BatchMessage>(size);
  for (let i = 0; i < size; i++) messages[i] = new BatchMessage(attempt, entries[i]!);
  // Not enumerable, so that a batch compares and prints as the plain array that it is.
  return Object.defineProperties(messages, {
    ack: { value: () => attempt.ack() },
    nack: { value: nackOf(attempt) },
    deadLetter: { value: (error: unknown) => attempt.deadLetter(error) },
  }) as unknown as Public.Batch;
}
