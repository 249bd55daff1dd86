import { nextTurn, SETTLED } from "../base/pace.ts";
import { type Cancel, Queue } from "../base/queue.ts";
import { show } from "../base/show.ts";
import { REAL_TIMERS, startTimer } from "../base/timer.ts";
import type { Wait } from "../storage/host.ts";
import type { BrokerEvent } from "./events.ts";

/** How long a subscription that a stall has named is left out of the next. */
const QUIET_MS = 60_000;
/** How often per `stallTimeout` a wait is looked at. */
const LOOKS = 4;
const MAX_NAMED = 5;

interface Watch {
  readonly wait: Wait;
  timer?: Cancel;
}

/** Raises a broker's events, and watches its waits for stalls. */
export class Monitor {
  /** Whether anyone would hear a `retry` or a `skip`. */
  readonly verbose: boolean;
  readonly #listener: (event: BrokerEvent) => unknown;
  readonly #stallTimeout: number;
  /** Most waits end within the turn, and so never get a timer. */
  readonly #untimed = new Queue<Watch>();
  #timing: Promise<void> | undefined;
  /** When each subscription was last named, oldest first. */
  readonly #named = new Map<string, number>();

  constructor(listener: ((event: BrokerEvent) => unknown) | undefined, stallTimeout: number) {
    this.verbose = listener !== undefined;
    this.#listener = listener ?? ((event) => console.warn("[sluice] %s", event.description));
    this.#stallTimeout = stallTimeout;
  }

  /** The listener runs a microtask later, so it never sees the broker half way through a step. */
  emit(event: BrokerEvent): void {
    SETTLED.then(() => this.#listener(event)).catch(() => {});
  }

  report(error: unknown, subscription?: string): void {
    this.emit(
      subscription === undefined ? { type: "error", error, description: show(error) } : {
        type: "error",
        error,
        subscription,
        description: `Subscription ${show(subscription)}: ${show(error)}`,
      },
    );
  }

  /** `losses` has a count for each subscription. Gives their sum. */
  abandoned(losses: ReadonlyMap<string, number>): number {
    const subscriptions = [...losses.keys()].filter((name) => losses.get(name)! > 0);
    const count = subscriptions.reduce((sum, name) => sum + losses.get(name)!, 0);
    if (count > 0) {
      const description = `Abandoned ${count} unsettled message(s) of ${list(subscriptions, show)}`;
      this.emit({ type: "abandoned", count, subscriptions, description });
    }
    return count;
  }

  /** Raises one stall if `wait` makes no progress for `stallTimeout` on the real clock. */
  watch(wait: Wait): Cancel {
    const watch: Watch = { wait };
    const place = this.#untimed.push(watch);
    this.#timing ??= nextTurn().then(() => {
      this.#timing = undefined;
      for (let next; (next = this.#untimed.shift());) this.#look(next, Infinity, 0);
    });
    return { cancel: () => (place.cancel(), watch.timer?.cancel()) };
  }

  #look(watch: Watch, lowest: number, idleLooks: number): void {
    const backlog = watch.wait.backlog();
    if (backlog < lowest) [lowest, idleLooks] = [backlog, 0];
    if (idleLooks >= LOOKS && this.#raise(watch.wait)) return;
    const again = () => this.#look(watch, lowest, idleLooks + 1);
    watch.timer = startTimer(this.#stallTimeout / LOOKS, again, REAL_TIMERS);
  }

  /** Gives `false` if there is no one to name yet. */
  #raise(wait: Wait): boolean {
    const now = performance.now();
    for (const [name, at] of this.#named) {
      if (now - at < QUIET_MS) break;
      this.#named.delete(name);
    }
    const blockers = [
      ...new Map(wait.blockers().map((blocker) => [blocker.name, blocker])).values(),
    ].filter(({ name }) => !this.#named.has(name));
    if (blockers.length === 0) return false;
    for (const { name } of blockers) this.#named.set(name, now);
    const topic = blockers[0]!.topic.name;
    const causes = list(blockers, (blocker) => `${show(blocker.name)} (${blocker.diagnose()})`);
    this.emit({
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
