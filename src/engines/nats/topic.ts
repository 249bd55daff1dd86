import { RESOLVED } from "../../base/pace.ts";
import type { Cancel } from "../../base/queue.ts";
import {
  changesOf,
  conflictWith,
  DEFAULT_CONFIG,
  type StatedConfig,
  type TopicConfig,
} from "../../storage/config.ts";
import type { StartPosition, Subscriber, Topic, TopicState } from "../../storage/engine.ts";
import { topicDeleted, topicFull } from "../../storage/errors.ts";
import { type AppendOptions, PendingPublish } from "../../storage/publish_queue.ts";
import { BaseTopic } from "../../storage/topic.ts";
import { CONFIRM_MS } from "./api.ts";
import { CallQueue } from "./call_queue.ts";
import { startBackgroundTimer } from "../clock/clock.ts";
import type { NatsContext } from "./context.ts";
import { Unanswered } from "./errors.ts";
import { bodyOf, hashOf } from "./format.ts";
import { dropGroupsOf } from "./groups.ts";
import { Keys } from "./keys.ts";
import { Partition } from "./partition.ts";
import { Producer } from "./producer.ts";
import { Purger } from "./purger.ts";
import type { NatsEntry } from "./round.ts";
import { NatsSchedule } from "./schedule/schedule.ts";
import { statsOf } from "./stats.ts";
import { type StreamState, TopicStream } from "./stream.ts";
import { subscribeAlone, subscribeAsGroup } from "./subscribe.ts";

/** How long publishes past the limits may wait for the server to say whether there is room. */
const VERDICT_MS = 2000;

/** A topic that is kept in a stream. Nothing is known of the stream until a call opens it. */
export class NatsTopic extends BaseTopic implements Topic {
  readonly context: NatsContext;
  readonly stream: TopicStream;
  readonly purger: Purger;
  readonly producer: Producer;
  readonly calls: CallQueue = new CallQueue();
  readonly keys: Keys = new Keys(this);
  readonly schedule: NatsSchedule;
  readonly losesDataIfForgotten = false;
  #config: TopicConfig;
  #partitions: readonly Partition[] = [];
  #stated: StatedConfig;
  /** Whether the stated options have been applied. Stats read a topic without doing so. */
  #opened = false;
  #forgotten = false;
  #state: StreamState | undefined;
  #change: PromiseWithResolvers<void> | undefined;
  /** Set while subscribes that run side by side open the stream. */
  #opening: Promise<void> | undefined;
  /** Set while the schedule waits for the stream to be opened. */
  #toBeOpened: Promise<void> | undefined;
  #verdictTimer: Cancel | undefined;
  #answers = 0;

  constructor(context: NatsContext, name: string, stated: StatedConfig) {
    super(name, context.host);
    this.#config = { ...DEFAULT_CONFIG, ...changesOf(stated) };
    this.context = context;
    this.stream = new TopicStream(context, name);
    this.purger = new Purger(this);
    this.producer = new Producer(this);
    this.schedule = new NatsSchedule(this);
    this.#stated = stated;
  }

  get config(): TopicConfig {
    return this.#config;
  }

  /** Empty until the stream is open. */
  get partitions(): readonly Partition[] {
    return this.#partitions;
  }

  /** What the stream last said of itself. */
  get state(): StreamState | undefined {
    return this.#state;
  }

  get forgotten(): boolean {
    return this.#forgotten;
  }

  get provisional(): boolean {
    return this.#state === undefined;
  }

  verify(): void {
    const { closedError } = this.context.link;
    if (closedError) throw closedError;
  }

  /**
   * Runs `work` after all earlier calls, including those on an earlier handle of the topic, and
   * after the earlier publishes that do not wait for a subscriber.
   */
  #serialize<T>(work: () => Promise<T>, how: "call" | "callTogether" = "call"): Promise<T> {
    if (!this.#forgotten) this.context.addTopic(this);
    return this.context.scheduler.inOrder(`topic ${this.name}`, (earlier) => {
      const ready = async () => {
        await earlier;
        for (const passed of this.#partitions.map((partition) => partition.checkpoint())) {
          while (!passed()) await this.#nextChange();
        }
      };
      return this.calls[how](ready, work);
    });
  }

  get #sending(): boolean {
    if (this.producer.outbox.busy) return true;
    return this.waiting > 0 && this.#partitions.some((partition) => partition.awaitsSweep);
  }

  #nextChange(): Promise<void> {
    this.#change ??= Promise.withResolvers();
    return this.#change.promise;
  }

  /** Wakes whatever waits for publishes to move on. */
  changed(): void {
    this.#change?.resolve();
    this.#change = undefined;
  }

  flushing(): Promise<unknown> | undefined {
    return this.context.scheduler.latest(`topic ${this.name}`) ??
      (this.#sending ? this.#nextChange() : this.keys.flushing() ?? this.schedule.flushing());
  }

  /** Resolves once the stream is open, after the calls so far if it is not yet. */
  opened(): Promise<void> {
    if (this.#opened) return RESOLVED;
    return this.#toBeOpened ??= this.hold(RESOLVED, true).finally(() =>
      this.#toBeOpened = undefined
    );
  }

  /** Opens the stream, creating it or giving it the stated options if need be. */
  async #open(stated = this.#stated): Promise<void> {
    const state = (await this.stream.fetchState(changesOf(stated)))!;
    const changes = changesOf(stated, state.limits);
    const conflict = conflictWith(this.name, changes, state.limits.partitions);
    if (conflict) throw conflict;
    // A user who may not change streams can still use one as it is.
    const adapted = await this.stream.adapt(state).catch((error) => {
      if (error instanceof Unanswered) throw error;
      this.host.report(error);
      return state;
    });
    this.#applyState(await this.stream.update(adapted, changes));
    if (state.info.config.num_replicas > 1) this.context.checkCluster(state.version);
    this.#config = { ...this.#config, clone: changes.clone ?? false };
    this.#stated = stated;
    this.#opened = true;
  }

  /** The server has answered a question about the stream, so it is not silent. */
  answered(): void {
    this.#answers++;
  }

  #applyState(state: StreamState): void {
    this.answered();
    this.#config = { ...this.#config, ...state.limits };
    const epoch = this.#state?.epoch;
    if (epoch !== undefined && epoch !== state.epoch) this.#onDeleted();
    this.#state = state;
    if (epoch === state.epoch) return;
    this.#partitions = Array.from({ length: state.limits.partitions }, (_, index) => {
      const room = this.#config.capacity + this.#config.retainMessages - state.held(index);
      return new Partition(this, index, state.epoch, room);
    });
  }

  /** Fetches the stream's state. If the stream was deleted, ends its publishes and subscribers. */
  async refresh(): Promise<StreamState | undefined> {
    let state = await this.stream.fetchState();
    if (state === undefined && !this.provisional) {
      // A node of a cluster may report a stream missing that has only just been made.
      await this.context.link.sleep(CONFIRM_MS);
      state = await this.stream.fetchState();
    }
    if (state && (this.provisional || state.epoch === this.#state!.epoch)) {
      this.#applyState(state);
      return state;
    }
    if (!this.provisional) this.#onDeleted();
  }

  /** Another broker has deleted the stream. */
  #onDeleted(): void {
    this.#rejectPublishes(() => topicDeleted("publish to", this.name));
    this.#partitions = [];
    this.#state = undefined;
    this.#opened = false;
    for (const subscriber of [...this.subscribers]) subscriber.deleted("topic");
  }

  append(entry: NatsEntry, options: AppendOptions): PendingPublish {
    if (entry.idempotencyKey !== undefined) entry.keyHash = hashOf(entry.idempotencyKey);
    entry.encoded = bodyOf(entry, this.context.codec, this.context.link.maxPayload);
    const publish = new PendingPublish(entry, options);
    if (this.#opened && !this.calls.busy) this.#produce(publish);
    else this.#produceWhenOpen(publish);
    return publish;
  }

  #produce(publish: PendingPublish): void {
    this.producer.add(publish, this.#partitions[this.route(publish.entry.key)]!);
  }

  /** Queues a publish behind the calls that are under way, and opens the stream for it. */
  #produceWhenOpen(publish: PendingPublish): void {
    const fail = (error: Error) => {
      this.calls.giveUp(error);
      this.#rejectPublishes(() => error);
    };
    const proceed = () => {
      if (!publish.queued) return; // It has been rejected meanwhile.
      publish.dequeue();
      this.#produce(publish);
    };
    if (!this.calls.busy) this.#serialize(() => this.#open().catch(fail));
    this.limitWaiting();
    // The calls before it may not have needed the stream, or may have failed to open it.
    this.calls.addPublish(
      publish,
      () => this.#opened ? proceed() : this.#open().then(proceed, fail),
    );
  }

  /**
   * Publishes past `maxWaiting` are not refused at once, since only the server knows that there is
   * no room. This refuses them if it falls silent.
   */
  limitWaiting(): void {
    const heard = () => this.published + this.#answers;
    const before = heard();
    this.#verdictTimer ??= startBackgroundTimer(VERDICT_MS, () => {
      this.#verdictTimer = undefined;
      if (!this.calls.busy && this.waiting === 0) return;
      if (heard() > before) return this.limitWaiting();
      const { capacity, retainMessages, partitions, maxWaiting } = this.#config;
      const room = (capacity + retainMessages) * partitions;
      this.calls.rejectPending(() => topicFull(this.name, 0, [], maxWaiting), room + maxWaiting);
      for (const partition of this.#partitions) partition.refuseImpatient();
      this.changed();
    });
  }

  /** Room is made a whole purge at a time, so there is nothing to gain by waiting. */
  awaitRoom(): undefined {}

  /** A message of `partition` was settled or a consumer has gone, so there may be more to purge. */
  released(partition: Partition): void {
    partition.released();
    if (partition.queue.size > 0) this.purger.sweepNow();
    else this.purger.sweepLater();
    this.schedule.released();
  }

  override rejectPending(error: () => Error): void {
    this.schedule.stop();
    this.#rejectPublishes(error);
  }

  #rejectPublishes(error: () => Error): void {
    super.rejectPending(error);
    this.calls.rejectPending(error);
    for (const { queue } of this.#partitions) queue.rejectAll(error);
    this.producer.outbox.rejectPending(error);
    this.changed();
  }

  protected connect(subscriber: Subscriber, from: StartPosition): Promise<void> {
    const opened = () => this.#opening = undefined;
    const subscribe = (earlier?: Promise<unknown>) =>
      this.#serialize(async () => {
        await earlier;
        if (!this.subscribers.has(subscriber)) return;
        if (!this.#opened) await (this.#opening ??= this.#open().finally(opened));
        await (subscriber.group ? subscribeAsGroup : subscribeAlone)(this, subscriber, from);
      }, "callTogether");
    return subscriber.group
      ? this.context.scheduler.inOrder(`group ${subscriber.group.name}`, subscribe)
      : subscribe();
  }

  override unsubscribe(subscriber: Subscriber): void {
    super.unsubscribe(subscriber);
    if (subscriber.group) this.context.memberships.get(subscriber.group.name)?.leave(subscriber);
  }

  /**
   * Looks at the stream after the calls so far, and has later calls and publishes wait for `until`.
   * If it is to `open` the stream, it creates one that is missing.
   */
  hold(until: Promise<unknown>, open: boolean): Promise<void> {
    return new Promise((resolve, reject) => {
      this.#serialize(async () => {
        if (this.#opened || !open) await this.refresh(); // Another broker may have deleted it.
        if (!this.#opened && open) await this.#open();
        resolve();
        await until;
      }).catch(reject);
    });
  }

  configure(stated: () => StatedConfig): Promise<void> {
    return this.#serialize(async () => {
      await this.#open(stated());
      await this.purger.sweep();
    });
  }

  /** Asks where each partition ends. If `due`, after the publishes that now wait for room. */
  async ends(due: boolean): Promise<number[]> {
    const { ends, newest } = await this.#serialize(async () => {
      const ends = await this.#fetchEnds();
      return { ends, newest: this.#partitions.map(({ queue }) => queue.newest) };
    });
    if (!due || !newest.some(Boolean)) return ends;
    await Promise.allSettled(newest.map((publish) => publish?.promise));
    return await this.#serialize(() => this.#fetchEnds());
  }

  async #fetchEnds(): Promise<number[]> {
    const state = await this.refresh();
    return await Promise.all(this.#partitions.map(async (partition) => {
      const end = await this.stream.endOf(state!, partition.index);
      const moved = () => [...partition.cursors].map((cursor) => cursor.endOfMoved());
      partition.extendTo(end ?? Math.max(0, ...await Promise.all(moved())));
      return partition.end;
    }));
  }

  describe(): Promise<TopicState> {
    return this.#serialize(async () => {
      if (this.provisional) await this.refresh();
      const consumers = await this.purger.sweep();
      const state = await this.refresh();
      return state ? statsOf(this, state, consumers) : { held: 0, scheduled: 0, partitions: [] };
    });
  }

  /** The store sweeps all topics at once, open or not. */
  expire(): void {}

  delete(): Promise<void> {
    this.purger.stop();
    this.forget();
    const scheduling = this.context.scheduleCalls.latest(this.stream.token);
    return this.#serialize(async () => {
      await scheduling;
      await this.context.scheduler.latest(`consumers ${this.stream.name}`);
      const exists = await this.stream.fetchState() !== undefined;
      // A broker that had not noticed an earlier deletion may have left these without a stream.
      await this.context.scheduled.removeAll(this.stream.token);
      await this.keys.records.delete();
      if (!exists) return;
      await dropGroupsOf(this.context, this.stream);
      await this.stream.delete();
    });
  }

  /** Stops all work on it, except for the publishes that are being sent. */
  forget(): void {
    this.#forgotten = true;
    this.#verdictTimer?.cancel();
    this.context.removeTopic(this);
    this.schedule.stop();
    for (const subscriber of this.subscribers) {
      if (subscriber.group) this.context.memberships.get(subscriber.group.name)?.leave(subscriber);
    }
    for (const { cursors } of this.#partitions) {
      for (const cursor of [...cursors]) cursor.close();
    }
    this.purger.finish();
    // An empty call makes closing, and any later handle of the topic, wait for those publishes.
    if (this.producer.outbox.busy) this.#serialize(async () => {});
  }
}
