import type { TopicConfig } from "./config.ts";
import type { Host, MaybePromise, StartPosition, Subscriber } from "./engine.ts";
import { duplicateOf, type Entry, type KeyUse, type Receipt } from "./entry.ts";
import { partitionOf } from "./partitioner.ts";
import type { AppendOptions, PendingPublish } from "./publish_queue.ts";
import { Repeats } from "./repeats.ts";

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
  #repeats: Repeats | undefined;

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

  abstract append(entry: Entry, options: AppendOptions): PendingPublish | undefined;

  appendOnce(entry: Entry, options: AppendOptions): PendingPublish | undefined {
    const key = entry.idempotencyKey!;
    const repeat = this.#repeats?.join(entry, options);
    if (repeat !== undefined) return repeat;
    const first = this.recall(key);
    if (first !== undefined) return void (entry.duplicate = duplicateOf(first));
    const publish = this.append(entry, options);
    if (publish === undefined) this.remember(key, entry);
    else (this.#repeats ??= new Repeats(this)).add(publish);
    return publish;
  }

  /** Whether a publish with that idempotency key is under way, so that another would wait. */
  isPublishing(key: string): boolean {
    return this.#repeats?.has(key) === true;
  }

  /** The receipt that a key was first used with, if that can be told at once. */
  protected recall(_key: string): Receipt | undefined {
    return undefined;
  }

  /** A key has been used. An engine that stores it with the message has nothing to do. */
  remember(_key: string, _use: KeyUse): void {}

  rejectPending(error: () => Error): void {
    this.#repeats?.rejectAll(error);
  }

  /** Attaches a cursor for each partition in use. */
  protected abstract connect(
    subscriber: Subscriber,
    from: StartPosition,
    named: boolean,
  ): MaybePromise<void>;

  subscribe(subscriber: Subscriber, from: StartPosition, named: boolean): MaybePromise<void> {
    this.addSubscriber(subscriber);
    return this.connect(subscriber, from, named);
  }

  addSubscriber(subscriber: Subscriber): void {
    this.#subscribers ??= new Set();
    this.#subscribers.add(subscriber);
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
