// What a subscriber is given. Data lives in own fields and everything else on the prototype, so a
// message prints as its data. The verdicts are getters of functions, so that they survive
// destructuring and cost nothing until they are used. What only the broker may call is static.

import { BOOLEAN, checkOptions, DELAY, type Rules } from "../base/check.ts";
import { type Entry, payloadOf } from "../storage/entry.ts";
import type { Lane } from "./lane.ts";
import type * as Public from "./types.ts";

const NACK_OPTIONS: Rules = { delay: DELAY, countAttempt: BOOLEAN };

/** The number of the attempt that delivers `entry`. */
export function attemptOf(entry: Entry): number {
  return (entry.spent ?? 0) + 1;
}

type Data = Omit<Public.BatchMessage, "signal" | "deadLetter">;

function copyData(
  message: { -readonly [Name in keyof Data]: Data[Name] },
  entry: Entry,
  payload: unknown,
): void {
  message.id = entry.id;
  message.topic = entry.topic;
  message.partition = entry.partition;
  message.offset = entry.offset;
  // V8 allocates a heap number per object for a field that starts as one. This shares the entry's.
  message.timestamp = undefined as never;
  message.timestamp = entry.timestamp;
  message.key = entry.key;
  message.headers = entry.headers;
  message.payload = payload;
  message.attempt = attemptOf(entry);
  message.skipped = entry.skipped ?? 0;
}

export interface Message extends Data {}

/**
 * One attempt at delivering an entry. A batch has one of these too, which the user does not see:
 * it takes the batch's verdict, and has its signal.
 */
export class Message implements Public.Message {
  /** Set while the message is open: until a verdict or a timeout, or until it is taken back. */
  #lane: Lane | undefined;
  readonly #delivered: Entry | Entry[];
  #controller: AbortController | undefined;
  #acknowledged = false;

  /** The caller makes `payload`, since a call in here would make every message slower to build. */
  constructor(lane: Lane, delivered: Entry | Entry[], first: Entry, payload: unknown) {
    this.#lane = lane;
    this.#delivered = delivered;
    copyData(this, first, payload);
  }

  get signal(): AbortSignal {
    this.#controller ??= new AbortController();
    return this.#controller.signal;
  }

  get ack(): Public.Verdicts["ack"] {
    return () => {
      const lane = this.#lane;
      if (lane === undefined) return false;
      this.#acknowledged = true;
      lane.ack(this);
      return true;
    };
  }

  get nack(): Public.Verdicts["nack"] {
    return (error, options) => {
      checkOptions(options, NACK_OPTIONS, "nack");
      const { delay, countAttempt = true } = options ?? {};
      const lane = this.#lane;
      if (countAttempt) lane?.nack(this, error, delay);
      else if (delay !== undefined) lane?.putOff(this, error, delay);
      else throw new TypeError("Cannot nack: countAttempt: false needs a delay");
      return lane !== undefined;
    };
  }

  get deadLetter(): Public.Verdicts["deadLetter"] {
    return (error) => {
      const lane = this.#lane;
      lane?.deadLetter(this, error);
      return lane !== undefined;
    };
  }

  /** Its lane, if it is open. */
  static laneOf(message: Message): Lane | undefined {
    return message.#lane;
  }

  static entriesOf(message: Message): readonly Entry[] {
    const delivered = message.#delivered;
    return Array.isArray(delivered) ? delivered : [delivered];
  }

  /** Takes `entry` out of an open batch. Returns whether it was there. */
  static takeOut(whole: Message, entry: Entry): boolean {
    const entries = whole.#delivered as Entry[];
    const index = whole.#lane === undefined ? -1 : entries.indexOf(entry);
    if (index >= 0) entries.splice(index, 1);
    return index >= 0;
  }

  /** From now on it refuses verdicts. Returns its entry, or those of its batch. */
  static close(message: Message): Entry | Entry[] {
    message.#lane = undefined;
    return message.#delivered;
  }

  /** Whether a call of its own `ack` has settled it. */
  static wasAcknowledged(message: Message): boolean {
    return message.#acknowledged;
  }

  static abort(message: Message, reason: unknown): void {
    message.#controller ??= new AbortController();
    message.#controller.abort(reason);
  }
}

/** Returns what the user sees of the batch that `whole` stands for. */
export function batchOf(whole: Message): Public.Batch {
  const entries = Message.entriesOf(whole);
  const messages = new Array<BatchMessage>(entries.length);
  for (let i = 0; i < entries.length; i++) {
    const entry = entries[i]!;
    messages[i] = new BatchMessage(whole, entry, payloadOf(entry));
  }
  // Not enumerable, so that a batch compares and prints as the plain array that it is.
  return Object.defineProperties(messages, {
    ack: { value: whole.ack },
    nack: { value: whole.nack },
    deadLetter: { value: whole.deadLetter },
  }) as unknown as Public.Batch;
}

interface BatchMessage extends Data {}

// It shares a function with `Message` rather than a base class, which would not be inlined.
class BatchMessage implements Public.BatchMessage {
  readonly #whole: Message;
  readonly #entry: Entry;

  constructor(whole: Message, entry: Entry, payload: unknown) {
    this.#whole = whole;
    this.#entry = entry;
    copyData(this, entry, payload);
  }

  get signal(): AbortSignal {
    return this.#whole.signal;
  }

  get deadLetter(): Public.Verdicts["deadLetter"] {
    return (error) => {
      if (!Message.takeOut(this.#whole, this.#entry)) return false;
      Message.laneOf(this.#whole)!.deadLetterOne(this.#whole, this.#entry, error);
      return true;
    };
  }
}
