import { isDate } from "../base/rules.ts";
import { changesOf, conflictWith, type StatedConfig, type TopicConfig } from "../storage/config.ts";
import type {
  Host,
  MaybePromise,
  StartPosition,
  Subscriber,
  Topic,
  TopicState,
} from "../storage/engine.ts";
import type { Entry, KeyUse, Receipt } from "../storage/entry.ts";
import { Ids } from "../storage/ids.ts";
import type { AppendOptions, PendingPublish } from "../storage/publish_queue.ts";
import { isExact, locate, startOn } from "../storage/start.ts";
import { BaseTopic } from "../storage/topic.ts";
import type { LocalPartition } from "./partition.ts";
import type { LocalSchedule } from "./schedule.ts";

/** A topic that this process owns. A partition comes into being with its first message. */
export abstract class LocalTopic<Log extends LocalPartition = LocalPartition> extends BaseTopic
  implements Topic {
  #config: TopicConfig;
  #schedule: LocalSchedule | undefined;
  /** By index, with holes. */
  protected readonly logs: Log[] = [];

  constructor(name: string, config: TopicConfig, host: Host) {
    super(name, host);
    this.#config = config;
  }

  /** Sets this life of the topic apart from any other of its name. */
  abstract readonly epoch: string;
  abstract readonly losesDataIfForgotten: boolean;
  protected abstract createPartition(index: number): Log;
  protected abstract createSchedule(): LocalSchedule;
  abstract delete(): void;

  // For an engine that stores topics.
  verify(): void {}
  forget(): void {}
  /** Stores options before they take effect, or throws. */
  protected saveConfig(_config: TopicConfig): void {}

  get config(): TopicConfig {
    return this.#config;
  }

  get provisional(): boolean {
    return false;
  }

  get schedule(): LocalSchedule {
    return this.#schedule ??= this.createSchedule();
  }

  /** Where an idempotency key was used, if it is remembered. */
  protected abstract useOf(key: string): KeyUse | undefined;

  protected override recall(key: string): Receipt | undefined {
    const use = this.useOf(key);
    if (use === undefined) return undefined;
    // Another broker may have begun the partition.
    const ids = this.logs[use.partition]?.ids ?? new Ids(this.epoch, use.partition);
    return { ...use, topic: this.name, id: ids.at(use.offset) };
  }

  /** How many messages are scheduled. */
  protected get scheduled(): number {
    return this.#schedule?.size ?? 0;
  }

  configure(stated: () => StatedConfig): MaybePromise<void> {
    const changes = changesOf(stated(), this.config);
    const conflict = conflictWith(this.name, changes, this.config.partitions);
    if (conflict) throw conflict;
    const config = { ...this.config, ...changes };
    this.logs.forEach((log) => log.compact()); // Or what is settled might become history.
    this.saveConfig(config);
    this.applyConfig(config);
  }

  protected applyConfig(config: TopicConfig): void {
    this.#config = config;
    this.logs.forEach((log) => log.review());
  }

  describe(): TopicState {
    const partitions = Array.from({ length: this.config.partitions }, (_, index) => {
      const log = this.logs[index];
      log?.compact();
      return { start: log?.start ?? 0, end: log?.end ?? 0 };
    });
    const held = this.logs.reduce((sum, log) => sum + log.held, 0);
    return { partitions, held, scheduled: this.scheduled };
  }

  expire(): void {
    this.logs.forEach((log) => log.compact());
  }

  append(entry: Entry, options: AppendOptions): PendingPublish | undefined {
    const index = this.route(entry.key);
    return (this.logs[index] ?? this.openPartition(index)).append(entry, options);
  }

  protected openPartition(index: number): Log {
    const log = this.logs[index] = this.createPartition(index);
    for (const subscriber of this.subscribers) log.attach(subscriber, 0);
    return log;
  }

  awaitRoom(partition: number): Promise<void> | undefined {
    return this.logs[partition]?.awaitRoom();
  }

  flushing(): Promise<void> | undefined {
    return this.waiting > 0 ? this.logs.find((log) => log?.grace)?.grace : undefined;
  }

  override rejectPending(error: () => Error): void {
    this.#schedule?.stop();
    super.rejectPending(error);
    this.logs.forEach((log) => log.queue.rejectAll(error));
  }

  protected connect(subscriber: Subscriber, from: StartPosition, named: boolean): void {
    const start = startOn(this, from, named);
    const { offsets, missed } = this.#locate(start, subscriber.skips);
    this.logs.forEach((log, index) => {
      const cursor = log.attach(subscriber, offsets[index]!);
      if (missed > 0) cursor.skipTo(offsets[index]!, missed);
    });
  }

  planSeek(from: StartPosition): (subscriber: Subscriber) => void {
    const { offsets } = this.#locate(from, false);
    return (subscriber) => {
      this.addSubscriber(subscriber);
      // Moving the group on another topic may have let time pass, and history with it.
      this.logs.forEach((log, i) => log.attach(subscriber, Math.max(offsets[i]!, log.start), true));
    };
  }

  /** Where `from` is in each partition, and how many messages one that `skips` misses there. */
  #locate(from: StartPosition, skips: boolean): { offsets: number[]; missed: number } {
    if (from === "latest") return { offsets: this.logs.map(({ end }) => end), missed: 0 };
    this.logs.forEach((log) => log.compact());
    if (isExact(from)) {
      // A partition that is not in use yet is made only to check `from` against.
      const log = this.logs[0] ?? this.createPartition(0);
      const { offset, missed } = locate(this.name, from, log, skips);
      return { offsets: [offset], missed };
    }
    const offsets = this.logs.map((log) => isDate(from) ? log.timeline.seek(+from) : log.start);
    return { offsets, missed: 0 };
  }
}
