// The command line on a large file, and what telemetry costs.

import { fileURLToPath } from "node:url";
import * as api from "@opentelemetry/api";
import { AsyncLocalStorageContextManager } from "@opentelemetry/context-async-hooks";
import { W3CTraceContextPropagator } from "@opentelemetry/core";
import { MeterProvider, PeriodicExportingMetricReader } from "@opentelemetry/sdk-metrics";
import { AggregationTemporality, InMemoryMetricExporter } from "@opentelemetry/sdk-metrics";
import { TracerProvider } from "@opentelemetry/sdk-trace";
import { Broker, type Telemetry } from "@sluice/broker";
import { openTelemetry } from "@sluice/broker/otel";
import { sqlite } from "@sluice/broker/sqlite";
import { flags, scaled } from "../flags.ts";
import type { Figure, Payload, Row } from "../row.ts";
import { expect, payloads, rate, stopwatch, temporaryFolder } from "../row.ts";

const BACKLOG = flags.quick ? 500_000 : 5_000_000;
const FAILED = 10_000;
const CLI = fileURLToPath(import.meta.resolve("@sluice/broker/cli"));

/** Returns the path of a file with the backlog, and with as many retries as dead letters. */
async function largeFile(): Promise<string> {
  const path = `${temporaryFolder()}/bench.db`;
  const broker = new Broker<{ t: Payload; failing: Payload }>({
    engine: sqlite(path, { sync: "normal" }),
    defaults: { capacity: Infinity, retention: { messages: Infinity } },
    onEvent(): void {},
  });
  await broker.createGroup("g", "t");
  await broker.publishAll("t", payloads(BACKLOG));
  const failing = broker.subscribe("failing", { group: "failing", order: "none" });
  await broker.publishAll("failing", payloads(2 * FAILED));
  for (let n = 0; n < FAILED; n++) {
    (await failing.receive())!.deadLetter(new Error("refused"));
    (await failing.receive())!.nack(new Error("busy"), { delay: 3_600_000 });
  }
  await broker.close({ drain: false });
  return path;
}

/** Milliseconds for each command as a process, until it has ended after its first output. */
async function commands(): Promise<Figure[]> {
  const path = await largeFile();
  const time = async (...args: string[]): Promise<Figure> => {
    const lap = stopwatch();
    const child = new Deno.Command(Deno.execPath(), {
      args: ["run", "-RW", CLI, path, ...args],
      stdout: "piped",
    }).spawn();
    for await (const _ of child.stdout) break;
    expect((await child.status).code, 0);
    return [args[0]!, lap()];
  };
  await time("--help"); // Deno compiles it once.
  return [
    await time("--help"),
    await time("stats"),
    await time("pending"),
    await time("letters"),
    await time("tail", "t", "--from", String(BACKLOG / 2)),
    await time("seek", "g", "1s"),
    await time("backup", `${path}.copy`),
  ];
}

/** Microseconds from a publish to its handler's return, in memory. */
async function costWith(telemetry: Telemetry | undefined): Promise<number> {
  return 1e6 / await rate(scaled(200_000), (count) => async () => {
    await using broker = new Broker<{ t: Payload }>({ telemetry });
    let next = 0;
    broker.subscribe("t", ({ payload }) => expect(payload.n, next++), { group: "g" });
    for (const payload of payloads(count)) await broker.publish("t", payload);
    await broker.drain();
    expect(next, count);
  });
}

/** It records every span and exports none. */
function registerSdk(): void {
  const exporter = new InMemoryMetricExporter(AggregationTemporality.CUMULATIVE);
  const readers = [new PeriodicExportingMetricReader({ exporter })];
  api.trace.setGlobalTracerProvider(new TracerProvider());
  api.metrics.setGlobalMeterProvider(new MeterProvider({ readers }));
  api.context.setGlobalContextManager(new AsyncLocalStorageContextManager().enable());
  api.propagation.setGlobalPropagator(new W3CTraceContextPropagator());
}

export const rows: Row[] = [
  {
    work: `Commands on a file of ${BACKLOG / 1e6} M messages`,
    unit: "ms",
    ours: { Sluice: commands },
    rounds: 1,
  },
  {
    work: "A message to a handler",
    unit: "µs",
    rounds: 3,
    ours: {
      "no telemetry": () => costWith(undefined),
      "no SDK": () => costWith(openTelemetry(api)),
      "the SDK"(): Promise<number> {
        registerSdk();
        return costWith(openTelemetry(api));
      },
    },
  },
];
