import type { Countdown } from "../base/timer.ts";

/** Where an accepted message was put. */
export interface Receipt<Topic extends string = string> {
  /** The same on every attempt, and unique across brokers and restarts. */
  readonly id: string;
  /** The topic that it was published to. */
  readonly topic: Topic;
  /** Its partition, counted from 0. */
  readonly partition: number;
  /** Its place in the partition, counted from 0. */
  readonly offset: number;
  /** When it was accepted, in milliseconds since the epoch. */
  readonly timestamp: number;
  /** Set if its `idempotencyKey` was a repeat. Nothing was stored, and the rest is the first's. */
  readonly duplicate?: true;
}

/** A message's data, without the means to settle it. */
export interface MessageData<Payload = unknown, Topic extends string = string>
  extends Omit<Receipt<Topic>, "duplicate"> {
  /** The key that it was published with. */
  readonly key: string | undefined;
  /** The headers that it was published with, frozen. */
  readonly headers: Readonly<Record<string, string>>;
  /** The published value. */
  readonly payload: Payload;
}

/**
 * A message inside the broker. The publisher makes it, and the engine stamps it with its place.
 * From then on it is shared and never changed: the fields from `spent` on appear only on one
 * subscriber's copy.
 */
export interface Entry extends MessageData {
  id: string;
  partition: number;
  offset: number;
  timestamp: number;
  /** Whether each reader gets its own copy of the payload. */
  readonly clone: boolean;
  /** The payload as a durable engine keeps it. */
  encoded?: string | Uint8Array;
  idempotencyKey?: string;
  /** If it was not stored because that key was a repeat, the receipt for its publisher. */
  duplicate?: Receipt;
  /** Attempts used so far. `UNDECODABLE` if it cannot be delivered at all. */
  readonly spent?: number;
  /** Why the last attempt failed. */
  readonly error?: unknown;
  /** The wait before the next attempt. */
  readonly backoff?: Countdown | undefined;
  /** How many messages were skipped just before it. */
  readonly skipped?: number;
  /** The dead letter that it is redriven from. */
  readonly letter?: LetterRef;
}

/** Stands for an entry that waits for another attempt, while its content stays in storage. */
export interface Stub extends Pick<Entry, "offset" | "key" | "backoff"> {
  readonly spent: number;
  /** Returns what `load` has to wait for, if anything. That never rejects. */
  prepare?(): Promise<unknown> | undefined;
  /** Reads the entry. If it cannot, the subscriber has failed or the engine has taken it back. */
  load(): Entry | undefined;
}

/** Where the message went that first had an idempotency key. */
export type KeyUse = Pick<Receipt, "partition" | "offset" | "timestamp">;

/** A message that waits outside the log until it is due. */
export interface Scheduled {
  /** Names the wait. Several may share it, if all but one are due. */
  readonly id: string;
  readonly at: number;
  readonly entry: Entry;
}

/** An entry that a subscription has in hand, or is to try again. */
export interface Unsettled {
  readonly entry: Entry;
  readonly subscription: string;
  /** `null` while it is in hand. */
  readonly retryAt: number | null;
}

/** Which dead letter is meant. */
export interface LetterRef {
  /** The id of its message. */
  readonly id: string;
  readonly topic: string;
  readonly subscription: string;
}

/** A dead letter inside the broker. A message has at most one per subscription. */
export interface Letter {
  readonly entry: Entry;
  readonly subscription: string;
  readonly error: unknown;
  readonly attempts: number;
  readonly failedAt: number;
}

export const NO_HEADERS: MessageData["headers"] = Object.freeze({});

/** The `spent` of an entry that has had no attempt, and can have none. */
export const UNDECODABLE = Infinity;

/** An entry without what one subscriber's copy adds to it. */
export function originalOf(copy: Entry): Entry {
  const { spent: _s, error: _e, backoff: _b, skipped: _k, letter: _l, ...entry } = copy;
  return entry;
}

/** An entry to publish whose payload is encoded already. It has none until it is read. */
export function encodedEntry(
  topic: string,
  { key, headers }: Pick<Entry, "key" | "headers">,
  encoded: string | Uint8Array,
): Entry {
  const place = { id: "", topic, partition: 0, offset: 0, timestamp: 0 };
  return { ...place, key, headers, payload: undefined, clone: false, encoded };
}

export function refOf({ entry: { id, topic }, subscription }: Letter): LetterRef {
  return { id, topic, subscription };
}

export function letterKey({ subscription, id }: LetterRef): string {
  return `${subscription}\n${id}`;
}

export function payloadOf(entry: Entry): unknown {
  return entry.clone === true ? structuredClone(entry.payload) : entry.payload;
}

export function receiptOf(
  { id, topic, partition, offset, timestamp }: Omit<Receipt, "duplicate">,
): Receipt {
  return { id, topic, partition, offset, timestamp };
}

/** The receipt for a repeat of `first`. */
export function duplicateOf(first: Omit<Receipt, "duplicate">): Receipt {
  return { ...receiptOf(first), duplicate: true };
}

export function dataOf(entry: Entry): MessageData {
  return { ...receiptOf(entry), key: entry.key, headers: entry.headers, payload: payloadOf(entry) };
}
