import { onAbort } from "../base/abort.ts";
import { timestamp } from "../base/pace.ts";
import { type Cancel, Place, Queue } from "../base/queue.ts";
import type { Blocker, Wait } from "./engine.ts";
import { type Entry, type Receipt, receiptOf } from "./entry.ts";
import { topicFull } from "./errors.ts";
import type { BaseTopic } from "./topic.ts";

/** How a publish behaves if it cannot be accepted at once. */
export interface AppendOptions {
  readonly wait?: boolean | undefined;
  readonly signal?: AbortSignal | undefined;
  /** Hears of a rejection synchronously, in time to withdraw the publishes behind it. */
  readonly onRejected?: ((error: unknown) => void) | undefined;
  /** Whether it is one of a series that has to be accepted in order, whatever the partitions. */
  readonly inSeries?: boolean;
  /** Whether it waits even past `maxWaiting`, because something else bounds it. */
  readonly ignoresMaxWaiting?: boolean;
  /** Since when it has been waiting elsewhere. It goes before the publishes made after that. */
  readonly since?: number;
  /** A publish that is being withdrawn, and whose place in the queue this one takes. */
  readonly replaces?: PendingPublish;
}

/** Where a publish waits for room. */
interface Position {
  readonly queue: PublishQueue;
  readonly place: Place<PendingPublish>;
  readonly since: number;
}

let serials = 0;

/** A publish that is not yet accepted. */
export class PendingPublish {
  /** Rises with each publish that is made. */
  readonly serial: number = serials++;
  readonly entry: Entry;
  readonly options: AppendOptions;
  readonly promise: Promise<Receipt>;
  #resolve!: (receipt: Receipt) => void;
  #reject!: (error: unknown) => void;
  #leaveQueue: (() => void) | undefined;
  #position: Position | undefined;
  #onEnd: ((receipt: Receipt | undefined) => void) | undefined;

  constructor(entry: Entry, options: AppendOptions) {
    this.entry = entry;
    this.options = options;
    this.promise = new Promise((resolve, reject) => {
      this.#resolve = resolve;
      this.#reject = reject;
    });
  }

  /** Whether it waits in a queue, rather than just for storage. */
  get queued(): boolean {
    return this.#leaveQueue !== undefined;
  }

  /** Set while it waits for room. */
  get position(): Position | undefined {
    return this.#position;
  }

  /** It has been put in a queue, which `leave` takes it out of. */
  enqueued(leave: () => void, position?: Position): void {
    this.#leaveQueue = leave;
    this.#position = position;
  }

  /** Takes it out of the queue that it is in, if any. */
  dequeue(): void {
    const leave = this.#leaveQueue;
    this.#leaveQueue = this.#position = undefined;
    leave?.();
  }

  /** Calls `callback` the moment it is accepted, or without a receipt just before it is rejected. */
  onEnd(callback: (receipt: Receipt | undefined) => void): void {
    const earlier = this.#onEnd;
    this.#onEnd = (receipt) => {
      earlier?.(receipt);
      callback(receipt);
    };
  }

  #end(receipt: Receipt | undefined): void {
    const callback = this.#onEnd;
    this.#onEnd = undefined;
    callback?.(receipt);
  }

  /** Without a `receipt`, the entry must have been stamped. */
  resolve(receipt: Receipt = receiptOf(this.entry)): void {
    this.#resolve(receipt);
    if (this.#onEnd !== undefined) this.#end(receipt);
  }

  reject(error: unknown): void {
    this.#end(undefined);
    this.dequeue();
    this.#reject(error);
    if (this.options.onRejected === undefined) return;
    this.promise.catch(() => {});
    this.options.onRejected(error);
  }
}

/** What a {@linkcode PublishQueue} needs of its partition, local or remote. */
export interface QueuedPartition {
  readonly index: number;
  /** The subscriptions that keep it full. */
  blockers(): Blocker[];
  /** Wakes its cursors, since a drain may be waiting for a publish that is now withdrawn. */
  wake(): void;
}

/** The publishes that wait for room in one partition, in the order they were made. */
export class PublishQueue implements Wait {
  readonly who = "Publishers are";
  readonly #topic: BaseTopic;
  readonly #partition: QueuedPartition;
  readonly #publishes = new Queue<PendingPublish>();
  #admitted = 0;
  #stall: Cancel | undefined;

  constructor(topic: BaseTopic, partition: QueuedPartition) {
    this.#topic = topic;
    this.#partition = partition;
  }

  get size(): number {
    return this.#publishes.size;
  }

  get newest(): PendingPublish | undefined {
    return this.#publishes.last?.value;
  }

  mayWait({ wait, ignoresMaxWaiting }: AppendOptions): boolean {
    const { waiting, config } = this.#topic;
    return wait !== false && (ignoresMaxWaiting || waiting < config.maxWaiting);
  }

  /** The error for a publish that may not wait. */
  refusal(options: AppendOptions): Error {
    return topicFull(
      this.#topic.name,
      this.#partition.index,
      this.blockers().map(({ name }) => name),
      options.wait === false ? undefined : this.#topic.config.maxWaiting,
    );
  }

  /** Adds a publish at the back, or at the `front`. Its signal takes it out again. */
  add(publish: PendingPublish, front = false): void {
    const { signal, since, replaces } = publish.options;
    const place = new Place(publish);
    const replaced = replaces?.position?.queue === this ? replaces.position : undefined;
    const next = replaced?.place ?? (front ? this.#publishes.first : this.#firstAfter(since));
    if (next === undefined) this.#publishes.append(place);
    else this.#publishes.prepend(place, next);
    const abortWatch = signal && onAbort(signal, () => {
      publish.reject(signal.reason);
      this.#partition.wake();
    });
    this.#topic.countWaiting(1);
    this.#stall ??= this.#topic.host.watch(this);
    publish.enqueued(() => {
      place.cancel();
      abortWatch?.cancel();
      this.#topic.countWaiting(-1);
      if (this.size > 0) return;
      this.#stall!.cancel();
      this.#stall = undefined;
    }, { queue: this, place, since: replaced?.since ?? since ?? timestamp() });
  }

  #firstAfter(time: number | undefined): Place<PendingPublish> | undefined {
    if (time === undefined) return undefined;
    let place = this.#publishes.first;
    while (place !== undefined && place.value.position!.since <= time) place = place.next;
    return place;
  }

  /** Takes out the oldest publish. */
  shift(): PendingPublish | undefined {
    while (this.size > 0) {
      const publish = this.#publishes.first!.value;
      const { signal } = publish.options;
      if (!signal?.aborted) {
        publish.dequeue();
        this.#admitted++;
        return publish;
      }
      // The same abort made room, by ending a subscription, before it reached this publish.
      publish.reject(signal.reason);
    }
  }

  rejectAll(error: () => Error): void {
    if (this.size === 0) return;
    while (this.size > 0) this.shift()?.reject(error());
    this.#partition.wake();
  }

  backlog(): number {
    return -this.#admitted;
  }

  blockers(): Blocker[] {
    return this.#partition.blockers();
  }
}
