// What a subscriber is given. Data lives in own fields and everything else on the prototype,
// so a message prints as its data. Methods are getters of bound functions, so that they
// survive destructuring and cost nothing until they are used.

import { checkOptions, DELAY, type Rules } from "../base/check.ts";
import { type Entry, payloadOf } from "../storage/entry.ts";
import type { Attempt } from "./attempt.ts";
import type * as Public from "./types.ts";

const NACK_OPTIONS: Rules = { delay: DELAY };

function delayOf(options: Public.NackOptions | undefined): number | undefined {
  checkOptions(options, NACK_OPTIONS, "nack");
  return options?.delay;
}

type Data = Omit<Public.BatchMessage, "signal" | "deadLetter">;

// A function rather than a base class, whose constructor would not be inlined.
function fill(
  message: { -readonly [K in keyof Data]: Data[K] },
  entry: Entry,
  attempt: number,
): void {
  message.id = entry.id;
  message.topic = entry.topic;
  message.partition = entry.partition;
  message.offset = entry.offset;
  message.timestamp = entry.timestamp;
  message.key = entry.key;
  message.headers = entry.headers;
  message.payload = payloadOf(entry);
  message.attempt = attempt;
  message.skipped = entry.skipped ?? 0;
}

export interface Message extends Data {}
interface BatchMessage extends Data {}

export class Message implements Public.Message {
  readonly #attempt: Attempt;
  readonly #offset: number;

  constructor(attempt: Attempt, entry = attempt.lane.entries[0]!, number = attempt.number) {
    fill(this, entry, number);
    this.#attempt = attempt;
    this.#offset = entry.offset;
  }

  /** Its attempt, unless that has moved on to another message. */
  static #current(message: Message): Attempt | undefined {
    const attempt = message.#attempt;
    attempt.lane.tap.group.interrupt();
    return attempt.offset === message.#offset ? attempt : undefined;
  }

  get signal(): AbortSignal {
    return (Message.#current(this) ?? new AbortController()).signal;
  }

  get ack(): Public.Verdicts["ack"] {
    return () => Message.#current(this)?.ack() ?? false;
  }

  get nack(): Public.Verdicts["nack"] {
    return (error, options) => {
      const delay = delayOf(options);
      return Message.#current(this)?.nack(error, delay) ?? false;
    };
  }

  get deadLetter(): Public.Verdicts["deadLetter"] {
    return (error) => Message.#current(this)?.deadLetter(error) ?? false;
  }
}

class BatchMessage implements Public.BatchMessage {
  readonly #attempt: Attempt;
  readonly #entry: Entry;

  constructor(attempt: Attempt, entry: Entry) {
    fill(this, entry, attempt.number);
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
    nack: {
      value: (error: unknown, options?: Public.NackOptions) =>
        attempt.nack(error, delayOf(options)),
    },
    deadLetter: { value: (error: unknown) => attempt.deadLetter(error) },
  }) as unknown as Public.Batch;
}
