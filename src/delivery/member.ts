import { onAbort } from "../base/abort.ts";
import type { Cancel } from "../base/queue.ts";
import { show } from "../base/show.ts";
import { itemsOf, type SmallSet, withItem, withoutItem } from "../base/small_set.ts";
import type { Blocker } from "../storage/engine.ts";
import { type Selector, selects } from "../storage/selector.ts";
import type { Assignment } from "./assignment.ts";
import type { Barrier } from "./barrier.ts";
import type { Consumer } from "./consumer.ts";
import type { Batching, Lane } from "./lane.ts";
import { Message } from "./message.ts";
import type { Policy } from "./policy.ts";

/** Boxed, since anything can be thrown. */
export interface Failure {
  readonly error: unknown;
}

/** How a member is to end, or has. Most have none of this for most of their life. */
interface Ending {
  /** Whether it ends at `barrier`, which may not be known yet. */
  bounded?: boolean;
  barrier?: Barrier;
  barrierWatch?: Cancel;
  signal?: AbortSignal;
  abortWatch?: Cancel;
  /** Whether it was told to stop. */
  stopped?: boolean;
  failure?: Failure | undefined;
  finished?: PromiseWithResolvers<{ unread: number }>;
  /** Whether `finished` has been settled. */
  reported?: boolean;
}

/**
 * One call of `subscribe`. It receives a lane from its consumer's ready channel, and has the lane
 * deliver to it. Subclasses decide when to ask, and run the user's code.
 *
 * It is `active` until it ends. It has finished once its handlers have returned too, and the
 * context forgets it once a drain has nothing of it left to wait for.
 */
export abstract class Member {
  readonly name: string;
  declare readonly consumer: Consumer;
  declare readonly policy: Policy;
  /** Its neighbours while it waits on the ready channel, which is what writes these. */
  previousWaiting: Member | undefined;
  nextWaiting: Member | undefined;
  #active = true;
  /** The lane that it was woken with, and has not looked at yet. */
  #received: Lane | undefined;
  /** Open messages that user code has moved on from, and that wait for a verdict. */
  #awaitingVerdict: SmallSet<Message>;
  /** `true` once the engine has registered it, and a promise while that takes time. */
  #registration: Promise<void> | boolean = false;
  #ending: Ending | undefined;
  /** The topics that it subscribed to, once its group has been given others. */
  #ownTopics: Selector | undefined;

  constructor(name: string, consumer: Consumer, policy: Policy, bounded: boolean) {
    this.name = name;
    this.consumer = consumer;
    this.policy = policy;
    if (bounded) this.#ending = { bounded };
    consumer.context.track(this);
    consumer.join(this);
  }

  /** Whether it has a handler or a running loop, which is sure to come for its messages. */
  abstract readonly attended: boolean;
  /** Whether a handler or a loop's body is at work on a message. */
  abstract readonly busy: boolean;
  /** What a stall says of it while it is busy. */
  protected abstract readonly busyWith: string;
  /** The messages, open or not, that user code has been given and has not moved on from. */
  protected abstract readonly current: Message[];
  /** A lane has come, the member has ended, or it may take messages again. */
  abstract wake(): void;

  /** Stops waiting for the user code that was given `message`. */
  stopAwaiting(_message: Message): void {}

  partitionsChanged(): void {}

  // Topics.

  /** Whether its group may have topics that it does not read. */
  get restricted(): boolean {
    return this.#ownTopics !== undefined;
  }

  /** It will read no topic that its group gains. */
  keepTopics(): void {
    this.#ownTopics = this.topics;
  }

  get topics(): Selector {
    return this.#ownTopics ?? this.consumer.topics;
  }

  reads(topic: string): boolean {
    return this.#ownTopics === undefined || selects(this.#ownTopics, topic);
  }

  get assignments(): Assignment[] {
    return this.consumer.assignments.filter(({ topic }) => this.reads(topic.name));
  }

  // Taking messages.

  /** Whether it may be given a message now. */
  protected mayTake(): boolean {
    return this.#active === true && !this.consumer.isPausedFor(this);
  }

  /** Receives lanes until one delivers. Returns `undefined` if none is ready. */
  protected take(batching: Batching | undefined): Message | undefined {
    while (this.mayTake()) {
      const lane = this.#received ?? this.consumer.ready.tryReceive(this);
      if (lane === undefined) return undefined;
      this.#received = undefined;
      const message = lane.deliver(this, batching);
      if (message !== undefined) return message;
    }
    this.stopWaiting();
  }

  /** Waits on the ready channel, after `take` has found nothing. */
  protected waitForLane(): void {
    if (this.mayTake()) this.consumer.ready.wait(this);
  }

  /** Called by the ready channel. */
  receive(lane: Lane): void {
    this.#received = lane;
    this.wake();
  }

  /** Leaves the ready channel, and passes on a lane that had already come. */
  stopWaiting(): void {
    const { ready } = this.consumer;
    const lane = this.#received;
    this.#received = undefined;
    ready.cancel(this);
    if (lane !== undefined) ready.send(lane);
  }

  /** User code has moved on from `message`. If it is open, only a verdict can settle it now. */
  protected awaitVerdict(message: Message): void {
    const lane = Message.laneOf(message);
    if (lane === undefined) return;
    if (this.#active) this.#awaitingVerdict = withItem(this.#awaitingVerdict, message);
    else lane.giveBack(message);
  }

  /** `message` is no longer open. */
  messageClosed(message: Message): void {
    if (this.#awaitingVerdict !== undefined) {
      this.#awaitingVerdict = withoutItem(this.#awaitingVerdict, message);
    }
    this.review();
  }

  /** The messages that it has in flight. */
  get open(): Message[] {
    return [...itemsOf(this.#awaitingVerdict), ...this.current.filter(Message.laneOf)];
  }

  /** How many entries it has in flight. */
  get inFlight(): number {
    return this.open.reduce((sum, message) => sum + Message.entriesOf(message).length, 0);
  }

  /** Whether it has nothing in flight, and no user code is at work. */
  get idle(): boolean {
    return !this.busy && this.#awaitingVerdict === undefined && !this.current.some(Message.laneOf);
  }

  /** What a stall names while it is not idle. A consumer cannot diagnose a member that has left. */
  get blockers(): Blocker[] {
    const { label: name, assignments } = this.consumer;
    const behind = assignments.find(({ lag }) => lag > 0) ?? assignments[0];
    return behind ? [{ name, topic: behind.topic, diagnose: () => this.diagnose() }] : [];
  }

  /** Why it is not idle. */
  diagnose(): string {
    const [oldest] = this.open.flatMap(Message.entriesOf).sort((a, b) => a.timestamp - b.timestamp);
    const which = oldest ? `; it has ${oldest.id} in hand` : "";
    if (!this.busy) return `a message in hand is not acknowledged${which}`;
    return `${this.busyWith}: it may hang, or be awaiting a publish to this topic, or close${which}`;
  }

  isRetriable(error: unknown): boolean {
    try {
      return this.policy.retry.isRetriable(error);
    } catch (cause) {
      this.report(new Error(`isRetriable threw ${show(cause)}`, { cause }));
      return true;
    }
  }

  protected report(error: unknown): void {
    this.consumer.context.monitor.report(error, this.name);
  }

  // Starting.

  /** It counts as registered now, or once `pending` resolves. That must not reject. */
  register(pending?: Promise<void>): void {
    this.#registration = pending ?? true;
  }

  get registering(): Promise<void> | undefined {
    return typeof this.#registration === "boolean" ? undefined : this.#registration;
  }

  /** Resolves once it is registered, and rejects if it fails before that. */
  async registered(): Promise<void> {
    await this.registering;
    if (this.#registration !== true && this.failure) throw this.failure.error;
  }

  // Ending.

  get active(): boolean {
    return this.#active;
  }

  get bounded(): boolean {
    return this.#ending?.bounded === true;
  }

  get barrier(): Barrier | undefined {
    return this.#ending?.barrier;
  }

  get failure(): Failure | undefined {
    return this.#ending?.failure;
  }

  /** Whether it has ended, and has no handler left to return. */
  get hasFinished(): boolean {
    return !this.#active;
  }

  get finished(): Promise<{ unread: number }> {
    return this.#outcome.promise;
  }

  get #outcome(): PromiseWithResolvers<{ unread: number }> {
    const ending = this.#ending ??= {};
    if (ending.finished === undefined) {
      ending.finished = Promise.withResolvers();
      ending.finished.promise.catch(() => {}); // It rejects for whoever asks, but no one has to.
    }
    return ending.finished;
  }

  endOn(signal: AbortSignal): void {
    if (signal.aborted) this.end();
    if (!this.#active) return;
    this.#ending ??= {};
    this.#ending.signal = signal;
    this.#ending.abortWatch = onAbort(signal, () => this.stop());
  }

  /** Ends it from outside. */
  stop(): void {
    if (!this.#active) return;
    const ending = this.#ending ??= {};
    // Without a handler or a loop, this may be how a reader that has thrown is cleaned up.
    ending.stopped = this.attended || ending.signal?.aborted === true;
    this.end();
  }

  /** Whether it was told to stop, so that giving a message back is no fault of the message. */
  get toldToStop(): boolean {
    return this.#ending?.stopped === true;
  }

  /** Whether `error` is an `AbortError`, or its signal's reason. */
  protected isAbort(error: unknown): boolean {
    const signal = this.#ending?.signal;
    return (error as Error | null)?.name === "AbortError" ||
      (signal?.aborted === true && error === signal.reason);
  }

  endAt(barrier: Barrier): void {
    if (!this.#active) return;
    const { consumer, bounded } = this;
    const barrierWatch = consumer.watch(() => barrier.reached, () => this.end());
    this.#ending = { ...this.#ending, bounded: true, barrier, barrierWatch };
    consumer.barrierSet(!bounded);
    consumer.changed();
  }

  /** Stops deliveries, and gives back what no running code could settle. */
  end(failure?: Failure): void {
    if (!this.#active) return;
    this.#active = false;
    const ending = this.#ending ??= {};
    ending.failure = failure;
    ending.abortWatch?.cancel();
    ending.barrierWatch?.cancel();
    this.stopWaiting();
    this.consumer.leave(this);
    for (const message of this.busy ? itemsOf(this.#awaitingVerdict) : this.open) {
      Message.laneOf(message)?.giveBack(message);
    }
    this.wake();
    this.review();
  }

  /**
   * Takes back all that it has in flight, unspent, and stops waiting for running code. Returns the
   * messages whose signals are to be aborted.
   */
  abandon(): Message[] {
    const messages = [...this.current, ...itemsOf(this.#awaitingVerdict)];
    for (const message of messages) Message.laneOf(message)?.withdraw(message);
    for (const message of messages) this.stopAwaiting(message);
    return messages;
  }

  /** Something has changed that `finished` or a drain may be waiting for. */
  protected review(): void {
    if (!this.#active) this.#finish();
    this.consumer.changed();
  }

  /** Sees whether a member that has ended has finished, and whether it can be forgotten. */
  #finish(): void {
    const { consumer, failure } = this;
    const ending = this.#ending!;
    if (this.hasFinished && !ending.reported) {
      ending.reported = true;
      if (failure) this.#outcome.reject(failure.error);
      else this.#outcome.resolve({ unread: consumer.grouped ? 0 : consumer.lag - this.inFlight });
    }
    // Outside a group, no one else depends on a verdict that has yet to come.
    if (consumer.grouped ? this.idle : !this.busy) consumer.context.forget(this);
  }
}
