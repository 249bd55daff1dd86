import type { TopicConfig } from "./config.ts";
import type { Host, MaybePromise, StartPosition, Subscriber } from "./engine.ts";
import { partitionOf } from "./partitioner.ts";

const NOBODY: ReadonlySet<Subscriber> = new Set();

/** The part of a `Topic` that is the same on every engine. */
export abstract class BaseTopic {
  readonly name: string;
  readonly host: Host;
  abstract readonly config: TopicConfig;
  #published = 0;
  #waiting = 0;
  #subscribers: Set<Subscriber> | undefined;
  #keyless = 0;

  constructor(name: string, host: Host) {
    this.name = name;
    this.host = host;
  }

  get published(): number {
    return this.#published;
  }

  get waiting(): number {
    return this.#waiting;
  }

  get subscribers(): ReadonlySet<Subscriber> {
    return this.#subscribers ?? NOBODY;
  }

  countPublished(count: number): void {
    this.#published += count;
  }

  countWaiting(change: number): void {
    this.#waiting += change;
  }

  /** Attaches a cursor for each partition in use. */
  protected abstract connect(
    subscriber: Subscriber,
    from: StartPosition,
    named: boolean,
  ): MaybePromise<void>;

  subscribe(subscriber: Subscriber, from: StartPosition, named: boolean): MaybePromise<void> {
    this.#subscribers ??= new Set();
    this.#subscribers.add(subscriber);
    return this.connect(subscriber, from, named);
  }

  unsubscribe(subscriber: Subscriber): void {
    this.#subscribers?.delete(subscriber);
  }

  /** The partition for a message. Those without a key take turns. */
  protected route(key: string | undefined): number {
    const { partitions } = this.config;
    if (partitions === 1) return 0;
    return key === undefined ? this.#keyless++ % partitions : partitionOf(key, partitions);
  }
}
