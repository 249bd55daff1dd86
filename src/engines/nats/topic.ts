import { cannot } from "../../base/check.ts";
import {
  changesOf,
  DEFAULT_CONFIG,
  type StatedConfig,
  type TopicConfig,
} from "../../storage/config.ts";
import type { StartPosition, Subscriber, Topic, TopicState } from "../../storage/engine.ts";
import type { Entry } from "../../storage/entry.ts";
import { type AppendOptions, PendingPublish } from "../../storage/publish_queue.ts";
import { BaseTopic } from "../../storage/topic.ts";
import type { Context } from "./context.ts";
import { bodyOf } from "./format.ts";
import { dropGroupsOf } from "./groups.ts";
import { Partition } from "./partition.ts";
import { Producer } from "./producer.ts";
import { Purger } from "./purger.ts";
import { SerialQueue } from "./serial_queue.ts";
import { statsOf } from "./stats.ts";
import { type StreamState, TopicStream } from "./stream.ts";
import { subscribeAlone, subscribeAsGroup } from "./subscribe.ts";

/** A topic that is a stream. Nothing is known of it until the first call has opened that. */
export class NatsTopic extends BaseTopic implements Topic {
  config: TopicConfig;
  readonly context: Context;
  readonly stream: TopicStream;
  readonly purger: Purger;
  /** Empty until the stream is open. */
  partitions: readonly Partition[] = [];
  readonly producer: Producer;
  readonly #calls = new SerialQueue();
  #stated: StatedConfig;
  /** Whether those have been applied. Stats read a topic without doing so. */
  #opened = false;
  #epoch: string | undefined;
  #change: PromiseWithResolvers<void> | undefined;

  constructor(context: Context, name: string, stated: StatedConfig) {
    super(name, context.host);
    this.config = { ...DEFAULT_CONFIG, ...changesOf(stated) };
    this.context = context;
    this.stream = new TopicStream(context, name);
    this.purger = new Purger(context, this);
    this.producer = new Producer(this);
    this.#stated = stated;
  }

  get provisional(): boolean {
    return this.#epoch === undefined;
  }

  verify(): void {
    const { closedError } = this.context.api;
    if (closedError) throw closedError;
  }

  /** Runs `work` in the order of calls, counting those on an earlier handle of the topic. */
  #serialize<T>(work: () => Promise<T>): Promise<T> {
    if (!this.purger.stopped) this.context.topics.add(this);
    return this.context.scheduler.inOrder(
      `topic ${this.name}`,
      (earlier) =>
        new Promise<T>((resolve, reject) => {
          this.#calls.add(async () => {
            await earlier;
            for (const passed of this.partitions.map((partition) => partition.checkpoint())) {
              while (!passed()) await this.#nextChange();
            }
            await work().then(resolve, reject);
            this.changed();
          });
        }),
    );
  }

  get #sending(): boolean {
    return this.producer.outbox.busy ||
      this.waiting > 0 && this.partitions.some((log) => log.undecided);
  }

  #nextChange(): Promise<void> {
    return (this.#change ??= Promise.withResolvers()).promise;
  }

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
    const conflict = this.conflictWith(changes, state.limits.partitions);
    if (conflict) throw conflict;
    this.#adopt(await this.stream.update(state, changes));
    this.config = { ...this.config, clone: changes.clone ?? false };
    this.#stated = stated;
    this.#opened = true;
  }

  #adopt(state: StreamState): void {
    this.config = { ...this.config, ...state.limits };
    if (state.epoch === this.#epoch) return;
    if (this.#epoch !== undefined) this.#lose();
    this.#epoch = state.epoch;
    this.partitions = Array.from({ length: state.limits.partitions }, (_, index) => {
      const partition = new Partition(this, index, this.stream.subject(index), state.epoch);
      partition.room = this.config.capacity + this.config.retainMessages - state.held(index);
      return partition;
    });
  }

  async refresh(): Promise<StreamState | undefined> {
    const state = await this.stream.fetchState();
    if (state && (this.#epoch === undefined || state.epoch === this.#epoch)) {
      return this.#adopt(state), state;
    }
    if (this.#epoch !== undefined) this.#lose();
  }

  /** Another broker has deleted the stream. */
  #lose(): void {
    this.rejectPending(() =>
      new Error(`${cannot("publish to", this.name)}: the topic was deleted`)
    );
    this.partitions = [];
    this.#epoch = undefined;
    this.#opened = false;
    for (const subscriber of [...this.subscribers]) subscriber.deleted("topic");
  }

  append(entry: Entry, options: AppendOptions): PendingPublish {
    entry.encoded = bodyOf(entry, this.context.codec, this.context.api.maxPayload);
    const publish = new PendingPublish(entry, options);
    const offer = () => this.producer.offer(publish, this.partitions[this.route(entry.key)]!);
    if (this.#opened && !this.#calls.busy) return offer(), publish;
    const fail = (error: Error) => this.rejectPending(() => error);
    const pass = () => {
      if (!publish.queued) return;
      publish.dequeue();
      offer();
    };
    if (!this.#calls.busy) this.#serialize(() => this.#open().catch(fail));
    // What came before it may not have needed the stream, or may have failed to open it.
    this.#calls.hold(publish, () => this.#opened ? pass() : this.#open().then(pass, fail));
    return publish;
  }

  /** Room is made a whole purge at a time, so there is nothing to gain by waiting. */
  awaitRoom(): undefined {}

  released(partition: Partition): void {
    partition.releases++;
    partition.full = false;
    if (partition.queue.size > 0) this.purger.sweepNow();
    else this.purger.sweepLater();
  }

  rejectPending(error: () => Error): void {
    this.#calls.rejectPending(error);
    for (const { queue } of this.partitions) queue.rejectAll(error);
    this.producer.outbox.rejectPending(error);
    this.changed();
  }

  protected connect(subscriber: Subscriber, from: StartPosition): Promise<void> {
    const follow = (earlier?: Promise<unknown>) =>
      this.#serialize(async () => {
        await earlier;
        if (!this.subscribers.has(subscriber)) return;
        if (!this.#opened) await this.#open();
        await (subscriber.group ? subscribeAsGroup : subscribeAlone)(this, subscriber, from);
      });
    return subscriber.group
      ? this.context.scheduler.inOrder(`group ${subscriber.group.name}`, follow)
      : follow();
  }

  configure(stated: StatedConfig): Promise<void> {
    return this.#serialize(async () => {
      await this.#open(stated);
      await this.purger.sweep();
    });
  }

  async ends(patient: boolean): Promise<number[]> {
    const waiting = () => this.partitions.map(({ queue }) => queue.newest);
    const [ends, newest] = await this.#serialize(async () =>
      [await this.#ends(), waiting()] as const
    );
    if (!patient || !newest.some(Boolean)) return ends;
    await Promise.allSettled(newest.map((publish) => publish?.promise));
    return await this.#serialize(() => this.#ends());
  }

  async #ends(): Promise<number[]> {
    const state = await this.refresh();
    return await Promise.all(this.partitions.map(async (partition) => {
      const end = await this.stream.endOf(state!, partition.index) ?? 0;
      return partition.end = Math.max(partition.end, end);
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

  delete(): Promise<void> {
    this.forget();
    return this.#serialize(async () => {
      if (await this.stream.fetchState() === undefined) return;
      await dropGroupsOf(this.context, this.stream);
      await this.stream.delete();
    });
  }

  /** Stops all work on it, once what is in flight is through. */
  forget(): void {
    this.purger.stop();
    this.context.topics.delete(this);
    for (const { cursors } of this.partitions) for (const cursor of [...cursors]) cursor.close();
    if (this.producer.outbox.busy) this.#serialize(async () => {});
  }
}
