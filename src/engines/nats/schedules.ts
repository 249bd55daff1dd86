// What the schedules of one broker's topics share: the order of its calls, and news from the others.
//
// A broker that schedules a message tells all others its topic and time. That can be missed, so they
// also look for themselves, after reconnecting and twice a minute.

import { type Cancel, Queue } from "../../base/queue.ts";
import { realNow, startBackgroundTimer } from "./clock.ts";
import { mapFew } from "./consumers.ts";
import type { NatsContext } from "./context.ts";
import { Unanswered } from "./errors.ts";
import type { NatsSchedule } from "./schedule.ts";
import { ScheduledMessages } from "./scheduled.ts";

/** The most calls that run side by side. */
const ROUND = 256;
/** Until anything has been scheduled under the prefix, this is how often a broker asks. */
const POLL_MS = 1000;
const RECHECK_MS = 30_000;

interface Call {
  /** Calls with the same key run one after the other. */
  readonly key: string;
  readonly adds: boolean;
  /** `room` is whether `maxScheduled` allows one more. It never rejects. */
  run(room: boolean): Promise<void>;
  reject(error: unknown): void;
}

export class Schedules {
  readonly messages: ScheduledMessages;
  readonly #context: NatsContext;
  readonly #subject: string;
  readonly #calls = new Queue<Call>();
  #calling = false;
  /** Those that are taken up, by their topics' tokens. */
  readonly #watched = new Map<string, NatsSchedule>();
  #listening: Promise<boolean> | undefined;
  #timer: Cancel | undefined;
  #checked = { at: 0, session: undefined as string | undefined };

  constructor(context: NatsContext) {
    this.#context = context;
    this.#subject = `${context.prefix}.due`;
    this.messages = new ScheduledMessages(context.api, context.prefix, context.replicas);
  }

  // Calls.

  call<T>(
    token: string,
    id: string,
    adds: boolean,
    work: (room: boolean) => Promise<T>,
  ): Promise<T> {
    const { promise, resolve, reject } = Promise.withResolvers<T>();
    const run = (room: boolean) =>
      work(room).then(resolve, (error) => {
        reject(error);
        if (error instanceof Unanswered) this.giveUp(error);
      });
    this.#calls.push({ key: `${token} ${id}`, adds, run, reject });
    if (!this.#calling) this.#runCalls();
    return this.#context.scheduler.inOrder(`schedule ${token}`, () => promise);
  }

  /** Resolves once the calls so far on a topic have ended, if there are any. */
  calls(token: string): Promise<unknown> | undefined {
    return this.#context.scheduler.latest(`schedule ${token}`);
  }

  /** Rejects the calls that have yet to begin, rather than have each wait for the server anew. */
  giveUp(error: unknown): void {
    while (this.#calls.size > 0) this.#calls.shift()!.reject(error);
  }

  async #runCalls(): Promise<void> {
    this.#calling = true;
    while (this.#calls.size > 0) {
      const { adds } = this.#calls.first!.value;
      const total = adds ? await this.messages.timers.total(true).catch((e) => this.giveUp(e)) : 0;
      const keys = new Set<string>();
      const running: Promise<void>[] = [];
      const free = this.#context.host.maxScheduled - (total ?? 0);
      while (this.#calls.size > 0 && keys.size < ROUND) {
        const call = this.#calls.first!.value;
        // Some of this round may only replace others, so one that seems not to fit waits for the next.
        if (keys.has(call.key) || call.adds !== adds || (adds && free > 0 && keys.size >= free)) {
          break;
        }
        keys.add(call.key);
        running.push(this.#calls.shift()!.run(free > 0));
      }
      await Promise.all(running);
    }
    this.#calling = false;
  }

  // News.

  announce(token: string, at: number): void {
    this.#watched.get(token)?.heard(at);
    this.#context.link.publish(this.#subject, `${token} ${at}`);
  }

  watch(token: string, schedule: NatsSchedule): void {
    this.#watched.set(token, schedule);
    this.#timer ??= startBackgroundTimer(POLL_MS, () => this.#poll());
  }

  unwatch(token: string, schedule: NatsSchedule): void {
    if (this.#watched.get(token) === schedule) this.#watched.delete(token);
    if (this.#watched.size > 0) return;
    this.#timer?.cancel();
    this.#timer = undefined;
  }

  /** Resolves with whether anything has ever been scheduled. If so, it hears the news from then on. */
  listen(): Promise<boolean> {
    if (this.#listening) return this.#listening;
    const listening = this.#listening = this.#subscribe();
    const retry = () => this.#listening = undefined;
    listening.then((listens) => listens || retry(), retry);
    return listening;
  }

  async #subscribe(): Promise<boolean> {
    const { link } = this.#context;
    await this.messages.timers.total();
    if (!this.messages.timers.exists) return false;
    link.subscribe(this.#subject, ({ data }) => {
      const [token, at] = new TextDecoder().decode(data).split(" ");
      if (Number(at) >= 0) this.#watched.get(token!)?.heard(Number(at));
    });
    this.#checked = { at: realNow(), session: link.session };
    return true;
  }

  async #poll(): Promise<void> {
    const { session, closedError } = this.#context.link;
    if (closedError) return;
    const timer = this.#timer;
    if (await this.listen().catch(() => false)) {
      const all = session !== this.#checked.session || realNow() - this.#checked.at > RECHECK_MS;
      if (all) this.#checked = { at: realNow(), session };
      const schedules = [...this.#watched.values()].filter(({ unsure }) => all || unsure);
      await mapFew(schedules, (schedule) => schedule.look());
    }
    if (this.#timer === timer) this.#timer = startBackgroundTimer(POLL_MS, () => this.#poll());
  }
}
