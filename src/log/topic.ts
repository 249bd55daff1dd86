import type { Entry } from "../storage/entry.ts";
import type { Follower, StartPosition } from "../storage/follower.ts";
import type { Admission, Ticket } from "../storage/line.ts";
import { isExact, locate, startOn } from "../storage/start.ts";
import {
  changesOf,
  type Stated,
  Topic,
  type TopicConfig,
  type TopicShape,
} from "../storage/topic.ts";
import type { LocalPartition } from "./partition.ts";

/** A topic that this process owns. A partition comes into being with its first message. */
export abstract class LocalTopic<Log extends LocalPartition = LocalPartition> extends Topic {
  /** By index, with holes. */
  protected readonly logs: Log[] = [];

  /** Sets this life of the topic apart from any other of its name. */
  abstract readonly epoch: string;
  protected abstract createPartition(index: number): Log;

  append(entry: Entry, admission: Admission): Ticket | undefined {
    const index = this.route(entry.key);
    return (this.logs[index] ?? this.#open(index)).append(entry, admission);
  }

  #open(index: number): Log {
    const log = this.logs[index] = this.createPartition(index);
    for (const follower of this.followers) log.attach(follower, 0);
    return log;
  }

  protected connect(follower: Follower, from: StartPosition, named: boolean): void {
    const start = startOn(this, from, named);
    if (isExact(start)) {
      const log = this.logs[0] ?? this.createPartition(0);
      log.tidy();
      const { offset, missed } = locate(this.name, start, log, follower.skips);
      if (log !== this.logs[0]) return;
      const feed = log.attach(follower, offset);
      if (missed > 0) feed.reader.skip(missed, offset);
      return;
    }
    this.logs.forEach((log) => {
      if (start !== "latest") log.tidy();
      log.attach(
        follower,
        start === "latest" ? log.end : start === "earliest" ? log.start : log.seek(+start),
      );
    });
  }

  /** Stores options before they take effect, or throws. */
  protected keep?(config: TopicConfig): void;

  configure(stated: Stated): void {
    const changes = changesOf(stated, this.config);
    const conflict = this.conflictWith(changes, this.config.partitions);
    if (conflict) throw conflict;
    const config = { ...this.config, ...changes };
    this.keep?.(config);
    this.config = config;
    this.logs.forEach((log) => log.review());
  }

  describe(): TopicShape {
    const partitions = Array.from({ length: this.config.partitions }, (_, index) => {
      const log = this.logs[index];
      log?.tidy();
      return { start: log?.start ?? 0, end: log?.end ?? 0 };
    });
    return { partitions, held: partitions.reduce((sum, { start, end }) => sum + end - start, 0) };
  }

  settling(): Promise<void> | undefined {
    return this.waiting > 0 ? this.logs.find((log) => log?.grace)?.grace : undefined;
  }

  turnAway(error: () => Error): void {
    this.logs.forEach((log) => log.line.turnAway(error));
  }
}
