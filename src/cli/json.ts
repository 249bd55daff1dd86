// Messages and errors as JSON. A payload has the form that the default codec stores, so that a
// `bigint`, a `Map` or bytes are not lost on the way.

import { inspect, types } from "node:util";
import { toJson } from "../engines/codec/json.ts";
import type { MessageData } from "../storage/entry.ts";

/** Causes and `errors` may form a cycle. */
const MAX_DEPTH = 8;

function dataOf(value: unknown): unknown {
  try {
    return JSON.parse(toJson(value, Infinity));
  } catch {
    return inspect(value); // It is from memory, or from a codec of the user's.
  }
}

export function messageJson(message: MessageData): object {
  const { id, topic, partition, offset, timestamp, key, headers, payload } = message;
  return { id, topic, partition, offset, timestamp, key, headers, payload: dataOf(payload) };
}

/** `JSON.stringify` would make `{}` of an error. */
export function errorJson(error: unknown, depth = 0): unknown {
  if (error === undefined) return undefined;
  if (!types.isNativeError(error) && !(error instanceof Error)) return dataOf(error);
  const { name, message, stack } = error;
  if (depth === MAX_DEPTH) return { name, message };
  const inner = (value: unknown) => errorJson(value, depth + 1);
  return {
    name,
    message,
    ...Object.fromEntries(Object.entries(error).map(([key, value]) => [key, inner(value)])),
    stack,
    cause: inner(error.cause),
    ...error instanceof AggregateError && { errors: error.errors.map(inner) },
  };
}
