import { changesOf, conflictWith, type StatedConfig, type TopicConfig } from "../storage/config.ts";
import type { Host, StartPosition, Subscriber, Topic, TopicState } from "../storage/engine.ts";
import type { Entry } from "../storage/entry.ts";
import type { AppendOptions, PendingPublish } from "../storage/publish_queue.ts";
import { isExact, locate, startOn } from "../storage/start.ts";
import { BaseTopic } from "../storage/topic.ts";
import type { LocalPartition } from "./partition.ts";

/** A topic that this process owns. A partition comes into being with its first message. */
export abstract class LocalTopic<Log extends LocalPartition = LocalPartition> extends BaseTopic
  implements Topic {
  #config: TopicConfig;
  /** By index, with holes. */
  protected readonly logs: Log[] = [];

  constructor(name: string, config: TopicConfig, host: Host) {
    super(name, host);
    this.#config = config;
  }

  /** Sets this life of the topic apart from any other of its name. */
  abstract readonly epoch: string;
  protected abstract createPartition(index: number): Log;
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

  configure(stated: () => StatedConfig): void {
    const changes = changesOf(stated(), this.config);
    const conflict = conflictWith(this.name, changes, this.config.partitions);
    if (conflict) throw conflict;
    const config = { ...this.config, ...changes };
    this.logs.forEach((log) => log.compact()); // Or what is settled might become history.
    this.saveConfig(config);
    this.#config = config;
    this.logs.forEach((log) => log.review());
  }

  describe(): TopicState {
    const partitions = Array.from({ length: this.config.partitions }, (_, index) => {
      const log = this.logs[index];
      log?.compact();
      return { start: log?.start ?? 0, end: log?.end ?? 0 };
    });
    return { partitions, held: this.logs.reduce((sum, log) => sum + log.held, 0) };
  }

  expire(): void {
    this.logs.forEach((log) => log.compact());
  }

  append(entry: Entry, options: AppendOptions): PendingPublish | undefined {
    const index = this.route(entry.key);
    return (this.logs[index] ?? this.#open(index)).append(entry, options);
  }

  #open(index: number): Log {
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

  rejectPending(error: () => Error): void {
    this.logs.forEach((log) => log.queue.rejectAll(error));
  }

  protected connect(subscriber: Subscriber, from: StartPosition, named: boolean): void {
    const start = startOn(this, from, named);
    if (isExact(start)) return this.#connectAt(subscriber, start);
    this.logs.forEach((log) => {
      if (start === "latest") return log.attach(subscriber, log.end);
      log.compact();
      log.attach(subscriber, start === "earliest" ? log.start : log.timeline.seek(+start));
    });
  }

  #connectAt(subscriber: Subscriber, start: number | { after: string }): void {
    // A partition that is not in use yet is made only to check `start` against.
    const log = this.logs[0] ?? this.createPartition(0);
    log.compact();
    const { offset, missed } = locate(this.name, start, log, subscriber.skips);
    if (log !== this.logs[0]) return;
    const cursor = log.attach(subscriber, offset);
    if (missed > 0) cursor.skipTo(offset, missed);
  }
}
