/**
 * A message broker that lives inside your program: typed topics, read in order with
 * `for await`, delivered at least once, in bounded memory.
 *
 * @example
 * ```ts
 * import { Broker } from "@sluice/broker";
 *
 * const broker = new Broker<{ orders: { id: number } }>();
 * const orders = broker.subscribe("orders");
 * await broker.publishAll("orders", [{ id: 1 }, { id: 2 }]);
 * await broker.close(); // like a closed channel, it still hands over what it holds
 *
 * for await (const message of orders) console.log(message.offset, message.payload.id);
 * ```
 *
 * @module
 */

export * from "./src/channel/mod.ts";

export { Broker } from "./src/broker/broker.ts";
export type {
  BrokerOptions,
  BrokerStats,
  CloseOptions,
  CloseResult,
  DeadLetterOptions,
  DeadLetters,
  GroupOptions,
  IdempotencyOptions,
  MatchingTopic,
  MessageDataOf,
  MessageOf,
  PendingMessage,
  PendingOptions,
  PublishAllOptions,
  PublishOptions,
  RetentionOptions,
  ScheduleOptions,
  ScheduleReceipt,
  Schema,
  SeekOptions,
  TopicName,
  TopicOptions,
  TopicStats,
} from "./src/broker/types.ts";
export type { BrokerEvent, DeadLetter } from "./src/delivery/events.ts";
export type { Telemetry } from "./src/delivery/telemetry.ts";
export type {
  Batch,
  BatchMessage,
  BatchOptions,
  Handler,
  HandlerOptions,
  Message,
  NackOptions,
  RetryOptions,
  SubscribeOptions,
  Subscription,
  SubscriptionHandle,
  SubscriptionStats,
  Verdicts,
} from "./src/delivery/types.ts";
export type { DeadLetterFilter, Engine, StartPosition } from "./src/storage/engine.ts";
export type { MessageData, Receipt } from "./src/storage/entry.ts";
export {
  BrokerClosedError,
  InvalidPayloadError,
  OffsetOutOfRangeError,
  type PayloadIssue,
  TopicFullError,
} from "./src/storage/errors.ts";
