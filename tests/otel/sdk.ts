// The real OpenTelemetry SDK.

// deno-lint-ignore-file no-import-prefix -- the package itself must not map OpenTelemetry
import * as api from "npm:@opentelemetry/api@1.10.0";
import { AsyncLocalStorageContextManager } from "npm:@opentelemetry/context-async-hooks@3.1.2";
import {
  CompositePropagator,
  W3CBaggagePropagator,
  W3CTraceContextPropagator,
} from "npm:@opentelemetry/core@3.1.2";
import { MeterProvider } from "npm:@opentelemetry/sdk-metrics@3.1.2";
import { TracerProvider } from "npm:@opentelemetry/sdk-trace@3.1.2";

export { api };
export { MetricReader, PeriodicExportingMetricReader } from "npm:@opentelemetry/sdk-metrics@3.1.2";
export { SimpleSpanProcessor } from "npm:@opentelemetry/sdk-trace@3.1.2";

/** Registers it until disposed. */
export function register(processor, reader) {
  const providers = [
    new TracerProvider({ spanProcessors: [processor] }),
    new MeterProvider({ readers: [reader] }),
  ];
  const propagators = [new W3CTraceContextPropagator(), new W3CBaggagePropagator()];
  api.trace.setGlobalTracerProvider(providers[0]);
  api.metrics.setGlobalMeterProvider(providers[1]);
  api.context.setGlobalContextManager(new AsyncLocalStorageContextManager().enable());
  api.propagation.setGlobalPropagator(new CompositePropagator({ propagators }));
  return {
    async [Symbol.asyncDispose]() {
      for (const provider of providers) await provider.shutdown();
      for (const part of [api.trace, api.metrics, api.context, api.propagation]) part.disable();
    },
  };
}
