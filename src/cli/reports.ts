// `stats`, `pending` and `letters`.

import { Buffer } from "node:buffer";
import { inspect } from "node:util";
import { explain, show } from "../base/show.ts";
import type { Broker } from "../broker/broker.ts";
import { PARTS } from "../broker/parts.ts";
import type { PendingMessage, TopicStats } from "../broker/types.ts";
import type { DeadLetter } from "../delivery/events.ts";
import type { SubscriptionStats } from "../delivery/types.ts";
import { payloadOf } from "../storage/entry.ts";
import type { Call } from "./arguments.ts";
import { errorJson, messageJson } from "./json.ts";
import { type Output, warn } from "./output.ts";
import { note, type Row, table } from "./table.ts";
import { counted, when } from "./words.ts";

/** How many messages a table shows without `--limit`. */
const SHOWN = 20;

type Failed = PendingMessage | DeadLetter;

export async function* stats(broker: Broker, { json }: Call): Output {
  const stats = await broker.stats();
  if (json) return yield [JSON.stringify(stats)];
  const topics = stats.topics.toSorted((one, other) => one.name < other.name ? -1 : 1);
  const readers = topics.flatMap(({ name, subscriptions }) =>
    subscriptions.map((subscription) => readerRow(name, subscription))
  );
  const topicHeadings = ["TOPIC", "PARTITIONS", "OFFSETS", "HELD", "SCHEDULED"];
  const readerHeadings = ["SUBSCRIPTION", "TOPIC", "MEMBERS", "LAG", "OLDEST", "STATE"];
  yield [
    ...topics.length > 0 ? table(topicHeadings, topics.map(topicRow)) : ["No topics."],
    "",
    ...readers.length > 0 ? table(readerHeadings, readers) : ["No subscriptions."],
    "",
    `${counted(stats.deadLetters, "dead letter")}.`,
  ];
}

function topicRow({ name, partitions, held, scheduled }: TopicStats): Row {
  // An offset names a place only in a single partition.
  const { start = 0, end = 0 } = partitions.length === 1 ? partitions[0]! : {};
  const offsets = start < end ? `${start} to ${end - 1}` : "-";
  return { cells: [name, partitions.length, offsets, held, scheduled] };
}

function readerRow(
  topic: string,
  { name, members, lag, oldestAt, paused }: SubscriptionStats,
): Row {
  const state = paused ? "paused" : members === 0 ? "no members" : "running";
  return { cells: [name, topic, members, lag, oldestAt === null ? "-" : when(oldestAt), state] };
}

export async function* pending(broker: Broker, call: Call): Output {
  const found = await broker.pending({ ...call.filter, limit: limitOf(call) });
  const typo = found.length === 0 && await unknownName(broker, call);
  if (typo) throw new Error(typo);
  const retry = ({ retryAt }: PendingMessage) =>
    retryAt === null ? "in hand" : retryAt <= Date.now() ? "due" : when(retryAt);
  const none =
    "No message of a group waits for a retry. Other processes' lone subscriptions are not shown.";
  yield* report(found, call, "RETRY", retry, none);
  if (!call.json) yield* firstInLine(broker, call);
}

/** It shows which message a handler hangs on. */
async function* firstInLine(broker: Broker, { filter, limit = SHOWN }: Call): Output {
  const rows = (broker[PARTS].store.peers?.firstInLine(filter, limit) ?? [])
    .map(({ entry, subscription }): Row => ({
      cells: [entry.id, entry.topic, subscription, when(entry.timestamp)],
      notes: note("payload", previewOf(payloadOf(entry)), 1),
    }));
  if (rows.length === 0) return;
  yield [
    "",
    "First in line in their partitions, and so most likely in a worker's hands:",
    ...table(["ID", "TOPIC", "SUBSCRIPTION", "PUBLISHED"], rows, "ID"),
  ];
}

/** Says which name in the filter is not known, or a typo would pass for good news. */
export async function unknownName(
  broker: Broker,
  { filter: { topic, subscription } }: Call,
): Promise<string | undefined> {
  if (topic === undefined && subscription === undefined) return;
  const { topics } = await broker.stats();
  if (topic !== undefined && !topics.some(({ name }) => name === topic)) {
    return `There is no topic ${show(topic)}`;
  }
  const names = topics.flatMap(({ subscriptions }) => subscriptions.map(({ name }) => name));
  if (subscription !== undefined && !names.includes(subscription)) {
    return `There is no group ${show(subscription)}, or known subscription of that name`;
  }
}

export async function* letters(broker: Broker, call: Call): Output {
  const found = await broker.deadLetters.list({ ...call.filter, limit: limitOf(call) });
  // It is no error, since the name may be that of a topic or a subscription that has gone.
  const typo = found.length === 0 && await unknownName(broker, call);
  if (typo) warn(typo);
  yield* report(found, call, "FAILED", ({ failedAt }) => when(failedAt), `${noLetters(call)}.`);
}

export function noLetters({ filter }: Call): string {
  const given = Object.entries(filter).map(([name, value]) => `--${name} ${show(value)}`);
  return given.length === 0 ? "There are no dead letters" : `No dead letter has ${given.join(" ")}`;
}

/** For a table, one more than it shows, to know whether there are more. */
function limitOf({ limit, json }: Call): number | undefined {
  return json ? limit : (limit ?? SHOWN) + 1;
}

async function* report<T extends Failed>(
  found: T[],
  { json, limit = SHOWN }: Call,
  heading: string,
  timeOf: (item: T) => string,
  none: string,
): Output {
  if (json) return yield* jsonOf(found);
  if (found.length === 0) return yield [none];
  const rows = found.slice(0, limit).map((item): Row => {
    const { message: { id, topic, payload }, subscription, attempts, error } = item;
    return {
      cells: [id, topic, subscription, attempts, timeOf(item)],
      notes: [
        ...error === undefined
          ? []
          : note("error", typeof error === "string" ? error : explain(error)),
        ...note("payload", previewOf(payload), 1),
      ],
    };
  });
  yield [
    ...table(["ID", "TOPIC", "SUBSCRIPTION", "ATTEMPTS", heading], rows, "ID"),
    ...found.length > limit ? ["", `These are the oldest ${limit}. For more, raise --limit.`] : [],
  ];
}

function previewOf(payload: unknown): string {
  if (!(payload instanceof Uint8Array)) {
    return inspect(payload, { breakLength: Infinity, compact: true, maxStringLength: 100 });
  }
  const hex = Buffer.from(payload.subarray(0, 32)).toString("hex").replace(/..\B/g, "$& ");
  return `${counted(payload.length, "byte")}: ${hex}`;
}

/** An item on each line, since all of them together may be too long for a string. */
function* jsonOf(found: Failed[]): Iterable<string[]> {
  yield ["["];
  for (const [index, item] of found.entries()) {
    const json = { ...item, message: messageJson(item.message), error: errorJson(item.error) };
    yield [JSON.stringify(json) + (index + 1 < found.length ? "," : "")];
  }
  yield ["]"];
}
