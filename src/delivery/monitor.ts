import { nextTurn, SETTLED } from "../base/pace.ts";
import { type Cancel, Queue } from "../base/queue.ts";
import { show } from "../base/show.ts";
import { BACKGROUND_TIMERS, REAL_TIMERS, startTimer } from "../base/timer.ts";
import type { Blocker, Wait } from "../storage/engine.ts";
import { dataOf, type Entry, type Letter } from "../storage/entry.ts";
import { ConsoleLog } from "./console_log.ts";
import type { BrokerEvent, DeadLetter } from "./events.ts";

/** How long a subscription that a stall has named is left out of the next. */
const QUIET_MS = 60_000;
/** How often per `stallTimeout` a wait is looked at. */
const LOOKS = 4;
const MAX_NAMED = 5;

interface Watch {
  readonly wait: Wait;
  timer?: Cancel;
}

export function deadLetterOf({ entry, ...rest }: Letter): DeadLetter {
  return { message: dataOf(entry), ...rest };
}

/** Raises a broker's events, and watches its waits for stalls. */
export class Monitor {
  readonly #listener: (event: BrokerEvent) => unknown;
  /** Set if there is no `onEvent`. It is not told of retries and skips. */
  readonly #log: ConsoleLog | undefined;
  readonly #stallTimeout: number;
  /** Skips that have no event yet. Those of one burst share it. */
  readonly #skips = new Map<Blocker, number>();
  /** Most waits end within the turn, and so never get a timer. */
  readonly #untimed = new Queue<Watch>();
  #timing: Promise<void> | undefined;
  /** When each subscription was last named, oldest first. */
  readonly #named = new Map<string, number>();

  constructor(listener: ((event: BrokerEvent) => unknown) | undefined, stallTimeout: number) {
    this.#log = listener ? undefined : new ConsoleLog();
    this.#listener = listener ?? ((event) => this.#log!.print(event));
    this.#stallTimeout = stallTimeout;
  }

  /** The listener runs a microtask later, so it never sees the broker half way through a step. */
  #emit(event: BrokerEvent): void {
    SETTLED.then(() => this.#listener(event)).catch(() => {});
  }

  /** Has the console say how many events it has left out. */
  flush(): void {
    SETTLED.then(() => this.#log?.flush());
  }

  report(error: unknown, subscription?: string): void {
    if (subscription === undefined) {
      this.#emit({ type: "error", error, description: show(error) });
    } else {
      const description = `Subscription ${show(subscription)}: ${show(error)}`;
      this.#emit({ type: "error", error, subscription, description });
    }
  }

  retried(subscription: string, entry: Entry, delay: number): void {
    if (this.#log) return;
    const { offset, topic, spent, error } = entry;
    const description = `${show(subscription)} retries offset ${offset} of ${show(topic)} in ` +
      `${Math.round(delay)} ms, after attempt ${spent}: ${show(error)}`;
    this.#emit({ type: "retry", subscription, message: dataOf(entry), error, delay, description });
  }

  deadLettered(letter: Letter): void {
    const { entry, subscription, attempts, error } = letter;
    const description = `${show(subscription)} dead-lettered offset ${entry.offset} of ` +
      `${show(entry.topic)} after ${attempts} attempt(s): ${show(error)}`;
    this.#emit({ type: "dead-letter", letter: deadLetterOf(letter), description });
  }

  skipped(subscriber: Blocker, count: number): void {
    if (this.#log || count === 0) return;
    const earlier = this.#skips.get(subscriber) ?? 0;
    this.#skips.set(subscriber, earlier + count);
    if (earlier > 0) return;
    SETTLED.then(() => {
      const count = this.#skips.get(subscriber)!;
      const subscription = subscriber.name;
      const topic = subscriber.topic.name;
      const description = `${show(subscription)} skipped ${count} message(s) of ${show(topic)}`;
      this.#skips.delete(subscriber);
      this.#emit({ type: "skip", subscription, topic, count, description });
    });
  }

  /** Returns the sum of the losses. A name may come up more than once. */
  abandoned(losses: readonly [subscription: string, count: number][]): number {
    const count = losses.reduce((sum, [, lost]) => sum + lost, 0);
    if (count > 0) {
      const names = losses.filter(([, lost]) => lost > 0).map(([name]) => name);
      const subscriptions = [...new Set(names)];
      const description = `Abandoned ${count} unsettled message(s) of ${list(subscriptions, show)}`;
      this.#emit({ type: "abandoned", count, subscriptions, description });
    }
    return count;
  }

  /** Raises one stall if `wait` makes no progress for `stallTimeout` on the real clock. */
  watch(wait: Wait): Cancel {
    const watch: Watch = { wait };
    const place = this.#untimed.push(watch);
    this.#timing ??= nextTurn().then(() => {
      this.#timing = undefined;
      while (this.#untimed.size > 0) this.#look(this.#untimed.shift()!, Infinity, 0);
    });
    return {
      cancel(): void {
        place.cancel();
        watch.timer?.cancel();
      },
    };
  }

  /** `lowest` is the least backlog so far, and `idleLooks` how many looks have not lowered it. */
  #look(watch: Watch, lowest: number, idleLooks: number): void {
    const backlog = watch.wait.backlog();
    if (backlog < lowest) {
      lowest = backlog;
      idleLooks = 0;
    }
    const stalled = idleLooks >= LOOKS;
    if (stalled && this.#raise(watch.wait)) return;
    // A stall that is only waiting for its turn to be told is no reason to keep the process alive.
    const timers = stalled ? BACKGROUND_TIMERS : REAL_TIMERS;
    const again = () => this.#look(watch, lowest, idleLooks + 1);
    watch.timer = startTimer(this.#stallTimeout / LOOKS, again, timers);
  }

  /** Returns `false` if there is no one to name yet. */
  #raise(wait: Wait): boolean {
    const now = performance.now();
    for (const [name, at] of this.#named) {
      if (now - at < QUIET_MS) break;
      this.#named.delete(name);
    }
    const blockers: Blocker[] = [];
    for (const blocker of wait.blockers()) {
      if (this.#named.has(blocker.name)) continue;
      this.#named.set(blocker.name, now);
      blockers.push(blocker);
    }
    if (blockers.length === 0) return false;
    const topic = blockers[0]!.topic.name;
    const causes = list(blockers, (blocker) => `${show(blocker.name)} (${blocker.diagnose()})`);
    this.#emit({
      type: "stall",
      topic,
      subscriptions: blockers.map(({ name }) => name),
      description: `${wait.who} stuck for ${this.#stallTimeout} ms on ${show(topic)}, ` +
        `behind ${causes}`,
    });
    return true;
  }
}

function list<T>(items: readonly T[], describe: (item: T) => string): string {
  const more = items.length - MAX_NAMED;
  return items.slice(0, MAX_NAMED).map(describe).join(", ") + (more > 0 ? ` and ${more} more` : "");
}
