import { RESOLVED } from "../base/pace.ts";
import { explain, list, show } from "../base/show.ts";
import type { Blocker } from "../storage/engine.ts";
import { dataOf, type Entry, type Letter } from "../storage/entry.ts";
import { ConsoleLog } from "./console_log.ts";
import { type BrokerEvent, deadLetterOf } from "./events.ts";

/** Raises a broker's events. */
export class Monitor {
  readonly #listener: (event: BrokerEvent) => unknown;
  /** Set if there is no `onEvent`. It is not told of retries and skips. */
  readonly #log: ConsoleLog | undefined;
  /** Skips that have no event yet. Those of one burst share it. */
  readonly #skips = new Map<Blocker, number>();

  constructor(listener: ((event: BrokerEvent) => unknown) | undefined) {
    this.#log = listener ? undefined : new ConsoleLog();
    this.#listener = listener ?? ((event) => this.#log!.print(event));
  }

  /**
   * The listener runs a microtask later, so it never sees the broker half way through a step. If it
   * throws there is no one left to tell.
   */
  #emit(event: BrokerEvent): void {
    RESOLVED.then(() => this.#listener(event)).catch(() => {});
  }

  /** Whether there is an `onEvent`. */
  get listening(): boolean {
    return this.#log === undefined;
  }

  /** Has the console say how many events it has left out. */
  printCounts(): void {
    RESOLVED.then(() => this.#log?.printCounts());
  }

  report(error: unknown, subscription?: string): void {
    if (subscription === undefined) {
      this.#emit({ type: "error", error, description: explain(error) });
    } else {
      const description = `Subscription ${show(subscription)}: ${explain(error)}`;
      this.#emit({ type: "error", error, subscription, description });
    }
  }

  retried(subscription: string, entry: Entry, attempt: number, delay: number): void {
    const { offset, topic, error } = entry;
    const description = `${show(subscription)} retries offset ${offset} of ${show(topic)} in ` +
      `${Math.round(delay)} ms, after attempt ${attempt}: ${explain(error)}`;
    this.#emit({ type: "retry", subscription, message: dataOf(entry), error, delay, description });
  }

  deadLettered(letter: Letter): void {
    const { entry, subscription, attempts, error } = letter;
    const description = `${show(subscription)} dead-lettered offset ${entry.offset} of ` +
      `${show(entry.topic)} after ${attempts} attempt(s): ${explain(error)}`;
    this.#emit({ type: "dead-letter", letter: deadLetterOf(letter), description });
  }

  skipped(subscriber: Blocker, count: number): void {
    if (!this.listening || count === 0) return;
    const earlier = this.#skips.get(subscriber) ?? 0;
    this.#skips.set(subscriber, earlier + count);
    if (earlier > 0) return;
    RESOLVED.then(() => {
      const count = this.#skips.get(subscriber)!;
      const subscription = subscriber.name;
      const topic = subscriber.topic.name;
      const description = `${show(subscription)} skipped ${count} message(s) of ${show(topic)}`;
      this.#skips.delete(subscriber);
      this.#emit({ type: "skip", subscription, topic, count, description });
    });
  }

  /** Returns the sum of the losses. A name may come up more than once. */
  abandoned(losses: readonly [subscription: string, count: number][], scheduled = 0): number {
    const unsettled = losses.reduce((sum, [, lost]) => sum + lost, 0);
    const count = unsettled + scheduled;
    if (count > 0) {
      const names = losses.filter(([, lost]) => lost > 0).map(([name]) => name);
      const subscriptions = [...new Set(names)];
      const description = "Abandoned " + [
        unsettled && `${unsettled} unsettled message(s) of ${list(subscriptions, show)}`,
        scheduled && `${scheduled} scheduled message(s)`,
      ].filter(Boolean).join(", and ");
      this.#emit({ type: "abandoned", count, subscriptions, description });
    }
    return count;
  }

  /** `what` is the start of the description. There is at least one blocker. */
  stalled(what: string, blockers: readonly Blocker[]): void {
    const topic = blockers[0]!.topic.name;
    const subscriptions = blockers.map(({ name }) => name);
    const causes = list(blockers, (blocker) => `${show(blocker.name)} (${blocker.diagnose()})`);
    const description = `${what} on ${show(topic)}, behind ${causes}`;
    this.#emit({ type: "stall", topic, subscriptions, description });
  }
}
