import { explain } from "../base/show.ts";
import { type Attributes, type Context, ERROR, type Histogram, type Span } from "./api.ts";
import { errorTypeOf } from "./attributes.ts";

/** A span that is under way, and whose duration is a metric too. */
export class Operation {
  readonly span: Span;
  /** The context in which the span is active. */
  readonly context: Context;
  readonly #duration: Histogram | undefined;
  readonly #start = performance.now();
  #labels: Attributes;

  constructor(span: Span, context: Context, duration: Histogram | undefined, labels: Attributes) {
    this.span = span;
    this.context = context;
    this.#duration = duration;
    this.#labels = labels;
  }

  /** The attributes that its metrics have too, and that therefore have few values. */
  get labels(): Attributes {
    return this.#labels;
  }

  label(labels: Attributes): void {
    this.#labels = { ...this.#labels, ...labels };
    this.span.setAttributes(labels);
  }

  fail(error: unknown): void {
    const message = error === undefined ? "No error was given" : explain(error);
    this.span.setStatus({ code: ERROR, message });
    this.label(errorTypeOf(error));
    if (error !== undefined) this.span.recordException(error instanceof Error ? error : message);
  }

  end(): void {
    this.span.end();
    this.#duration?.record((performance.now() - this.#start) / 1000, this.#labels, this.context);
  }
}
