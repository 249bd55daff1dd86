// One broker's tracer and instruments, and the guard that keeps their failures from the broker.

import { VERSION } from "../base/copies.ts";
import { explain } from "../base/show.ts";
import type { Observed } from "../delivery/telemetry.ts";
import {
  type Attributes,
  CONSUMER,
  type Context,
  type Counter,
  type Histogram,
  type OpenTelemetryApi,
  PRODUCER,
  type SpanContext,
  type Tracer,
} from "./api.ts";
import { TOPIC } from "./attributes.ts";
import { Gauges } from "./gauges.ts";
import { Operation } from "./operation.ts";

const SCOPE = "@sluice/broker";
/** In seconds, as the conventions advise. */
const BUCKETS = [0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10];

interface Metrics {
  readonly count: Counter;
  readonly duration: Histogram;
}

interface Start {
  readonly parent: Context;
  readonly links: SpanContext[];
  /** For the span and its metrics. */
  readonly labels: Attributes;
  /** For the span alone. */
  readonly details?: Attributes;
}

export class Signals {
  readonly api: OpenTelemetryApi;
  readonly #broker: Observed;
  // Each is unset if making it failed.
  readonly #tracer: Tracer | undefined;
  readonly #metrics: Record<"send" | "process", Metrics> | undefined;
  readonly #gauges: Gauges | undefined;
  #failed = false;

  constructor(api: OpenTelemetryApi, broker: Observed) {
    this.api = api;
    this.#broker = broker;
    this.#tracer = this.guard(() => api.trace.getTracer(SCOPE, VERSION));
    const meter = this.guard(() => api.metrics.getMeter(SCOPE, VERSION));
    if (meter === undefined) return;
    const counter = (name: string, description: string) =>
      meter.createCounter(name, { description, unit: "{message}" });
    const advice = { explicitBucketBoundaries: BUCKETS };
    const histogram = (name: string, description: string) =>
      meter.createHistogram(name, { description, unit: "s", advice });
    this.#metrics = this.guard(() => ({
      send: {
        count: counter("messaging.client.sent.messages", "Messages published or scheduled."),
        duration: histogram("messaging.client.operation.duration", "The time that a send takes."),
      },
      process: {
        count: counter("messaging.client.consumed.messages", "Messages handed over."),
        duration: histogram("messaging.process.duration", "The time from hand-over to verdict."),
      },
    }));
    this.#gauges = this.guard(() => new Gauges(meter, broker, (error) => this.#report(error)));
  }

  /** Returns `undefined` if `work` throws. */
  guard<T>(work: () => T): T | undefined {
    try {
      return work();
    } catch (error) {
      this.#report(error);
    }
  }

  /** Only once, since it is likely to fail again for every message. */
  #report(cause: unknown): void {
    if (this.#failed) return;
    this.#failed = true;
    const message = `Telemetry has failed, and later failures are not reported: ${explain(cause)}`;
    this.#broker.report(new Error(message, { cause }));
  }

  start(name: "send" | "process", { parent, links, labels, details }: Start): Operation {
    const span = this.#tracer!.startSpan(`${name} ${labels[TOPIC]}`, {
      kind: name === "send" ? PRODUCER : CONSUMER,
      attributes: { ...labels, ...details },
      links: links.map((context) => ({ context })),
    }, parent);
    const context = this.api.trace.setSpan(parent, span);
    return new Operation(span, context, this.#metrics?.[name].duration, labels);
  }

  count(name: "send" | "process", messages: number, labels: Attributes): void {
    this.guard(() => this.#metrics?.[name].count.add(messages, labels));
  }

  /** The span whose context a message has in its headers, if any. */
  senderOf(headers: object): SpanContext[] {
    const { propagation, trace, ROOT_CONTEXT } = this.api;
    const span = trace.getSpan(propagation.extract(ROOT_CONTEXT, headers));
    return span ? [span.spanContext()] : [];
  }

  close(): void {
    this.guard(() => this.#gauges?.close());
  }
}
