// Turns what a caller publishes or schedules into an entry.

import { cannot, check } from "../base/check.ts";
import { TEXT } from "../base/rules.ts";
import { show } from "../base/show.ts";
import { snapshot } from "../storage/clone.ts";
import type { Entry } from "../storage/entry.ts";
import { InvalidPayloadError } from "../storage/errors.ts";
import type { TopicHandle } from "./topics.ts";
import type { PublishOptions, Schema } from "./types.ts";

export function createEntry(
  handle: TopicHandle,
  payload: unknown,
  key: string | undefined,
  headers: Entry["headers"],
): Entry {
  const { name: topic, config: { clone } } = handle.topic;
  const { schema } = handle.settings;
  if (schema !== undefined) validate(topic, payload, schema);
  if (clone) payload = snapshot(topic, payload);
  // The engine fills in its place. If the timestamp started as a number, V8 would allocate a heap
  // number for each entry, rather than have them share the clock's reading.
  return {
    id: "",
    topic,
    partition: 0,
    offset: 0,
    timestamp: undefined as never,
    key,
    headers,
    payload,
    clone,
  };
}

function validate(topic: string, payload: unknown, schema: Schema): void {
  const result = schema["~standard"].validate(payload);
  if (result instanceof Promise) {
    result.catch(() => {});
    throw new TypeError(`${cannot("publish to", topic)}: its schema must be synchronous`);
  }
  if (result.issues) throw new InvalidPayloadError(topic, result.issues);
}

/** Telemetry's `added` headers replace any of the same name. */
export function copyHeaders(
  action: string,
  topic: string,
  headers: PublishOptions["headers"],
  added: Entry["headers"],
): Entry["headers"] {
  if (headers === undefined) return added;
  const entries = Object.entries(headers).filter(([, value]) => value !== undefined);
  for (const [name, value] of entries) {
    if (!TEXT.is(value)) check(value, TEXT, `header ${show(name)}`, action, topic);
  }
  return Object.freeze(Object.assign(Object.fromEntries(entries) as Entry["headers"], added));
}
