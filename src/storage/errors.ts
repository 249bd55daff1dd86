import { cannot } from "../base/check.ts";
import { shareAcrossCopies } from "../base/copies.ts";
import { list, show } from "../base/show.ts";
import type { GroupSpec } from "./engine.ts";
import { labelOf, type Selector } from "./selector.ts";

/** The broker is closed, or closed before the work was done. */
export class BrokerClosedError extends Error {
  /** Creates the error. */
  constructor(message: string) {
    super(message);
    this.name = "BrokerClosedError";
  }
}

/** A publish found no room and could not wait for it. */
export class TopicFullError extends Error {
  /** The topic that is full. */
  readonly topic: string;
  /** The partition that is full. */
  readonly partition: number;
  /** The names of the subscriptions in the way. */
  readonly subscriptions: readonly string[];

  /** Creates the error. */
  constructor(message: string, at: Pick<TopicFullError, "topic" | "partition" | "subscriptions">) {
    super(message);
    this.name = "TopicFullError";
    this.topic = at.topic;
    this.partition = at.partition;
    this.subscriptions = at.subscriptions;
  }
}

/** One thing that is wrong with a payload, in the form of Standard Schema. */
export interface PayloadIssue {
  /** What is wrong. */
  readonly message: string;
  /** Where in the payload. */
  readonly path?: readonly (PropertyKey | { readonly key: PropertyKey })[] | undefined;
}

/** A payload failed its topic's schema, or cannot be cloned or stored. */
export class InvalidPayloadError extends Error {
  /** The topic that refused it. */
  readonly topic: string;
  /** What is wrong with it. */
  readonly issues: readonly PayloadIssue[];

  /** Creates the error, with a message made from the first issue. */
  constructor(topic: string, issues: readonly PayloadIssue[], options?: ErrorOptions) {
    const path = Array.from(
      issues[0]?.path ?? [],
      (p) => String(typeof p === "object" ? p.key : p),
    );
    // As an object's text, the message is made safe for a log without being put in quotes.
    const problem = show({ toString: () => issues[0]?.message });
    super(
      `${cannot("publish to", topic)}: invalid payload` +
        (path.length > 0 ? ` at ${show(path.join("."))}` : "") +
        `: ${problem}` +
        (issues.length > 1 ? ` (and ${issues.length - 1} more)` : ""),
      options,
    );
    this.name = "InvalidPayloadError";
    this.topic = topic;
    this.issues = issues;
  }
}

/** A subscription was told to start at a place that is not in the log. */
export class OffsetOutOfRangeError extends Error {
  /** The topic. */
  readonly topic: string;
  /** The partition. */
  readonly partition: number;
  /** The oldest offset that is held. */
  readonly start: number;
  /** The offset that the next message will get. */
  readonly end: number;

  /** Creates the error. */
  constructor(
    message: string,
    at: Pick<OffsetOutOfRangeError, "topic" | "partition" | "start" | "end">,
  ) {
    super(message);
    this.name = "OffsetOutOfRangeError";
    this.topic = at.topic;
    this.partition = at.partition;
    this.start = at.start;
    this.end = at.end;
  }
}

shareAcrossCopies(BrokerClosedError, "BrokerClosedError");
shareAcrossCopies(TopicFullError, "TopicFullError");
shareAcrossCopies(InvalidPayloadError, "InvalidPayloadError");
shareAcrossCopies(OffsetOutOfRangeError, "OffsetOutOfRangeError");

export function brokerClosed(action: string, subject?: string): BrokerClosedError {
  return new BrokerClosedError(`${cannot(action, subject)}: the broker is closed`);
}

export function nameInUse(wanted: Selector, name: string): TypeError {
  return new TypeError(
    `${cannot("subscribe to", labelOf(wanted))}: the name ${show(name)} is in use`,
  );
}

/** The error for a member that wants other topics, or another order, than its `group` has. */
export function disagreement(wanted: Selector, { name, topics, order }: GroupSpec): TypeError {
  return new TypeError(
    `${cannot("subscribe to", labelOf(wanted))}: members of a group must agree on topics and ` +
      `order, and ${show(name)} reads ${show(labelOf(topics))} with order: "${order}". ` +
      "To change that, call createGroup",
  );
}

export function notPaused(group: string): Error {
  return new Error(
    `${cannot("seek group", group)}: it has members in another broker, so pause it first`,
  );
}

export function orderInUse(group: string, order: string): Error {
  return new Error(
    `${cannot("change group", group)} to order: "${order}": it has members, or a message in ` +
      "hand. Stop them first",
  );
}

/** The error for taking a topic out of a group that has `count` messages left there. */
export function backlogLeftOut(group: string, topic: string, count: number): Error {
  return new Error(
    `${cannot("change group", group)}: leaving out ${show(topic)} would discard ${count} ` +
      "unsettled message(s). Let the group finish them first",
  );
}

/** `maxWaiting` is given if that limit is why the publish cannot wait. */
export function topicFull(
  topic: string,
  partition: number,
  subscriptions: string[],
  maxWaiting?: number,
): TopicFullError {
  return new TopicFullError(
    `${cannot("publish to", topic)}: partition ${partition} is full, held by ` +
      (list(subscriptions, show) || "publishes still being stored") +
      (maxWaiting === undefined ? "" : `, and maxWaiting (${maxWaiting}) is reached`),
    { topic, partition, subscriptions },
  );
}

export function tooManyScheduled(topic: string, max: number): RangeError {
  return new RangeError(`${cannot("schedule for", topic)}: maxScheduled (${max}) is reached`);
}

export function noSuchGroup(action: string, group: string): Error {
  return new Error(`${cannot(action, group)}: there is no such group`);
}

export function notInGroup(group: string, topic: string): Error {
  return new Error(`${cannot("seek group", group)}: it does not read ${show(topic)}`);
}

/** What a stall says of a group that is paused. */
export const PAUSED = "it is paused: call resume";

export function topicDeleted(action: string, topic: string): Error {
  return new Error(`${cannot(action, topic)}: the topic was deleted`);
}
