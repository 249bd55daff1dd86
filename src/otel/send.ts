// The span "send <topic>", from the call of `publish`, `publishAll` or `schedule` until it ends.

import { isObject } from "../base/check.ts";
import { NAME } from "../base/rules.ts";
import type { ScheduleReceipt } from "../broker/types.ts";
import type { Observer } from "../delivery/telemetry.ts";
import { type Entry, NO_HEADERS, type Receipt } from "../storage/entry.ts";
import type { Attributes } from "./api.ts";
import { BATCH_SIZE, operationOn, placeOf } from "./attributes.ts";
import type { Operation } from "./operation.ts";
import type { Signals } from "./signals.ts";

export function traceSend(signals: Signals): Observer["send"] {
  return (topic, options, call, many) => {
    // A call with a bad name is refused, and its name could be anything.
    const operation = NAME.is(topic) &&
      signals.guard(() => start(signals, topic, options?.headers));
    if (!operation) return call(NO_HEADERS, () => {});
    const added = signals.guard(() => headersOf(signals, operation)) ?? NO_HEADERS;
    const count = () => signals.count("send", 1, operation.labels);
    const end = (describe: () => void) => {
      signals.guard(describe);
      signals.guard(() => operation.end());
      if (!many) count();
    };
    return call(added, count).then((result) => {
      end(() => operation.span.setAttributes(detailsOf(result as Result)));
      return result;
    }, (error) => {
      end(() => operation.fail(error));
      throw error;
    });
  };
}

/**
 * Its parent is the active span, or else the one in the caller's headers, as when a loop or an outbox
 * passes a context on. If there are both, it links to the second.
 */
function start(signals: Signals, topic: string, given: unknown): Operation {
  const { context, propagation, trace } = signals.api;
  const headers = isObject(given) ? given : NO_HEADERS;
  const active = trace.getSpan(context.active());
  const passedOn = propagation.extract(context.active(), headers);
  return signals.start("send", {
    parent: active ? trace.setSpan(passedOn, active) : passedOn,
    links: active ? signals.senderOf(headers) : [],
    labels: operationOn(topic, "send"),
  });
}

function headersOf({ api }: Signals, { context }: Operation): Entry["headers"] {
  const carrier = {};
  api.propagation.inject(context, carrier);
  const headers = Object.entries(carrier)
    .filter((header): header is [string, string] => typeof header[1] === "string");
  return headers.length === 0 ? NO_HEADERS : Object.freeze(Object.fromEntries(headers));
}

type Result = Receipt | ScheduleReceipt | number;

function detailsOf(result: Result): Attributes {
  if (typeof result === "number") return { [BATCH_SIZE]: result };
  if ("at" in result) return { "sluice.schedule.id": result.id, "sluice.schedule.at": result.at };
  return { ...placeOf(result), ...result.duplicate && { "sluice.duplicate": true } };
}
