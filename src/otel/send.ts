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
    const { labels } = operation;
    const sent = () => signals.count("send", 1, labels);
    return call(added, sent).then((result) => {
      signals.guard(() => operation.span.setAttributes(detailsOf(result as Result)));
      signals.guard(() => operation.end());
      if (!many) sent();
      return result;
    }, (error) => {
      signals.guard(() => operation.fail(error));
      signals.guard(() => operation.end());
      signals.count("send", 1, operation.labels);
      throw error;
    });
  };
}

/**
 * A context in the caller's headers decides the trace, as when a loop or an outbox passes one on. The
 * active span is the parent if it is in that trace, and is linked to if it is in another.
 */
function start(signals: Signals, topic: string, given: unknown): Operation {
  const { context, propagation, trace } = signals.api;
  const headers = isObject(given) ? given : NO_HEADERS;
  const active = trace.getSpan(context.active());
  const passedOn = propagation.extract(context.active(), headers);
  const apart = active &&
    trace.getSpan(passedOn)?.spanContext().traceId !== active.spanContext().traceId;
  return signals.start("send", {
    parent: active && !apart ? trace.setSpan(passedOn, active) : passedOn,
    links: apart ? [active.spanContext()] : [],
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
