// Telemetry and the command line, as a user would set them up.

import * as api from "@opentelemetry/api";
import { AsyncLocalStorageContextManager } from "@opentelemetry/context-async-hooks";
import { W3CTraceContextPropagator } from "@opentelemetry/core";
import { TracerProvider } from "@opentelemetry/sdk-trace";
import { Broker, type Engine } from "@sluice/broker";
import { run } from "@sluice/broker/cli";
import { openTelemetry } from "@sluice/broker/otel";

/** Throws unless a handler runs in its publisher's trace, and a command reaches the broker. */
export async function operate(engine: Engine): Promise<string> {
  api.trace.setGlobalTracerProvider(new TracerProvider());
  api.context.setGlobalContextManager(new AsyncLocalStorageContextManager().enable());
  api.propagation.setGlobalPropagator(new W3CTraceContextPropagator());
  const errors: string[] = [];
  const broker = new Broker<{ mail: string }>({
    engine,
    telemetry: openTelemetry(api),
    onEvent: ({ type, description }) => type === "error" && errors.push(description),
  });
  const traces: (string | undefined)[] = [];
  const note = () => traces.push(api.trace.getActiveSpan()?.spanContext().traceId);
  broker.subscribe("mail", ({ deadLetter }) => note() && deadLetter("no"), { group: "mailers" });
  await api.trace.getTracer("check").startActiveSpan("request", () => {
    note();
    return broker.publish("mail", "hello");
  });
  await broker.drain();
  const codes = [await run(broker, ["letters"]), await run(broker, ["remove", "--all"])];
  const { deadLetters } = await broker.close();
  const outcome = [traces[0] !== undefined && traces[0] === traces[1], codes, deadLetters, errors];
  if (JSON.stringify(outcome) !== "[true,[0,0],0,[]]") throw new Error(`Got ${outcome}`);
  return "passed";
}
