// The attributes of OpenTelemetry's conventions for messaging, and Sluice's own.

import type { Receipt } from "../storage/entry.ts";
import type { Attributes } from "./api.ts";

export const SYSTEM: Attributes = { "messaging.system": "sluice" };
export const TOPIC = "messaging.destination.name";
export const GROUP = "messaging.consumer.group.name";
export const SUBSCRIPTION = "messaging.destination.subscription.name";
export const BATCH_SIZE = "messaging.batch.message_count";

export function operationOn(topic: string, operation: "send" | "process"): Attributes {
  return {
    ...SYSTEM,
    "messaging.operation.name": operation,
    "messaging.operation.type": operation,
    [TOPIC]: topic,
  };
}

export function placeOf({ id, partition, offset }: Receipt): Attributes {
  return {
    "messaging.message.id": id,
    "messaging.destination.partition.id": String(partition),
    "sluice.offset": offset,
  };
}

/** It labels metrics, so it must have few values: an error's name, and never its message. */
export function errorTypeOf(error: unknown): Attributes {
  const name = (error as Error | undefined)?.name;
  return { "error.type": typeof name === "string" && "message" in Object(error) ? name : "_OTHER" };
}
