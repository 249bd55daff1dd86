import { BOOLEAN, check, checkOptions, DELAY, ONLY_SIGNAL, type Rules } from "../base/check.ts";
import { FUNCTION, NAME } from "../base/rules.ts";
import type { WaitOptions } from "../channel/channel.ts";
import type {
  Handler,
  HandlerOptions,
  SubscribeOptions,
  Subscription,
  SubscriptionHandle,
} from "../delivery/types.ts";
import type { StartPosition } from "../storage/engine.ts";
import type { Receipt } from "../storage/entry.ts";
import { brokerClosed } from "../storage/errors.ts";
import { createGroup } from "./create_group.ts";
import { createDeadLetters } from "./dead_letters.ts";
import { Drain } from "./drain.ts";
import { seek, setPaused } from "./group_commands.ts";
import { exclusively } from "./mirror.ts";
import { checkBrokerOptions, TOPIC_OPTIONS } from "./options.ts";
import { assemble, PARTS, type Parts } from "./parts.ts";
import { listPending } from "./pending.ts";
import { schedule, unschedule } from "./schedule.ts";
import { Shutdown } from "./shutdown.ts";
import { collectStats } from "./stats.ts";
import type {
  BrokerOptions,
  BrokerStats,
  CloseOptions,
  CloseResult,
  DeadLetters,
  GroupOptions,
  MatchingTopic,
  MessageDataOf,
  MessageOf,
  PendingMessage,
  PendingOptions,
  PublishAllOptions,
  PublishOptions,
  ScheduleOptions,
  ScheduleReceipt,
  SeekOptions,
  TopicName,
  TopicOptions,
} from "./types.ts";

const CLOSE_OPTIONS: Rules = { timeout: DELAY, drain: BOOLEAN };

/**
 * A message broker inside your program: typed topics, read in order, delivered at least
 * once, in bounded memory.
 *
 * @typeParam Topics Maps topic names to payload types. Without it, any name goes and
 * payloads are `unknown`.
 *
 * @example
 * ```ts
 * import { Broker } from "@sluice/broker";
 *
 * await using broker = new Broker<{ orders: { id: number } }>();
 * broker.subscribe("orders", ({ payload }) => console.log("shipping", payload.id));
 * await broker.publish("orders", { id: 1 });
 * ```
 */
export class Broker<Topics extends object = Record<string, unknown>> implements AsyncDisposable {
  /** The messages that subscriptions have given up on. */
  readonly deadLetters: DeadLetters<Topics>;
  readonly #parts: Parts;
  #shutdown: Shutdown | undefined;

  /** Creates a broker and opens its engine. */
  constructor(options: NoInfer<BrokerOptions<Topics>> = {}) {
    checkBrokerOptions(options as BrokerOptions);
    const parts = this.#parts = assemble(options as BrokerOptions);
    this.deadLetters = createDeadLetters(parts) as DeadLetters<Topics>;
  }

  /** @internal */
  get [PARTS](): Parts {
    return this.#parts;
  }

  /** Whether `close` has been called. */
  get closing(): boolean {
    return this.#shutdown !== undefined;
  }

  /**
   * Resolves once the message is accepted. It never runs subscriber code, and waits only for
   * room. Messages of a partition arrive in the order of these calls, awaited or not. A
   * publish that rejects is never delivered and uses no offset.
   */
  publish<Name extends TopicName<Topics>>(
    topic: Name,
    payload: NoInfer<Topics[Name]>,
    options?: PublishOptions,
  ): Promise<Receipt<Name>> {
    const { publisher, observer } = this.#parts;
    const receipt = observer === undefined
      ? publisher.publish(topic, payload, options)
      // Not an arrow function, whose scope would be allocated without telemetry too.
      : observer.send(topic, options, publisher.publish.bind(publisher, topic, payload, options));
    return receipt as Promise<Receipt<Name>>;
  }

  /**
   * Publishes all of `payloads`, pulling at most one ahead of the room there is, and resolves
   * with the count. If it fails or is aborted, what came before stays published, nothing after
   * is, and the source is closed without waiting for it.
   */
  publishAll<Name extends TopicName<Topics>>(
    topic: Name,
    payloads: NoInfer<Iterable<Topics[Name]> | AsyncIterable<Topics[Name]>>,
    options?: NoInfer<PublishAllOptions<Topics[Name]>>,
  ): Promise<number> {
    const { publisher, observer } = this.#parts;
    const call = publisher.publishAll.bind(
      publisher,
      topic,
      payloads,
      options as PublishAllOptions,
    );
    return observer === undefined ? call() : observer.send(topic, options, call, true);
  }

  /**
   * Checks and stores a message now, and publishes it once, when it is due. Until then it takes no
   * room in the topic, and can be replaced or cancelled by its `id`.
   *
   * @example
   * ```ts
   * import { Broker } from "@sluice/broker";
   *
   * await using broker = new Broker<{ reminders: string }>();
   * await broker.schedule("reminders", "ada", { delay: 86_400_000, id: "remind:ada" });
   * await broker.unschedule("reminders", "remind:ada");
   * ```
   */
  schedule<Name extends TopicName<Topics>>(
    topic: Name,
    payload: NoInfer<Topics[Name]>,
    options: ScheduleOptions,
  ): Promise<ScheduleReceipt<Name>> {
    const parts = this.#parts;
    const receipt = parts.observer === undefined
      ? schedule(parts, topic, payload, options)
      : parts.observer.send(topic, options, schedule.bind(null, parts, topic, payload, options));
    return receipt as Promise<ScheduleReceipt<Name>>;
  }

  /** Cancels what is scheduled under `id`. Resolves with whether anything was still waiting. */
  unschedule(topic: TopicName<Topics>, id: string): Promise<boolean> {
    return unschedule(this.#parts, topic, id);
  }

  /**
   * Subscribes to one or more topics, to be read by `for await`, `receive`, `select` or
   * `batches`. The position is fixed when this returns.
   */
  subscribe<Name extends TopicName<Topics>>(
    topics: Name | readonly Name[],
    options?: SubscribeOptions,
  ): Subscription<MessageOf<Topics, Name>>;
  /**
   * Subscribes to every topic, present or future, that a pattern matches: `*` is one
   * dot-separated part, and a final `>` is one or more.
   */
  subscribe<Pattern extends string>(
    topics: { match: Pattern },
    options?: SubscribeOptions,
  ): Subscription<MessageOf<Topics, MatchingTopic<TopicName<Topics>, Pattern>>>;
  /** Calls `handler`, in the async context of this call, for each message of a pattern. */
  subscribe<Pattern extends string>(
    topics: { match: Pattern },
    handler: NoInfer<Handler<MessageOf<Topics, MatchingTopic<TopicName<Topics>, Pattern>>>>,
    options?: HandlerOptions,
  ): SubscriptionHandle;
  /** Calls `handler`, in the async context of this call, for each message of the topics. */
  subscribe<Name extends TopicName<Topics>>(
    topics: Name | readonly Name[],
    handler: NoInfer<Handler<MessageOf<Topics, Name>>>,
    options?: HandlerOptions,
  ): SubscriptionHandle;
  subscribe(topics: unknown, second?: unknown, third?: HandlerOptions): SubscriptionHandle {
    this.#checkOpen("subscribe");
    const { subscriptions } = this.#parts;
    if (typeof second !== "function" && third === undefined) {
      return subscriptions.subscribe(topics, undefined, second as SubscribeOptions | undefined);
    }
    check(second, FUNCTION, "the handler", "subscribe");
    return subscriptions.subscribe(topics, second as Handler, third);
  }

  /**
   * Configures a topic at run time. Repeated, it applies the new options and keeps the
   * others, but rejects another partition count.
   */
  async createTopic(name: TopicName<Topics>, options: TopicOptions = {}): Promise<void> {
    this.#checkOpen("create topic", name);
    checkOptions(options, TOPIC_OPTIONS, "create topic", name);
    await this.#parts.topics.configure(name, options);
  }

  /**
   * Discards a topic with its schedule, rejects its waiting publishers, and ends the subscriptions
   * and groups that read only it. Its dead letters stay.
   */
  async deleteTopic(name: TopicName<Topics>): Promise<void> {
    this.#checkOpen("delete topic", name);
    const { topics, consumers, store } = this.#parts;
    await exclusively(this.#parts, "delete topic", name, () => {
      const handle = topics.get(name, "delete a topic");
      const groups = handle.open ? consumers.dropTopic(handle) : [];
      // Async functions, so that each is tried even if one before it throws.
      const deleteGroup = async (group: string) => await store.deleteGroup(group);
      const deleteLog = async () => await handle.topic.delete();
      return Promise.all([...groups.map(deleteGroup), deleteLog()]);
    });
  }

  /**
   * Makes a group without a member, so that messages wait for workers that start later. Every
   * process may call it at every start, since an identical call changes nothing.
   *
   * With other topics it changes the group. Those that stay keep their backlog, and a running
   * member goes on with those of its own. It rejects, and changes nothing, if it would leave out a
   * topic with unsettled messages, or change the order while the group has members.
   */
  async createGroup(
    name: string,
    topics: TopicName<Topics> | readonly TopicName<Topics>[] | { match: string },
    options: GroupOptions = {},
  ): Promise<void> {
    this.#checkOpen("create group", name);
    await createGroup(this.#parts, name, topics, options);
  }

  /** Discards a group's position and backlog, and ends its members. */
  async deleteGroup(name: string): Promise<void> {
    this.#checkOpen("delete group", name);
    check(name, NAME, "a group name", "delete a group");
    const { consumers, store } = this.#parts;
    await exclusively(this.#parts, "delete group", name, () => {
      consumers.startedGroup(name)?.end();
      return store.deleteGroup(name);
    });
  }

  /**
   * Stops a group's deliveries until `resume`, through restarts. Resolves once no live broker will
   * hand over more. What is in hand may finish.
   */
  async pause(group: string): Promise<void> {
    this.#checkOpen("pause group", group);
    await setPaused(this.#parts, group, true);
  }

  /** Lets a group that is paused go on. */
  async resume(group: string): Promise<void> {
    this.#checkOpen("resume group", group);
    await setPaused(this.#parts, group, false);
  }

  /**
   * Moves a group to `from`, on one topic or all. It forgets attempts and backoffs, and aborts the
   * messages in hand. `"latest"` drops the backlog. If another broker has members, pause it first.
   */
  async seek(
    group: string,
    from: StartPosition,
    options?: SeekOptions<TopicName<Topics>>,
  ): Promise<void> {
    this.#checkOpen("seek group", group);
    await seek(this.#parts, group, from, options);
  }

  /** The messages that are in hand or wait for a retry, oldest first. */
  async pending(options?: PendingOptions): Promise<PendingMessage<MessageDataOf<Topics>>[]> {
    if (this.#parts.store.durable) this.#checkOpen("list pending messages");
    return await listPending(this.#parts, options) as PendingMessage<MessageDataOf<Topics>>[];
  }

  /** The state of every topic and subscription, as plain data. */
  async stats(): Promise<BrokerStats> {
    if (this.#parts.store.durable) this.#checkOpen("read stats");
    return await collectStats(this.#parts);
  }

  /**
   * Resolves when every handler has returned or timed out, every running loop has come round,
   * and all that is theirs is settled, retries and what they published meanwhile included. It
   * does not wait for a subscription that is unread, or read by `receive` or `select`, nor for the
   * backlog of a paused group, or a scheduled message that is not due. Of what other brokers read,
   * it waits for what was published before the call.
   */
  async drain(options?: WaitOptions): Promise<void> {
    checkOptions(options, ONLY_SIGNAL, "drain");
    await new Drain(this.#parts, "A drain is", options?.signal).run();
  }

  /**
   * Drains, accepting publishes meanwhile so that pipelines finish: stop your sources first.
   * Then loops end, and publishes and `subscribe` fail with `BrokerClosedError`. At `timeout`
   * it aborts the signals of the messages in hand and stops waiting. It may be called again
   * with a shorter timeout.
   */
  async close(options?: CloseOptions): Promise<CloseResult> {
    checkOptions(options, CLOSE_OPTIONS, "close the broker");
    this.#shutdown ??= new Shutdown(this.#parts);
    const timeout = options?.timeout ?? this.#parts.context.closeTimeout;
    return await this.#shutdown.wait(timeout, options?.drain !== false);
  }

  /** Closes the broker, within its `closeTimeout`. */
  async [Symbol.asyncDispose](): Promise<void> {
    await this.close();
  }

  #checkOpen(action: string, subject?: string): void {
    if (this.#parts.context.closed) throw brokerClosed(action, subject);
  }
}
