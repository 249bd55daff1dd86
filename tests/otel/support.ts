import { Broker } from "@sluice/broker";
import { jetstream } from "@sluice/broker/nats";
import { openTelemetry } from "@sluice/broker/otel";
import { sqlite } from "@sluice/broker/sqlite";
import { assertEquals } from "@std/assert";
import { connect, headers, startServer } from "../nats/server.ts";
import { tempDir } from "../support/process.ts";
import { NATS_SERVER } from "../support/programs.ts";
import { withinPatience } from "../support/waiting.ts";
import { api, MetricReader, register } from "./sdk.ts";

export { api };
export const ENGINES = ["memory", "sqlite", "shared sqlite", "nats"];

class Reader extends MetricReader {
  async onForceFlush() {}
  async onShutdown() {}
}

async function prepare(name, stack) {
  if (name === "memory") return {};
  if (name !== "nats") {
    const { path } = stack.use(tempDir());
    return { engine: sqlite(`${path}/store.db`, { shared: name !== "sqlite" }) };
  }
  const server = stack.use(await startServer());
  const connection = await connect({ servers: server.address });
  stack.defer(() => connection.close());
  return { engine: jetstream({ connection, headers }), server };
}

/** A test with the SDK registered, once for each of `engines`. It must take any error event. */
export function test(title, run, engines = ["memory"]) {
  for (const name of engines) {
    Deno.test(`${name}: otel: ${title}`, { ignore: name === "nats" && !NATS_SERVER }, async () => {
      await using stack = new AsyncDisposableStack();
      const { engine, server } = await prepare(name, stack);
      const [started, ended, errors] = [[], [], []];
      const reader = new Reader();
      const processor = {
        onStart: (span) => started.push(span),
        onEnd: (span) => ended.push(span),
        async forceFlush() {},
        async shutdown() {},
      };
      stack.use(register(processor, reader));
      await withinPatience(run({
        server,
        processor,
        started,
        errors,
        spans: (name) => ended.filter((span) => span.name === name),
        open(options = {}, given = api) {
          const onEvent = (event) => event.type === "error" && errors.push(event.description);
          const broker = new Broker({
            engine,
            telemetry: openTelemetry(given),
            onEvent,
            ...options,
          });
          return stack.adopt(broker, () => broker.close({ timeout: 0 }));
        },
        /** The data points of a metric whose attributes include `wanted`. */
        async points(name, wanted = {}) {
          const { resourceMetrics: { scopeMetrics }, errors } = await reader.collect();
          assertEquals(errors, []);
          const metric = scopeMetrics[0]?.metrics.find(({ descriptor }) =>
            descriptor.name === name
          );
          return (metric?.dataPoints ?? []).filter(({ attributes }) =>
            Object.entries(wanted).every(([key, value]) => attributes[key] === value)
          );
        },
      }));
      assertEquals(errors, []);
    });
  }
}

export const idOf = (span) => span.spanContext().spanId;
export const parentOf = (span) => span.parentSpanContext?.spanId;
export const outcomeOf = (span) => span.attributes["sluice.outcome"];

/** Runs `work` in a span of the user's, and returns that. */
export function inSpan(work) {
  return api.trace.getTracer("test").startActiveSpan("outer", async (span) => {
    await work();
    span.end();
    return span;
  });
}
