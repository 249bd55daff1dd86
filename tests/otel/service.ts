// A web process or a worker on a shared file, traced by the SDK or by Deno. It runs until its input
// ends. Takes its role, the file, and for the SDK the collector's address.

// deno-lint-ignore-file no-import-prefix -- the package itself must not map OpenTelemetry
import { createServer } from "node:http";
import * as api from "npm:@opentelemetry/api@1.10.0";
import { Broker } from "@sluice/broker";
import { openTelemetry } from "@sluice/broker/otel";
import { sqlite } from "@sluice/broker/sqlite";

const [role, path, collector] = Deno.args;

async function startSdk() {
  const { PeriodicExportingMetricReader, register, SimpleSpanProcessor } = await import("./sdk.ts");
  const traces = await import("npm:@opentelemetry/exporter-trace-otlp-http@0.302.0");
  const metrics = await import("npm:@opentelemetry/exporter-metrics-otlp-http@0.302.0");
  return register(
    new SimpleSpanProcessor({
      exporter: new traces.OTLPTraceExporter({ url: `${collector}/v1/traces` }),
    }),
    new PeriodicExportingMetricReader({
      exporter: new metrics.OTLPMetricExporter({ url: `${collector}/v1/metrics` }),
      exportIntervalMillis: 200,
    }),
  );
}

await using _ = collector ? await startSdk() : undefined;
await using broker = new Broker({
  engine: sqlite(path, { shared: true }),
  telemetry: openTelemetry(api),
  onEvent: ({ type, description }) => type === "error" && console.error(description),
});
const tracer = api.trace.getTracer("service");
await broker.createGroup("mailers", "mail");

if (role === "worker") {
  broker.subscribe("mail", async ({ attempt }) => {
    await new Promise((resolve) => setImmediate(resolve));
    tracer.startSpan("smtp").end();
    if (attempt < 3) throw new Error("the server is busy");
  }, { group: "mailers", retry: { minTimeout: 1 } });
} else if (collector) {
  // The SDK has no span for a request unless the program makes one.
  const server = createServer((request, response) => {
    const parent = api.propagation.extract(api.ROOT_CONTEXT, request.headers);
    tracer.startActiveSpan("POST", { kind: api.SpanKind.SERVER }, parent, async (span) => {
      response.end((await broker.publish("mail", "hello")).id);
      span.end();
    });
  }).listen(0, "127.0.0.1", () => console.log(server.address().port)).unref();
} else {
  const options = { hostname: "127.0.0.1", port: 0, onListen: ({ port }) => console.log(port) };
  Deno.serve(options, async () => new Response((await broker.publish("mail", "hello")).id)).unref();
}
await new Response(Deno.stdin.readable).text();
