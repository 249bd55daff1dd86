// Lag, age and dead letters are read from the broker whenever the SDK collects.
//
// The SDK goes on exporting the last value of a series that is no longer observed. So every collection
// observes something, even without a new reading, and a series that has gone ends with a 0.

import { BACKGROUND_TIMERS, startTimer } from "../base/timer.ts";
import type { Observed } from "../delivery/telemetry.ts";
import type { Backlog } from "../storage/engine.ts";
import type { Attributes, Meter, Observations } from "./api.ts";
import { SUBSCRIPTION, SYSTEM, TOPIC } from "./attributes.ts";

/** Deno exports no metric of the process until every gauge has answered. */
const PATIENCE_MS = 2000;

interface Series {
  readonly labels: Attributes;
  readonly lag: number;
  /** In milliseconds. */
  readonly age: number;
}

export class Gauges {
  readonly #meter: Meter;
  readonly #broker: Observed;
  readonly #onError: (error: unknown) => void;
  readonly #gauges: [lag: object, age: object, deadLetters: object];
  /** The last reading that has finished. */
  #series = new Map<string, Series>();
  #deadLetters: number | undefined;
  /** The series of the last collection. */
  #observed = this.#series;
  /** Set while one is under way, so that they do not pile up behind a server that is silent. */
  #reading: Promise<void> | undefined;
  /** Since when it has tried to get a newer reading. */
  #blindSince: number | undefined;
  #closed = false;

  constructor(meter: Meter, broker: Observed, onError: (error: unknown) => void) {
    const gauge = (name: string, unit: string, description: string) =>
      meter.createObservableGauge(name, { unit, description });
    this.#meter = meter;
    this.#broker = broker;
    this.#onError = onError;
    this.#gauges = [
      gauge("sluice.subscription.lag", "{message}", "Messages that are not settled."),
      gauge("sluice.subscription.oldest_age", "s", "The age of the oldest that is not settled."),
      gauge("sluice.dead_letters", "{message}", "Dead letters that are held."),
    ];
    meter.addBatchObservableCallback(this.#collect, [...this.#gauges]);
  }

  /** It never rejects, which under Deno would end the process. */
  readonly #collect = async (to: Observations): Promise<void> => {
    try {
      if (!this.#closed) await this.#awaitReading();
      if (this.#closed) this.#observeLast(to);
      else this.#observe(to);
    } catch (error) {
      this.#onError(error);
    }
  };

  async #awaitReading(): Promise<void> {
    const late = Promise.withResolvers<void>();
    const timer = startTimer(PATIENCE_MS, late.resolve, BACKGROUND_TIMERS);
    this.#reading ??= this.#read().finally(() => this.#reading = undefined);
    await Promise.race([this.#reading, late.promise]);
    timer.cancel();
  }

  async #read(): Promise<void> {
    const broker = this.#broker;
    this.#blindSince ??= Date.now();
    try {
      const [deadLetters, backlogs] = await Promise.all([broker.deadLetters(), broker.backlogs()]);
      this.#deadLetters = deadLetters;
      this.#series = seriesOf(backlogs, Date.now());
      this.#blindSince = undefined;
    } catch (cause) {
      if (!this.#closed) this.#onError(cause);
    }
  }

  #observe(to: Observations): void {
    const [lagGauge, ageGauge, letterGauge] = this.#gauges;
    // While nothing is known, a message may be waiting. So an alert on age also catches an outage.
    const blind = this.#blindSince === undefined ? 0 : Date.now() - this.#blindSince;
    for (const [key, { labels }] of this.#observed) {
      if (this.#series.has(key)) continue;
      to.observe(lagGauge, 0, labels);
      to.observe(ageGauge, 0, labels);
    }
    this.#observed = this.#series;
    // The worst comes last, since series past the SDK's limit share one, which keeps the last value.
    const all = [...this.#series.values()];
    for (const { lag, labels } of all.sort((a, b) => a.lag - b.lag)) {
      to.observe(lagGauge, lag, labels);
    }
    for (const { age, labels } of all.sort((a, b) => a.age - b.age)) {
      to.observe(ageGauge, (age + blind) / 1000, labels);
    }
    if (this.#deadLetters !== undefined) to.observe(letterGauge, this.#deadLetters, SYSTEM);
  }

  #observeLast(to: Observations): void {
    this.#series = new Map();
    this.#deadLetters &&= 0;
    this.#observe(to);
    this.#meter.removeBatchObservableCallback(this.#collect, [...this.#gauges]);
  }

  close(): void {
    this.#closed = true;
    // If any was observed, the next collection removes the callback.
    if (this.#deadLetters !== undefined) return;
    this.#meter.removeBatchObservableCallback(this.#collect, [...this.#gauges]);
  }
}

/** The subscriptions of a topic that have no name share a series, which shows the worst of them. */
function seriesOf(backlogs: Backlog[], now: number): Map<string, Series> {
  const series = new Map<string, Series>();
  for (const { topic, subscription, lag, oldestAt } of backlogs) {
    const key = `${topic}\n${subscription ?? ""}`;
    const worst = series.get(key) ?? { lag: 0, age: 0 };
    series.set(key, {
      labels: { ...SYSTEM, [TOPIC]: topic, ...subscription && { [SUBSCRIPTION]: subscription } },
      lag: Math.max(worst.lag, lag),
      age: Math.max(worst.age, now - (oldestAt ?? now)),
    });
  }
  return series;
}
