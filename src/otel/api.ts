// The part of `@opentelemetry/api` that Sluice uses. It is declared here so that the package has no
// dependency. Method syntax lets the real module, whose parameter types differ a little, fit it.

/** The module `@opentelemetry/api`, as `import * as api` gives it. */
export interface OpenTelemetryApi {
  /** @internal */
  readonly ROOT_CONTEXT: Context;
  /** @internal */
  readonly context: {
    active(): Context;
    with(context: Context, work: () => void): void;
  };
  /** @internal */
  readonly propagation: {
    inject(context: Context, carrier: object): void;
    extract(context: Context, carrier: object): Context;
  };
  /** @internal */
  readonly trace: {
    getTracer(name: string, version: string): Tracer;
    getSpan(context: Context): Span | undefined;
    setSpan(context: Context, span: Span): Context;
  };
  /** @internal */
  readonly metrics: { getMeter(name: string, version: string): Meter };
}

export type Attributes = Record<string, string | number | boolean>;

export interface Context {
  getValue(key: symbol): unknown;
  setValue(key: symbol, value: unknown): Context;
  deleteValue(key: symbol): Context;
}

export interface SpanContext {
  readonly traceId: string;
  readonly spanId: string;
  readonly traceFlags: number;
}

interface SpanOptions {
  kind: number;
  attributes: Attributes;
  links: { context: SpanContext }[];
}

export interface Tracer {
  startSpan(name: string, options: SpanOptions, parent: Context): Span;
}

export interface Span {
  spanContext(): SpanContext;
  setAttributes(attributes: Attributes): unknown;
  setStatus(status: { code: number; message: string }): unknown;
  recordException(exception: string | Error): void;
  end(): void;
}

interface MetricOptions {
  description: string;
  unit: string;
  advice?: { explicitBucketBoundaries: number[] };
}

export interface Counter {
  add(value: number, attributes: Attributes): void;
}

export interface Histogram {
  record(value: number, attributes: Attributes, context: Context): void;
}

export interface Observations {
  observe(gauge: object, value: number, attributes: Attributes): void;
}

export interface Meter {
  createCounter(name: string, options: MetricOptions): Counter;
  createHistogram(name: string, options: MetricOptions): Histogram;
  createObservableGauge(name: string, options: MetricOptions): object;
  addBatchObservableCallback(observe: (to: Observations) => Promise<void>, gauges: object[]): void;
  removeBatchObservableCallback(observe: (to: Observations) => Promise<void>, of: object[]): void;
}

// The values of the API's enums.
export const PRODUCER = 3;
export const CONSUMER = 4;
export const ERROR = 2;
