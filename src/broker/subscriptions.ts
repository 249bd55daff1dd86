import { cannot } from "../base/check.ts";
import { show } from "../base/show.ts";
import type { Context } from "../delivery/context.ts";
import { Group } from "../delivery/group.ts";
import { Mark } from "../delivery/mark.ts";
import type { Member } from "../delivery/member.ts";
import { policyOf } from "../delivery/policy.ts";
import { Reader } from "../delivery/reader.ts";
import { Subscription, SubscriptionHandle } from "../delivery/subscription.ts";
import type { Handler, HandlerOptions } from "../delivery/types.ts";
import { Worker } from "../delivery/worker.ts";
import type { Store } from "../storage/engine.ts";
import type { GroupSpec } from "../storage/follower.ts";
import type { Eventually } from "../storage/host.ts";
import { randomToken } from "../storage/ids.ts";
import { isExact, notSingle } from "../storage/start.ts";
import type { Topic } from "../storage/topic.ts";
import type { Groups } from "./groups.ts";
import { labelOf, selectorOf } from "./selector.ts";
import type { Slot, Topics } from "./topics.ts";

/** Turns calls of `subscribe` into members of groups. */
export class Subscriptions {
  readonly #context: Context;
  readonly #store: Store;
  readonly #topics: Topics;
  readonly #groups: Groups;
  /** Stored dead letters outlive the broker, so a generated name must not come up again. */
  readonly #nameTag: string;
  #generated = 0;

  constructor(context: Context, store: Store, topics: Topics, groups: Groups) {
    this.#context = context;
    this.#store = store;
    this.#topics = topics;
    this.#groups = groups;
    this.#nameTag = store.durable ? `#${randomToken().slice(0, 8)}-` : "#";
  }

  subscribe(
    topics: unknown,
    handler: Handler | undefined,
    options: HandlerOptions = {},
  ): SubscriptionHandle {
    const selector = selectorOf(topics);
    const label = labelOf(selector);
    const policy = policyOf(options, handler !== undefined, label);
    const shared = options.group !== undefined;
    const name = options.name ?? options.group ?? this.#generateName(label);
    const spec: GroupSpec = {
      name: options.group ?? name,
      topics: selector,
      order: options.order ?? "partition",
    };
    this.#store.admit?.(spec, shared);
    const existing = this.#groups.toJoin(spec, name, shared);
    const slots = "match" in selector ? [] : selector.map((n) => this.#topics.get(n, "subscribe"));
    checkShape(spec, slots, options, existing !== undefined);

    // Nothing has changed up to here, and only the limit on topics can still refuse the call.
    const aborted = options.signal?.aborted === true;
    if (!aborted) this.#topics.open(slots);
    const group = existing && !aborted
      ? existing
      : new Group(this.#context, this.#groups, spec, shared && !aborted, options.slow === "skip");
    const member = new (handler ? Worker : Reader)(name, group, policy, !!options.until);
    if (!aborted) {
      this.#groups.name(name, group);
      this.#register(member, slots, options, group !== existing);
    }
    if (options.signal) member.endOn(options.signal);
    if (!(member instanceof Worker)) return new Subscription(member);
    member.run(handler!, options.concurrency);
    return new SubscriptionHandle(member);
  }

  #generateName(label: string): string {
    let name;
    do name = label.slice(0, 200).toWellFormed() + this.#nameTag + ++this.#generated; while (
      this.#groups.find(name)
    );
    return name;
  }

  /** What only the engine can know fails the subscription, rather than the call. */
  #register(member: Member, slots: Slot[], options: HandlerOptions, founder: boolean): void {
    const { group } = member;
    const fail = (error: unknown) => {
      member.end({ error });
      // A group that never had a position is not left behind to hold publishers back.
      if (founder) group.end({ error });
    };
    const finish = (mark: Mark | undefined) => {
      member.registered = true;
      if (mark) member.endAt(mark);
    };
    try {
      for (const { topic } of slots) topic.verify?.();
      group.bound();
      if (founder) this.#groups.found(group, slots, options.from ?? "latest");
      const mark: Eventually<Mark> | undefined = options.until && Mark.now(group.taps, false);
      if (!group.registering && !(mark instanceof Promise)) return finish(mark);
      member.registering = Promise.all([mark, group.registering]).then(([mark]) => {
        checkShape(group.spec, slots, options, !founder);
        finish(mark);
      }).catch(fail);
    } catch (error) {
      fail(error);
    }
  }
}

/** Checks the options that depend on how many partitions there are, once that is known. */
function checkShape(spec: GroupSpec, slots: Slot[], options: HandlerOptions, joins: boolean): void {
  const topics: Topic[] = slots.map(({ topic }) => topic);
  const partitions = topics.reduce((sum, topic) => sum + topic.config.partitions, 0);
  const refuse = (reason: string) => `${cannot("subscribe to", labelOf(spec.topics))}: ${reason}`;
  if (isExact(options.from) && partitions !== 1 && !joins) throw notSingle(labelOf(spec.topics));
  const { concurrency = 0 } = options;
  if (partitions === 0 || spec.order === "key" || topics.some((topic) => topic.provisional)) return;
  if (concurrency > partitions) {
    throw new RangeError(refuse(
      `concurrency must be at most the number of partitions (${partitions}), got ` +
        `${show(concurrency)}. To run more handlers at once, use order: "key"`,
    ));
  }
}
