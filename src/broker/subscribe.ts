import { cannot } from "../base/check.ts";
import { RESOLVED } from "../base/pace.ts";
import { Barrier } from "../delivery/barrier.ts";
import { Consumer, type ConsumerKind } from "../delivery/consumer.ts";
import type { Context } from "../delivery/context.ts";
import { HandlerMember } from "../delivery/handler_member.ts";
import type { Member } from "../delivery/member.ts";
import { policyOf } from "../delivery/policy.ts";
import { PullMember } from "../delivery/pull_member.ts";
import { Subscription, SubscriptionHandle } from "../delivery/subscription.ts";
import type { Observer } from "../delivery/telemetry.ts";
import type { Handler, HandlerOptions } from "../delivery/types.ts";
import type { GroupSpec } from "../storage/engine.ts";
import { randomToken } from "../storage/ids.ts";
import { disagreement, nameInUse } from "../storage/errors.ts";
import { isExact, notSingle } from "../storage/start.ts";
import type { Consumers } from "./consumers.ts";
import { isSame, labelOf, namesOf, selectorOf } from "../storage/selector.ts";
import type { OpenTopics, TopicHandle } from "./topics.ts";

/** Turns calls of `subscribe` into members of consumers. */
export class Subscriptions {
  readonly #context: Context;
  readonly #topics: OpenTopics;
  readonly #consumers: Consumers;
  readonly #observer: Observer | undefined;
  readonly #nameTag: string;
  #generated = 0;

  constructor(context: Context, topics: OpenTopics, consumers: Consumers, observer?: Observer) {
    this.#context = context;
    this.#topics = topics;
    this.#consumers = consumers;
    this.#observer = observer;
    // Stored dead letters outlive the broker, so a generated name must not come up again.
    this.#nameTag = context.store.durable ? `#${randomToken().slice(0, 8)}-` : "#";
  }

  subscribe(
    topics: unknown,
    handler: Handler | undefined,
    options: HandlerOptions = {},
  ): SubscriptionHandle {
    return this.#subscribe(topics, handler, options, false);
  }

  /**
   * Follows a topic without a trace. It skips rather than hold a publisher back, runs no schedule, has
   * no telemetry, and gets as bytes what another would dead-letter as undecodable.
   */
  peek(topic: string, from: HandlerOptions["from"]): Subscription {
    return this.#subscribe(topic, undefined, { from }, true) as Subscription;
  }

  #subscribe(
    topics: unknown,
    handler: Handler | undefined,
    options: HandlerOptions,
    peeks: boolean,
  ): SubscriptionHandle {
    const context = this.#context;
    const selector = selectorOf(topics, "subscribe");
    const label = labelOf(selector);
    let policy = policyOf(options, handler !== undefined, label);
    const observer = peeks ? undefined : this.#observer?.member(options.group, options.name);
    if (observer) policy = { ...policy, observer };
    const grouped = options.group !== undefined;
    const name = options.name ?? options.group ?? this.#generateName(label);
    const spec = {
      name: options.group ?? name,
      topics: selector,
      order: options.order ?? "partition",
    };
    context.store.server?.admit(spec, grouped);
    context.store.peers?.catchUp();
    const existing = this.#groupToJoin(spec, name, grouped);
    const named = namesOf(selector).map((name) => this.#topics.get(name, "subscribe"));
    checkPartitions(spec, named, options, existing === undefined);
    if (named.length === 1) spec.topics = this.#topics.sharedSelector(named[0]!);

    // Nothing has changed up to here, and only the limit on topics can still refuse the call.
    const aborted = options.signal?.aborted === true;
    if (!aborted) this.#topics.open(named);
    // An aborted subscription ends at once, as the member of a consumer that reads nothing.
    const consumer = aborted
      ? new Consumer(context, spec, "lone")
      : existing ?? new Consumer(context, spec, peeks ? "lone, peeking" : kindOf(options));
    const bounded = options.until !== undefined;
    const member = handler
      ? new HandlerMember(name, consumer, policy, bounded)
      : new PullMember(name, consumer, policy, bounded);
    if (!aborted) {
      context.claimName(name, consumer);
      if (context.store.peers) this.#registerExclusively(member, options, existing === undefined);
      else this.#register(member, named, options, existing === undefined);
    }
    if (options.signal) member.endOn(options.signal);
    if (member instanceof PullMember) return new Subscription(member);
    member.run(observer?.wrap(handler!) ?? handler!, options.concurrency);
    return new SubscriptionHandle(member);
  }

  #generateName(label: string): string {
    const stem = label.slice(0, 200).toWellFormed() + this.#nameTag;
    while (true) {
      const name = stem + ++this.#generated;
      if (!this.#context.find(name)) return name;
    }
  }

  /** The group that a member called `name` would join, if it exists. Throws if it may not. */
  #groupToJoin(spec: GroupSpec, name: string, grouped: boolean): Consumer | undefined {
    for (const wanted of [spec.name, name]) {
      const owner = this.#context.find(wanted);
      if (owner && !(grouped && owner.grouped && owner.name === spec.name)) {
        throw nameInUse(spec.topics, wanted);
      }
    }
    const group = this.#context.find(spec.name);
    if (group === undefined) return undefined;
    const { topics, order } = group;
    if (order === spec.order && isSame(topics, spec.topics)) return group;
    if (this.#context.store.server && group.unused) {
      group.end(); // Another broker may have changed the group, and the engine will tell.
      return undefined;
    }
    throw disagreement(spec.topics, group);
  }

  /** Other brokers may have changed its topics and its group by the time that its turn comes. */
  #registerExclusively(member: Member, options: HandlerOptions, isNew: boolean): void {
    const { consumer } = member;
    const context = this.#context;
    if (isNew) this.#consumers.reserve(consumer);
    const register = () => {
      const starts = isNew && this.#consumers.unreserve(consumer);
      if (context.closed || !(starts || member.active)) return;
      const named = namesOf(member.topics).map((name) => this.#topics.openPastLimit(name));
      this.#register(member, named, options, starts);
    };
    const fail = (error: unknown) => {
      member.register(RESOLVED); // It does not count as registered, since that was not stored.
      member.end({ error });
      if (isNew && this.#consumers.unreserve(consumer)) consumer.end({ error });
    };
    try {
      const waiting = context.store.peers!.exclusively(register, consumer.grouped);
      if (waiting) member.register(waiting.catch(fail));
    } catch (error) {
      fail(error);
    }
  }

  /** What only the engine can know fails the subscription, rather than the call. */
  #register(member: Member, named: TopicHandle[], options: HandlerOptions, isNew: boolean): void {
    const { consumer } = member;
    const fail = (error: unknown) => {
      member.end({ error });
      // A group that never had a position is not left behind to hold publishers back.
      if (isNew) consumer.end({ error });
    };
    const finish = (barrier: Barrier | undefined) => {
      if (member.failure) return;
      member.register();
      if (barrier) member.endAt(barrier);
    };
    try {
      for (const { topic } of named) topic.verify();
      if (isNew) {
        this.#inspect(consumer, named, options, fail);
        this.#consumers.start(consumer, named, options.from ?? "latest");
      }
      const barrier = options.until && Barrier.now(member, false);
      if (consumer.registering || barrier instanceof Promise) {
        const registered = Promise.all([barrier, consumer.registering]).then(([barrier]) => {
          checkPartitions(consumer, named, options, isNew);
          finish(barrier);
        });
        member.register(registered.catch(fail));
      } else {
        finish(barrier);
      }
    } catch (error) {
      fail(error);
    }
    // A member that has ended at once, for `until`, still leaves what is due to its group.
    const keepsMessages = consumer.grouped ? !member.failure : member.active;
    if (!keepsMessages || consumer.peeks) return;
    if (this.#context.store.durable) this.#consumers.takeUp(member);
  }

  /** Keeps a subscription that has too few partitions from first creating its topics with those. */
  #inspect(
    consumer: Consumer,
    named: TopicHandle[],
    options: HandlerOptions,
    fail: (error: unknown) => void,
  ): void {
    const refuse = () => concurrencyError(consumer, named, options);
    if (refuse() === undefined) return;
    this.#context.store.server?.inspect(named.map(({ topic }) => topic), () => {
      const error = refuse();
      if (error) fail(error);
    }).catch(fail);
  }
}

function kindOf({ group, slow }: HandlerOptions): ConsumerKind {
  if (group !== undefined) return "group";
  return slow === "skip" ? "lone, skipping" : "lone";
}

function refusal({ topics }: GroupSpec, reason: string): string {
  return `${cannot("subscribe to", labelOf(topics))}: ${reason}`;
}

function partitionsOf(named: TopicHandle[]): number {
  return named.reduce((sum, { topic }) => sum + topic.config.partitions, 0);
}

/** Checks the options that depend on how many partitions there are, as far as that is known. */
function checkPartitions(
  spec: GroupSpec,
  named: TopicHandle[],
  options: HandlerOptions,
  isNew: boolean,
): void {
  if (isNew && isExact(options.from) && partitionsOf(named) !== 1) {
    throw notSingle(labelOf(spec.topics));
  }
  const known = !named.some(({ topic }) => topic.provisional);
  const error = known && concurrencyError(spec, named, options);
  if (error) throw error;
}

function concurrencyError(
  spec: GroupSpec,
  named: TopicHandle[],
  { concurrency = 0 }: HandlerOptions,
): RangeError | undefined {
  const partitions = partitionsOf(named);
  if (partitions === 0 || spec.order !== "partition" || concurrency <= partitions) return undefined;
  return new RangeError(refusal(
    spec,
    `concurrency must be at most the number of partitions (${partitions}), got ${concurrency}. ` +
      'To run more handlers at once, give a new topic more partitions, or use order: "none" ' +
      'or, except in a group on NATS, order: "key"',
  ));
}
