// A broker's calls of `schedule` and `unschedule`. They run in rounds, which bounds the requests that
// are under way, keeps the calls on one id in order, and lets a round share one count of the timers.

import { cannot } from "../../../base/check.ts";
import { Place, Queue } from "../../../base/queue.ts";
import type { Scheduled } from "../../../storage/entry.ts";
import { tooManyScheduled } from "../../../storage/errors.ts";
import type { NatsContext } from "../context.ts";
import { Unanswered } from "../errors.ts";
import type { NatsTopic } from "../topic.ts";

/** The most calls that run side by side. */
const ROUND = 256;

interface Call {
  /** Its topic and id. */
  readonly key: string;
  /** Whether it schedules. Near `maxScheduled`, the calls of a round all do, or all cancel. */
  readonly adds: boolean;
  /** Never rejects. */
  run(belowMax: boolean): Promise<void>;
  reject(error: unknown): void;
}

export class ScheduleCalls {
  readonly #context: NatsContext;
  readonly #queue = new Queue<Call>();
  #running = false;

  constructor(context: NatsContext) {
    this.#context = context;
  }

  /** The entry must be encoded. */
  add(topic: NatsTopic, { id, at, entry }: Scheduled): Promise<void> {
    const { scheduled, host: { maxScheduled } } = this.#context;
    const { name, stream: { token } } = topic;
    const opened = topic.opened();
    opened.catch(() => {}); // It is awaited only after earlier calls.
    return this.#enqueue(token, id, true, async (belowMax) => {
      await opened;
      // If the server allows no stream for keys, it is this call that has to fail.
      if (entry.idempotencyKey !== undefined) await topic.keys.records.open();
      if (!belowMax && !await this.#replaces(token, id)) {
        throw tooManyScheduled(name, maxScheduled);
      }
      try {
        await scheduled.add(token, id, at, entry);
      } catch (cause) {
        if (!(cause instanceof Unanswered)) throw cause;
        this.#giveUp(cause);
        const message = `${cannot("schedule for", name)}: ${cause.message}`;
        throw new Error(`${message}. It may still have been stored`, { cause });
      }
      this.#context.notices.announce(token, at);
    });
  }

  async #replaces(token: string, id: string): Promise<boolean> {
    for await (const { at } of this.#context.scheduled.withId(token, id)) {
      if (at > Date.now()) return true;
    }
    return false;
  }

  /** Resolves with the earliest due time among the messages that it has cancelled, or `Infinity`. */
  cancel(token: string, id: string): Promise<number> {
    const { scheduled } = this.#context;
    const cancelling = this.#enqueue(token, id, false, async () => {
      let earliest = Infinity;
      for await (const message of scheduled.withId(token, id)) {
        if (await scheduled.cancel(token, message)) earliest = Math.min(earliest, message.at);
      }
      return earliest;
    });
    return this.#context.scheduler.inOrder(`unschedule ${token}`, () => cancelling);
  }

  /** Resolves once the calls so far on a topic have ended, if there are any. */
  latest(token: string): Promise<unknown> | undefined {
    return this.#context.scheduler.latest(`schedule ${token}`);
  }

  /** The same for the calls of `unschedule` alone. */
  latestCancel(token: string): Promise<unknown> | undefined {
    return this.#context.scheduler.latest(`unschedule ${token}`);
  }

  #enqueue<T>(
    token: string,
    id: string,
    adds: boolean,
    work: (belowMax: boolean) => Promise<T>,
  ): Promise<T> {
    const { promise, resolve, reject } = Promise.withResolvers<T>();
    const fail = (error: unknown) => {
      reject(error);
      if (error instanceof Unanswered) this.#giveUp(error);
    };
    const run = (belowMax: boolean) => work(belowMax).then(resolve, fail);
    this.#queue.push({ key: `${token} ${id}`, adds, run, reject });
    if (!this.#running) this.#run();
    return this.#context.scheduler.inOrder(`schedule ${token}`, () => promise);
  }

  /** Rejects the calls that have yet to begin, rather than have each wait for the server anew. */
  #giveUp(error: unknown): void {
    while (this.#queue.size > 0) this.#queue.shift()!.reject(error);
  }

  async #run(): Promise<void> {
    this.#running = true;
    while (this.#queue.size > 0) await this.#runRound().catch((error) => this.#giveUp(error));
    this.#running = false;
  }

  async #runRound(): Promise<void> {
    const { scheduled, host } = this.#context;
    const { adds } = this.#queue.first!.value;
    const free = host.maxScheduled - await scheduled.timers.total(adds);
    const mixes = free >= ROUND;
    // Some may only replace others, so one that seems not to fit waits for the next round's count.
    const size = adds && free > 0 ? Math.min(free, ROUND) : ROUND;
    const round = new Map<string, Promise<void>>();
    /** Those whose id has a call in this round. */
    const later: Call[] = [];
    while (this.#queue.size > 0 && round.size + later.length < size) {
      const call = this.#queue.first!.value;
      if (!mixes && (round.has(call.key) || call.adds !== adds)) break;
      this.#queue.shift();
      if (round.has(call.key)) later.push(call);
      else round.set(call.key, call.run(free > 0));
    }
    for (const call of later.reverse()) this.#queue.prepend(new Place(call));
    await Promise.all(round.values());
  }
}
