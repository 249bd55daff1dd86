// The objects that `subscribe` returns. They check arguments and make promises; the state is the
// member's.

import { throwIfAborted } from "../base/abort.ts";
import { cannot, checkOptions, DELAY, ONLY_SIGNAL, type Rules } from "../base/check.ts";
import type { AsyncItems } from "../base/iteration.ts";
import { paceHandOver, RESOLVED } from "../base/pace.ts";
import { integer } from "../base/rules.ts";
import { CASE, type Case, waitOn } from "../channel/case.ts";
import type { WaitOptions } from "../channel/channel.ts";
import { HandlerMember } from "./handler_member.ts";
import { Loop } from "./loop.ts";
import type { Member } from "./member.ts";
import { dispose, drainBacklog } from "./member_drain.ts";
import type { PullMember } from "./pull_member.ts";
import type * as Public from "./types.ts";

const BATCH_OPTIONS: Rules = {
  size: integer(1, Number.MAX_SAFE_INTEGER),
  linger: DELAY,
};

export class SubscriptionHandle implements Public.SubscriptionHandle {
  readonly name: string;
  readonly #member: Member;
  #ready: Promise<void> | undefined;

  constructor(member: Member) {
    this.name = member.name;
    this.#member = member;
  }

  get ready(): Promise<void> {
    if (this.#ready === undefined) {
      this.#ready = this.#member.registered();
      this.#ready.catch(() => {}); // It rejects for whoever asks, but no one has to.
    }
    return this.#ready;
  }

  get finished(): Promise<{ unread: number }> {
    return this.#member.finished;
  }

  get lastProcessedOffset(): number | undefined {
    const { consumer } = this.#member;
    const { topics, partitions } = consumer;
    if (partitions !== 1 || "match" in topics || topics.length !== 1) return undefined;
    const reader = consumer.assignments[0]?.readers[0];
    return reader && reader.settledUpTo > reader.origin ? reader.settledUpTo - 1 : undefined;
  }

  async drain(options?: WaitOptions): Promise<void> {
    checkOptions(options, ONLY_SIGNAL, "drain", this.name);
    throwIfAborted(options?.signal);
    const member = this.#member;
    await drainBacklog(member, "A drain is", options?.signal);
    if (member.failure) throw member.failure.error;
  }

  unsubscribe(): void {
    this.#member.stop();
  }

  async [Symbol.asyncDispose](): Promise<void> {
    const member = this.#member;
    if (member instanceof HandlerMember) await dispose(member);
    else member.stop();
  }
}

export class Subscription extends SubscriptionHandle implements Public.Subscription {
  readonly #member: PullMember;

  constructor(member: PullMember) {
    super(member);
    this.#member = member;
  }

  receive(options?: WaitOptions): Promise<Public.Message | undefined> {
    const member = this.#member;
    try {
      checkOptions(options, ONLY_SIGNAL, "read", this.name);
      throwIfAborted(options?.signal);
      member.check();
    } catch (error) {
      return Promise.reject(error);
    }
    member.enter();
    // Never at once: a second call would acknowledge a message that no one has seen.
    return waitOn<unknown>({
      wait: ({ resolve, reject }) =>
        member.waitToRead(
          { resolve, reject, end: () => resolve(undefined) },
          paceHandOver() ?? RESOLVED,
        ),
    }, options?.signal) as Promise<Public.Message | undefined>;
  }

  batches(options: Public.BatchOptions): AsyncItems<Public.Batch> {
    const action = "read batches of";
    checkOptions(options, BATCH_OPTIONS, action, this.name);
    if (options?.size === undefined) {
      throw new TypeError(`${cannot(action, this.name)}: the option size is required`);
    }
    if (this.#member.consumer.order !== "partition") {
      throw new TypeError(`${cannot(action, this.name)}: batches need order: "partition"`);
    }
    return new Loop(this.#member, { size: options.size, linger: options.linger ?? 0 });
  }

  [Symbol.asyncIterator](): AsyncItems<Public.Message> {
    return new Loop(this.#member);
  }

  get [CASE](): Case<Public.Message> {
    return this.#member as Case<unknown> as Case<Public.Message>;
  }
}
