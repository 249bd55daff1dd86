import { cannot } from "../../base/check.ts";
import {
  changesOf,
  conflictWith,
  DEFAULT_CONFIG,
  type StatedConfig,
  type TopicConfig,
} from "../../storage/config.ts";
import type { StartPosition, Subscriber, Topic, TopicState } from "../../storage/engine.ts";
import type { Entry } from "../../storage/entry.ts";
import { type AppendOptions, PendingPublish } from "../../storage/publish_queue.ts";
import { BaseTopic } from "../../storage/topic.ts";
import { CONFIRM_MS } from "./api.ts";
import type { NatsContext } from "./context.ts";
import { bodyOf } from "./format.ts";
import { dropGroupsOf } from "./groups.ts";
import { Partition } from "./partition.ts";
import { Producer } from "./producer.ts";
import { Purger } from "./purger.ts";
import { SerialQueue } from "./serial_queue.ts";
import { statsOf } from "./stats.ts";
import { type StreamState, TopicStream } from "./stream.ts";
import { subscribeAlone, subscribeAsGroup } from "./subscribe.ts";

/** A topic that is kept in a stream. Nothing is known of the stream until a call opens it. */
export class NatsTopic extends BaseTopic implements Topic {
  readonly context: NatsContext;
  readonly stream: TopicStream;
  readonly purger: Purger;
  readonly producer: Producer;
  readonly #calls = new SerialQueue();
  #config: TopicConfig;
  #partitions: readonly Partition[] = [];
  #stated: StatedConfig;
  /** Whether the stated options have been applied. Stats read a topic without doing so. */
  #opened = false;
  #forgotten = false;
  #epoch: string | undefined;
  #change: PromiseWithResolvers<void> | undefined;

  constructor(context: NatsContext, name: string, stated: StatedConfig) {
    super(name, context.host);
    this.#config = { ...DEFAULT_CONFIG, ...changesOf(stated) };
    this.context = context;
    this.stream = new TopicStream(context, name);
    this.purger = new Purger(this);
    this.producer = new Producer(this);
    this.#stated = stated;
  }

  get config(): TopicConfig {
    return this.#config;
  }

  /** Empty until the stream is open. */
  get partitions(): readonly Partition[] {
    return this.#partitions;
  }

  get forgotten(): boolean {
    return this.#forgotten;
  }

  get provisional(): boolean {
    return this.#epoch === undefined;
  }

  verify(): void {
    const { closedError } = this.context.api;
    if (closedError) throw closedError;
  }

  /**
   * Runs `work` after all earlier calls, including those on an earlier handle of the topic, and
   * after the earlier publishes that do not wait for a subscriber.
   */
  #serialize<T>(work: () => Promise<T>): Promise<T> {
    if (!this.#forgotten) this.context.addTopic(this);
    return this.context.scheduler.inOrder(
      `topic ${this.name}`,
      (earlier) =>
        new Promise<T>((resolve, reject) => {
          this.#calls.add(async () => {
            await earlier;
            for (const passed of this.#partitions.map((partition) => partition.checkpoint())) {
              while (!passed()) await this.#nextChange();
            }
            await work().then(resolve, reject);
            this.changed();
          });
        }),
    );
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
      (this.#sending ? this.#nextChange() : undefined);
  }

  /** Opens the stream, creating it or giving it the stated options if need be. */
  async #open(stated = this.#stated): Promise<void> {
    const state = (await this.stream.fetchState(changesOf(stated)))!;
    const changes = changesOf(stated, state.limits);
    const conflict = conflictWith(this.name, changes, state.limits.partitions);
    if (conflict) throw conflict;
    this.#applyState(await this.stream.update(state, changes));
    this.#config = { ...this.#config, clone: changes.clone ?? false };
    this.#stated = stated;
    this.#opened = true;
  }

  #applyState(state: StreamState): void {
    this.#config = { ...this.#config, ...state.limits };
    if (state.epoch === this.#epoch) return;
    if (this.#epoch !== undefined) this.#onDeleted();
    this.#epoch = state.epoch;
    this.#partitions = Array.from({ length: state.limits.partitions }, (_, index) => {
      const room = this.#config.capacity + this.#config.retainMessages - state.held(index);
      return new Partition(this, index, state.epoch, room);
    });
  }

  /** Fetches the stream's state. If the stream was deleted, ends its publishes and subscribers. */
  async refresh(): Promise<StreamState | undefined> {
    let state = await this.stream.fetchState();
    if (state === undefined && this.#epoch !== undefined) {
      // A node of a cluster may report a stream missing that has only just been made.
      await this.context.api.sleep(CONFIRM_MS);
      state = await this.stream.fetchState();
    }
    if (state && (this.#epoch === undefined || state.epoch === this.#epoch)) {
      this.#applyState(state);
      return state;
    }
    if (this.#epoch !== undefined) this.#onDeleted();
  }

  /** Another broker has deleted the stream. */
  #onDeleted(): void {
    this.rejectPending(() =>
      new Error(`${cannot("publish to", this.name)}: the topic was deleted`)
    );
    this.#partitions = [];
    this.#epoch = undefined;
    this.#opened = false;
    for (const subscriber of [...this.subscribers]) subscriber.deleted("topic");
  }

  append(entry: Entry, options: AppendOptions): PendingPublish {
    entry.encoded = bodyOf(entry, this.context.codec, this.context.api.maxPayload);
    const publish = new PendingPublish(entry, options);
    if (this.#opened && !this.#calls.busy) this.#produce(publish);
    else this.#produceWhenOpen(publish);
    return publish;
  }

  #produce(publish: PendingPublish): void {
    this.producer.add(publish, this.#partitions[this.route(publish.entry.key)]!);
  }

  /** Queues a publish behind the calls that are under way, and opens the stream for it. */
  #produceWhenOpen(publish: PendingPublish): void {
    const fail = (error: Error) => this.rejectPending(() => error);
    const proceed = () => {
      if (!publish.queued) return; // It has been rejected meanwhile.
      publish.dequeue();
      this.#produce(publish);
    };
    if (!this.#calls.busy) this.#serialize(() => this.#open().catch(fail));
    // The calls before it may not have needed the stream, or may have failed to open it.
    this.#calls.addPublish(
      publish,
      () => this.#opened ? proceed() : this.#open().then(proceed, fail),
    );
  }

  /** Room is made a whole purge at a time, so there is nothing to gain by waiting. */
  awaitRoom(): undefined {}

  /** A message of `partition` was settled or a consumer has gone, so there may be more to purge. */
  released(partition: Partition): void {
    partition.released();
    if (partition.queue.size > 0) this.purger.sweepNow();
    else this.purger.sweepLater();
  }

  rejectPending(error: () => Error): void {
    this.#calls.rejectPending(error);
    for (const { queue } of this.#partitions) queue.rejectAll(error);
    this.producer.outbox.rejectPending(error);
    this.changed();
  }

  protected connect(subscriber: Subscriber, from: StartPosition): Promise<void> {
    const subscribe = (earlier?: Promise<unknown>) =>
      this.#serialize(async () => {
        await earlier;
        if (!this.subscribers.has(subscriber)) return;
        if (!this.#opened) await this.#open();
        if (subscriber.group) await subscribeAsGroup(this, subscriber, from);
        else await subscribeAlone(this, subscriber, from);
      });
    return subscriber.group
      ? this.context.scheduler.inOrder(`group ${subscriber.group.name}`, subscribe)
      : subscribe();
  }

  /** Opens the stream after the calls so far, and has later calls and publishes wait for `until`. */
  openAndHold(until: Promise<unknown>): Promise<void> {
    return new Promise((resolve, reject) => {
      this.#serialize(async () => {
        if (this.#opened) await this.refresh(); // Another broker may have deleted it.
        if (!this.#opened) await this.#open();
        resolve();
        await until;
      }).catch(reject);
    });
  }

  configure(stated: StatedConfig): Promise<void> {
    return this.#serialize(async () => {
      await this.#open(stated);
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
      const end = await this.stream.endOf(state!, partition.index) ?? 0;
      partition.extendTo(end);
      return partition.end;
    }));
  }

  describe(): Promise<TopicState> {
    return this.#serialize(async () => {
      if (this.provisional) await this.refresh();
      const consumers = await this.purger.sweep();
      const state = await this.refresh();
      return state
        ? statsOf(this.stream, state, consumers, this.subscribers)
        : { held: 0, partitions: [] };
    });
  }

  /** The store sweeps all topics at once, open or not. */
  expire(): void {}

  delete(): Promise<void> {
    this.forget();
    return this.#serialize(async () => {
      if (await this.stream.fetchState() === undefined) return;
      await dropGroupsOf(this.context, this.stream);
      await this.stream.delete();
    });
  }

  /** Stops all work on it, except for the publishes that are being sent. */
  forget(): void {
    this.#forgotten = true;
    this.purger.stop();
    this.context.removeTopic(this);
    for (const { cursors } of this.#partitions) {
      for (const cursor of [...cursors]) cursor.close();
    }
    // An empty call makes closing, and any later handle of the topic, wait for those publishes.
    if (this.producer.outbox.busy) this.#serialize(async () => {});
  }
}
