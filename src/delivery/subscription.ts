// The objects that `subscribe` returns. They check arguments and make promises; the state
// is the member's.

import { cannot, checkOptions, DELAY, ONLY_SIGNAL, type Rules } from "../base/check.ts";
import { pace, SETTLED } from "../base/pace.ts";
import { integer } from "../base/rules.ts";
import { startTimer } from "../base/timer.ts";
import { CASE, type Case, waitOn } from "../channel/case.ts";
import type { WaitOptions } from "../channel/channel.ts";
import { Loop } from "./loop.ts";
import { Mark } from "./mark.ts";
import type { Member, Outcome } from "./member.ts";
import type { Reader } from "./reader.ts";
import type * as Public from "./types.ts";
import { Worker } from "./worker.ts";

const BATCH_OPTIONS: Rules = {
  size: integer(1, Number.MAX_SAFE_INTEGER),
  linger: DELAY,
};

/** These promises reject for whoever asks, but no one has to. */
function handled<T>(promise: Promise<T>): Promise<T> {
  promise.catch(() => {});
  return promise;
}

export class SubscriptionHandle implements Public.SubscriptionHandle {
  readonly name: string;
  readonly #member: Member;
  #ready: Promise<void> | undefined;
  #finished: Promise<{ unread: number }> | undefined;

  constructor(member: Member) {
    this.name = member.name;
    this.#member = member;
  }

  get ready(): Promise<void> {
    const member = this.#member;
    return this.#ready ??= handled((member.registering ?? SETTLED).then(() => {
      if (!member.registered && member.failure) throw member.failure.error;
    }));
  }

  get finished(): Promise<{ unread: number }> {
    const member = this.#member;
    return this.#finished ??= handled(
      new Promise((resolve, reject) => {
        const settle = (end: Outcome) => "error" in end ? reject(end.error) : resolve(end);
        if (member.outcome) settle(member.outcome);
        else member.onOutcome = settle;
      }),
    );
  }

  get lastProcessedOffset(): number | undefined {
    const { spec, partitions, taps } = this.#member.group;
    const cursor = taps[0]?.cursors[0];
    const single = partitions === 1 && !("match" in spec.topics) && spec.topics.length === 1;
    return single && cursor && cursor.position > cursor.origin ? cursor.position - 1 : undefined;
  }

  async drain(options?: WaitOptions): Promise<void> {
    checkOptions(options, ONLY_SIGNAL, "drain", this.name);
    options?.signal?.throwIfAborted();
    await this.#drain("A drain is", options?.signal);
    if (this.#member.failure) throw this.#member.failure.error;
  }

  async #drain(who: string, signal: AbortSignal | undefined): Promise<void> {
    const member = this.#member;
    if (!member.active) return;
    const asked = Mark.now(member.group.taps, true);
    let mark = asked instanceof Mark ? asked : undefined;
    let failed = false;
    if (asked instanceof Promise) {
      asked.then((known) => mark = known, () => failed = true).then(() => member.group.changed());
    }
    await this.#wait(who, () => !member.active || failed || mark?.reached === true, signal);
    if (failed) await asked;
  }

  async #wait(who: string, done: () => boolean, signal: AbortSignal | undefined): Promise<void> {
    if (done()) return;
    const member = this.#member;
    const { taps, context } = member.group;
    const stall = context.monitor.watch({
      who,
      backlog: () => -taps.reduce((n, tap) => n + tap.acknowledged + tap.deadLettered, 0),
      blockers: () => taps.filter((tap) => member.busy || tap.lag > 0),
    });
    try {
      await member.group.drain(done, signal);
    } finally {
      stall.cancel();
    }
  }

  unsubscribe(): void {
    this.#member.end();
  }

  async [Symbol.asyncDispose](): Promise<void> {
    const member = this.#member;
    const { context, shared } = member.group;
    if (!(member instanceof Worker)) return member.end();
    const deadline = new AbortController();
    const timer = startTimer(context.closeTimeout, () => {
      deadline.abort(
        new DOMException("The subscription's closeTimeout has passed", "TimeoutError"),
      );
    });
    try {
      if (!shared) await this.#drain("Disposal is", deadline.signal);
      member.end();
      await this.#wait("Disposal is", () => member.outcome !== undefined, deadline.signal);
    } catch (reason) {
      const lost = shared ? 0 : member.active ? member.group.lag : member.holding;
      member.end();
      for (const attempt of member.abandon()) attempt.abort(reason);
      context.monitor.abandoned(new Map([[this.name, lost]]));
    } finally {
      timer.cancel();
    }
  }
}

export class Subscription extends SubscriptionHandle implements Public.Subscription {
  readonly #reader: Reader;

  constructor(reader: Reader) {
    super(reader);
    this.#reader = reader;
  }

  receive(options?: WaitOptions): Promise<Public.Message | undefined> {
    const reader = this.#reader;
    try {
      checkOptions(options, ONLY_SIGNAL, "read", this.name);
      options?.signal?.throwIfAborted();
      reader.check();
    } catch (error) {
      return Promise.reject(error);
    }
    reader.enter();
    // Never at once: a second call would acknowledge a message that no one has seen.
    return waitOn<unknown>({
      wait: ({ resolve, reject }) =>
        reader.defer({ resolve, reject, end: () => resolve(undefined) }, pace() ?? SETTLED),
    }, options?.signal) as Promise<Public.Message | undefined>;
  }

  batches(options: Public.BatchOptions): AsyncIterableIterator<Public.Batch, undefined> {
    const action = "read batches of";
    checkOptions(options, BATCH_OPTIONS, action, this.name);
    if (options?.size === undefined) {
      throw new TypeError(`${cannot(action, this.name)}: the option size is required`);
    }
    if (this.#reader.group.spec.order === "key") {
      throw new TypeError(`${cannot(action, this.name)}: batches need order: "partition"`);
    }
    return new Loop(this.#reader, { size: options.size, linger: options.linger ?? 0 });
  }

  [Symbol.asyncIterator](): AsyncIterableIterator<Public.Message, undefined> {
    return new Loop(this.#reader);
  }

  get [CASE](): Case<Public.Message> {
    return this.#reader as Case<unknown> as Case<Public.Message>;
  }
}
