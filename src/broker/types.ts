// The public face of the broker: its options, its results, and how topic types reach messages.

import type { BrokerEvent, DeadLetter } from "../delivery/events.ts";
import type { Telemetry } from "../delivery/telemetry.ts";
import type { Message, SubscribeOptions, SubscriptionStats } from "../delivery/types.ts";
import type { DeadLetterFilter, Engine } from "../storage/engine.ts";
import type { MessageData } from "../storage/entry.ts";
import type { PayloadIssue } from "../storage/errors.ts";

/** The names in a map from topics to payload types. */
export type TopicName<Topics> = keyof Topics & string;

/** A message of any of the topics `Name`, as a union that narrows on `topic`. */
export type MessageOf<Topics, Name = TopicName<Topics>> = Name extends TopicName<Topics>
  ? Message<Topics[Name], Name>
  : never;

/** The data of a message of any of the topics `Name`. */
export type MessageDataOf<Topics, Name = TopicName<Topics>> = Name extends TopicName<Topics>
  ? MessageData<Topics[Name], Name>
  : never;

/** The topics among `Name` that `Pattern` may match. It errs towards too many. */
export type MatchingTopic<Name extends string, Pattern extends string> = string extends Pattern
  ? Name
  : Pattern extends `${infer Head}*${string}` | `${infer Head}>`
    ? Name extends `${Head}${string}` ? Name : `${Head}${string}` extends Name ? Name
    : Head extends Name ? Name
    : never
  : Name extends Pattern ? Name
  : Pattern extends Name ? Name
  : never;

/** The part of [Standard Schema](https://standardschema.dev) that a topic's `schema` needs. */
export interface Schema {
  /** Present on the schemas of zod, valibot, arktype and others. */
  readonly "~standard": {
    readonly validate: (value: unknown) =>
      | { readonly issues?: readonly PayloadIssue[] | undefined; readonly value?: unknown }
      | Promise<unknown>;
  };
}

/** The history that each partition keeps for replay, until either limit is passed. */
export interface RetentionOptions {
  /** The most messages. 1,000,000 by default; 0 keeps none. */
  messages?: number | undefined;
  /** The greatest age, in milliseconds. Unlimited by default. */
  age?: number | undefined;
}

/** The idempotency keys that a topic remembers, until either limit is passed. */
export interface IdempotencyOptions {
  /** The greatest age, in milliseconds. A day by default. */
  age?: number | undefined;
  /** The most keys. The oldest is forgotten first. 1,000,000 by default. */
  keys?: number | undefined;
}

/** Options of a topic. */
export interface TopicOptions {
  /**
   * Messages of a partition that a subscription may have unsettled, on top of its retention.
   * 10,000 by default; may be `Infinity`.
   */
  capacity?: number | undefined;
  /** From 1, the default, to 1,024. A key picks its partition as Kafka does. */
  partitions?: number | undefined;
  /** History to keep for replay. It never removes an unacknowledged message. */
  retention?: RetentionOptions | undefined;
  /** Publishes that may wait for room before the next is refused. 1,000,000 by default. */
  maxWaiting?: number | undefined;
  /** For how long a repeat of an `idempotencyKey` is recognized. */
  idempotency?: IdempotencyOptions | undefined;
  /** Snapshot each payload at publish, and give each delivery its own copy. */
  clone?: boolean | undefined;
  /** A synchronous schema that checks, and never changes, each payload. */
  schema?: Schema | undefined;
}

/** Options of a broker's dead-letter store. */
export interface DeadLetterOptions {
  /** The most letters. 10,000 by default; may be `Infinity`. */
  capacity?: number | undefined;
  /** When it is full, the failing partition `"wait"`s, by default, or the oldest is dropped. */
  overflow?: "wait" | "drop-oldest" | undefined;
}

/** Options of a broker. */
export interface BrokerOptions<Topics = Record<string, unknown>> {
  /** Options for every topic. */
  defaults?: TopicOptions | undefined;
  /** Options by topic name, over the defaults. */
  topics?: { [Name in TopicName<Topics>]?: TopicOptions | undefined } | undefined;
  /** The limits of the dead-letter store. */
  deadLetters?: DeadLetterOptions | undefined;
  /** At this many topics, an unused one is forgotten for each new one. 100,000 by default. */
  maxTopics?: number | undefined;
  /** The most scheduled messages that may wait, in all topics. 1,000,000 by default. */
  maxScheduled?: number | undefined;
  /** Milliseconds without progress after which a wait raises a `stall`. 5,000 by default. */
  stallTimeout?: number | undefined;
  /** The default timeout of `close` and of `await using`. Unlimited by default. */
  closeTimeout?: number | undefined;
  /** Hears every event. Without it, all but `retry` and `skip` go to `console.warn`. */
  onEvent?: ((event: BrokerEvent) => unknown) | undefined;
  /** Where messages are kept. In memory by default. */
  engine?: Engine | undefined;
  /** Where traces and metrics go. There are none by default. */
  telemetry?: Telemetry | undefined;
}

/** Options of `publish`. */
export interface PublishOptions {
  /** Messages with the same key share a partition, and keep their order. */
  key?: string | undefined;
  /** Text that travels with the payload. A header that is `undefined` is left out. */
  headers?: Readonly<Record<string, string | undefined>> | undefined;
  /** Aborting withdraws a publish that is waiting for room. */
  signal?: AbortSignal | undefined;
  /** `false` rejects with a `TopicFullError` rather than wait for room. */
  wait?: boolean | undefined;
  /** A repeat of it on this topic stores nothing, and gets the first receipt with `duplicate`. */
  idempotencyKey?: string | undefined;
}

/** Options of `publishAll`. */
export interface PublishAllOptions<Payload = unknown> {
  /** Returns each payload's key. */
  key?: ((payload: Payload) => string | undefined) | undefined;
  /** Returns each payload's idempotency key. Repeats are not stored, but are counted. */
  idempotencyKey?: ((payload: Payload) => string | undefined) | undefined;
  /** The headers of every message. */
  headers?: Readonly<Record<string, string | undefined>> | undefined;
  /** Aborting stops it. What came before stays published. */
  signal?: AbortSignal | undefined;
}

/** Options of `schedule`. It needs either `delay` or `at`. */
export interface ScheduleOptions extends Pick<PublishOptions, "key" | "headers"> {
  /** Milliseconds from now. */
  delay?: number | undefined;
  /** A `Date`, or milliseconds since the epoch. A time in the past means now. */
  at?: Date | number | undefined;
  /** Names the wait, for `unschedule`. It replaces one of that id that is not due yet. */
  id?: string | undefined;
  /** As for `publish`. It is looked up when the message is due. */
  idempotencyKey?: string | undefined;
}

/** What `schedule` has stored. */
export interface ScheduleReceipt<Topic extends string = string> {
  /** The id that was given or generated. The message gets another. */
  readonly id: string;
  /** The topic that it will be published to. */
  readonly topic: Topic;
  /** When it is due, in milliseconds since the epoch. */
  readonly at: number;
}

/** Options of `seek`. */
export interface SeekOptions<Topic extends string = string> {
  /** The topic to move the group on. By default, all that it reads. */
  topic?: Topic | undefined;
}

/** Options of `pending`. */
export interface PendingOptions {
  /** Only the messages of this topic. */
  topic?: string | undefined;
  /** Only those of this subscription or group. */
  subscription?: string | undefined;
  /** The most to list. */
  limit?: number | undefined;
}

/** A message that a subscription has in hand, or is to try again. */
export interface PendingMessage<Data extends MessageData = MessageData> {
  /** The message's data. */
  readonly message: Data;
  /** The name of the subscription, as in stats. */
  readonly subscription: string;
  /** How many attempts have failed. */
  readonly attempts: number;
  /** What the last of them failed with. */
  readonly error: unknown;
  /** When it may be tried again, in milliseconds since the epoch, or `null` while it is in hand. */
  readonly retryAt: number | null;
}

/** Options of `createGroup`. */
export interface GroupOptions {
  /** As for `subscribe`. If it is left out, a group that exists keeps its order. */
  order?: SubscribeOptions["order"];
  /** Where the group starts on the topics that are new to it, as for `subscribe`. */
  from?: SubscribeOptions["from"];
}

/** Options of `close`. */
export interface CloseOptions {
  /** Milliseconds after which it stops waiting. The broker's `closeTimeout` by default. */
  timeout?: number | undefined;
  /** `false` waits only for the messages in hand. */
  drain?: boolean | undefined;
}

/** What `close` left undone. */
export interface CloseResult {
  /** Deliveries that will now never be made or settled, and scheduled messages that are lost. */
  abandoned: number;
  /** Dead letters that are still held. */
  deadLetters: number;
}

/** A broker's dead letters. */
export interface DeadLetters<Topics = Record<string, unknown>> {
  /** The letters that match, oldest first, up to `limit`. */
  list(
    filter?: DeadLetterFilter & { limit?: number | undefined },
  ): Promise<DeadLetter<MessageDataOf<Topics>>[]>;
  /**
   * Sends the letters that match, oldest first and from attempt 1, to the live subscription
   * that gave up on each. A letter without one stays. Resolves with the number sent, which is at
   * most `limit`.
   */
  redrive(filter?: DeadLetterFilter & { limit?: number | undefined }): Promise<number>;
  /** Discards the letters that match, oldest first and up to `limit`. Resolves with their number. */
  remove(filter?: DeadLetterFilter & { limit?: number | undefined }): Promise<number>;
}

/** The state of one topic. */
export interface TopicStats {
  /** Its name. */
  name: string;
  /** Messages that it has accepted from this broker. */
  published: number;
  /** Messages that it holds, as backlog or as history. */
  held: number;
  /** Scheduled messages that are not published yet. */
  scheduled: number;
  /** Publishes that are waiting for room. */
  waitingPublishers: number;
  /** For each partition, the unbroken run that it holds, up to the offset of the next message. */
  partitions: { start: number; end: number }[];
  /** Its subscriptions and groups. */
  subscriptions: SubscriptionStats[];
}

/** The state of a broker, as plain data. */
export interface BrokerStats {
  /** How many dead letters it holds. */
  deadLetters: number;
  /** Its topics. */
  topics: TopicStats[];
}
