// The public face of delivery: messages, subscriptions and their options.

import type { AsyncItems } from "../base/iteration.ts";
import type { Selectable } from "../channel/case.ts";
import type { WaitOptions } from "../channel/channel.ts";
import type { MessageData } from "../storage/entry.ts";
import type { StartPosition } from "../storage/engine.ts";

/** Options of `nack`. */
export interface NackOptions {
  /** Milliseconds until the next attempt, in place of the backoff and without its cap. */
  delay?: number | undefined;
  /** `false` puts the message off without spending the attempt, as for a 429. Needs a `delay`. */
  countAttempt?: boolean | undefined;
}

/**
 * The ways to settle an attempt. The first verdict stands and returns `true`; a later one,
 * or one on an attempt that timed out or was given back, returns `false`.
 */
export interface Verdicts {
  /** It is done. */
  readonly ack: () => boolean;
  /** It failed: retry it after a backoff, or dead-letter it if this was the last attempt. */
  readonly nack: (error?: unknown, options?: NackOptions) => boolean;
  /** It will never work: dead-letter it now. */
  readonly deadLetter: (error?: unknown) => boolean;
}

/** A message in a {@linkcode Batch}, which is settled with it unless it is taken out. */
export interface BatchMessage<Payload = unknown, Topic extends string = string>
  extends MessageData<Payload, Topic>, Pick<Verdicts, "deadLetter"> {
  /** Which attempt this is, counted from 1. */
  readonly attempt: number;
  /** How many messages of this partition `slow: "skip"` dropped just before this one. */
  readonly skipped: number;
  /** Aborted when the attempt times out or is abandoned, or its group is moved by `seek`. */
  readonly signal: AbortSignal;
}

/**
 * One attempt at delivering a message. It can be destructured, methods included, and it
 * prints and stringifies as its data. A spread copies that data alone, without the methods and
 * `signal`, though the copy's type says otherwise.
 */
export interface Message<Payload = unknown, Topic extends string = string>
  extends BatchMessage<Payload, Topic>, Verdicts {}

/** Consecutive messages of one partition, settled as a whole. Never empty. */
export type Batch<M extends Message = Message> =
  & (M extends unknown ? BatchMessage<M["payload"], M["topic"]> : never)[]
  & Verdicts;

/** Options of {@linkcode Subscription.batches}. */
export interface BatchOptions {
  /** The most messages in a batch. */
  size: number;
  /** Milliseconds that the first message waits for the batch to fill. The default is 0. */
  linger?: number | undefined;
}

/**
 * How a failed message is retried. The wait after attempt `n` is
 * `min(maxTimeout, minTimeout × multiplier^(n−1)) × (1 − jitter × random)`.
 */
export interface RetryOptions {
  /** Attempts in all, before it becomes a dead letter. 5 by default; may be `Infinity`. */
  maxAttempts?: number | undefined;
  /** The first wait, in milliseconds. 100 by default. */
  minTimeout?: number | undefined;
  /** The longest wait, in milliseconds. By default 30,000, or `minTimeout` if that is longer. */
  maxTimeout?: number | undefined;
  /** What each wait is multiplied by. 2 by default. */
  multiplier?: number | undefined;
  /** The share of a wait that chance may take off, from 0 to 1. 0.2 by default. */
  jitter?: number | undefined;
  /** Return `false` to dead-letter the message at once. */
  isRetriable?: ((error: unknown) => boolean) | undefined;
}

/** Options of `subscribe`. */
export interface SubscribeOptions {
  /**
   * Members of a group share its messages, and must agree on `topics` and `order`. It keeps
   * its position, and holds publishers back, even without members, until `deleteGroup`.
   */
  group?: string | undefined;
  /** The label in stats, events and dead letters. By default the group, or generated. */
  name?: string | undefined;
  /**
   * Where to start: `"latest"` by default, `"earliest"`, a `Date`, or on a single partition
   * an offset or `{ after: messageId }`. A `Date` in the future means `"latest"`. Ignored where
   * the group has a position.
   */
  from?: StartPosition | undefined;
  /** `"end"` finishes once all that was published before `subscribe` is settled. */
  until?: "end" | undefined;
  /**
   * One message in hand per `"partition"`, which is the default, or per `"key"`. With `"none"`,
   * messages go out oldest first, and none waits for another.
   */
  order?: "partition" | "key" | "none" | undefined;
  /** How a failed message is retried. */
  retry?: RetryOptions | undefined;
  /** Milliseconds from hand-over until an unsettled attempt fails with a `TimeoutError`. */
  ackTimeout?: number | undefined;
  /**
   * With `"auto"`, the default, asking for the next message or returning from the handler
   * acknowledges. With `"manual"` only a verdict settles a message.
   */
  ack?: "auto" | "manual" | undefined;
  /**
   * What gives at `capacity`: publishers `"wait"`, by default, or this subscription
   * `"skip"`s its oldest unread messages.
   */
  slow?: "wait" | "skip" | undefined;
  /** Aborting unsubscribes. A message that this interrupts keeps its attempt. */
  signal?: AbortSignal | undefined;
}

/** Options of `subscribe` with a handler. */
export interface HandlerOptions extends SubscribeOptions {
  /** The most handlers that run at once. By default one per partition, or else 16. */
  concurrency?: number | undefined;
}

/** Acknowledges by returning and fails by throwing. A promise is awaited. */
export type Handler<M extends Message = Message> = (message: M) => unknown;

/** What every subscription offers, and all that one with a handler does. */
export interface SubscriptionHandle extends AsyncDisposable {
  /** Its label in stats, events and dead letters. */
  readonly name: string;
  /** Resolves once the engine has registered it, and rejects if it fails before that. */
  readonly ready: Promise<void>;
  /**
   * Resolves once it has ended and its handlers have returned, with the size of the backlog
   * that it discarded. Rejects if it fails.
   */
  readonly finished: Promise<{ unread: number }>;
  /** On a single partition, the offset up to which all is settled, once there is one. */
  readonly lastProcessedOffset: number | undefined;
  /** Resolves when all that was published before the call is settled, or when it ends. */
  drain(options?: WaitOptions): Promise<void>;
  /**
   * Stops deliveries at once. A running handler or loop may still settle what it holds, and
   * anything else in hand is given back. Outside a group, the backlog is discarded.
   */
  unsubscribe(): void;
  /**
   * Drains if it has a handler and no group, unsubscribes, and waits for `finished`, all
   * within the broker's `closeTimeout`.
   */
  [Symbol.asyncDispose](): Promise<void>;
}

/**
 * A subscription that is read by `for await`, `receive`, `select` or `batches`, by one
 * reader at a time. Leaving a loop unsubscribes and gives back the message in hand.
 *
 * A stream that is made from it reads ahead, and so needs `ack: "manual"`. Otherwise what it has
 * read is acknowledged, and is lost if its sink fails.
 */
export interface Subscription<M extends Message = Message>
  extends SubscriptionHandle, Selectable<M> {
  /**
   * The next message, or `undefined` once the subscription has ended. An abort takes
   * nothing and leaves it subscribed.
   */
  receive(options?: WaitOptions): Promise<M | undefined>;
  /**
   * Yields a batch when it is full, `linger` ms after its first message was available, when
   * publishers wait, or on drain. A failed batch comes again with the members it has left.
   */
  batches(options: BatchOptions): AsyncItems<Batch<M>>;
  /** Yields each message. Coming round acknowledges the one before. */
  [Symbol.asyncIterator](): AsyncItems<M>;
}

/** The state of one subscription or group on one topic. */
export interface SubscriptionStats {
  /** Its name. */
  name: string;
  /** How many members it has in this broker, and one for each other broker that has some. */
  members: number;
  /** Whether it is a group that is paused. */
  paused: boolean;
  /** The timestamp of its oldest unsettled message. */
  oldestAt: number | null;
  /** Messages that are not yet settled. */
  lag: number;
  /** Messages in hand. */
  inFlight: number;
  /** Messages that were acknowledged. */
  acknowledged: number;
  /** Attempts that failed and were to be repeated. */
  retried: number;
  /** Messages that became dead letters. */
  deadLettered: number;
  /** Messages that `slow: "skip"` dropped. */
  skipped: number;
}
