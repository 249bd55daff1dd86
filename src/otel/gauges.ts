// Lag, age and dead letters are read from the broker whenever the SDK collects.

import { BACKGROUND_TIMERS, startTimer } from "../base/timer.ts";
import type { Observed } from "../delivery/telemetry.ts";
import type { Backlog } from "../storage/engine.ts";
import type { Meter, Observations } from "./api.ts";
import { SUBSCRIPTION, SYSTEM, TOPIC } from "./attributes.ts";

/** Deno exports no metric of the process until every gauge has answered. */
const PATIENCE_MS = 2000;

type Reading = [deadLetters: number, backlogs: Backlog[]];

export class Gauges {
  readonly #meter: Meter;
  readonly #broker: Observed;
  readonly #onError: (error: unknown) => void;
  readonly #gauges: [lag: object, age: object, deadLetters: object];
  /** Set while one is under way, so that they do not pile up behind a server that is silent. */
  #reading: Promise<Reading> | undefined;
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
    const late = Promise.withResolvers<void>();
    const timer = startTimer(PATIENCE_MS, late.resolve, BACKGROUND_TIMERS);
    try {
      this.#reading ??= Promise.all([this.#broker.deadLetters(), this.#broker.backlogs()])
        .finally(() => this.#reading = undefined);
      const reading = await Promise.race([this.#reading, late.promise]);
      if (reading) this.#observe(to, reading);
    } catch (error) {
      if (!this.#closed) this.#onError(error);
    } finally {
      timer.cancel();
    }
  };

  #observe(to: Observations, [deadLetters, backlogs]: Reading): void {
    const [lagGauge, ageGauge, letterGauge] = this.#gauges;
    const now = Date.now();
    to.observe(letterGauge, deadLetters, SYSTEM);
    // The subscriptions of a topic that have no name share a series, which shows the worst of them.
    const series = Map.groupBy(backlogs, (one) => `${one.topic}\n${one.subscription ?? ""}`);
    for (const same of series.values()) {
      const { topic, subscription } = same[0]!;
      const labels = {
        ...SYSTEM,
        [TOPIC]: topic,
        ...subscription && { [SUBSCRIPTION]: subscription },
      };
      const oldest = same.reduce((least, { oldestAt }) => Math.min(least, oldestAt ?? now), now);
      to.observe(lagGauge, same.reduce((most, { lag }) => Math.max(most, lag), 0), labels);
      to.observe(ageGauge, (now - oldest) / 1000, labels);
    }
  }

  close(): void {
    this.#closed = true;
    this.#meter.removeBatchObservableCallback(this.#collect, [...this.#gauges]);
  }
}
