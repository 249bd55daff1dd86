// While a publish with an idempotency key is under way, no one knows whether it will use the key up.
// So its repeats wait. If it is accepted they are duplicates, and if not the oldest takes over.

import { onAbort } from "../base/abort.ts";
import { Queue } from "../base/queue.ts";
import { duplicateOf, type Entry, type Receipt, receiptOf } from "./entry.ts";
import { type AppendOptions, PendingPublish } from "./publish_queue.ts";
import type { BaseTopic } from "./topic.ts";

interface UnderWay {
  readonly first: PendingPublish;
  readonly repeats: Queue<PendingPublish>;
}

/** One topic's publishes that have an idempotency key, and are not accepted yet. */
export class Repeats {
  readonly #topic: BaseTopic;
  readonly #byKey = new Map<string, UnderWay>();

  constructor(topic: BaseTopic) {
    this.#topic = topic;
  }

  has(key: string): boolean {
    return this.#byKey.has(key);
  }

  /** If a publish with the key of `entry` is under way, returns one that waits for it. */
  join(entry: Entry, options: AppendOptions): PendingPublish | undefined {
    const underWay = this.#byKey.get(entry.idempotencyKey!);
    if (underWay === undefined) return undefined;
    const queue = underWay.first.position?.queue;
    if (queue && !queue.mayWait(options)) throw queue.refusal(options);
    const { signal } = options;
    const repeat = new PendingPublish(entry, options);
    const place = underWay.repeats.push(repeat);
    const abortWatch = signal && onAbort(signal, () => repeat.reject(signal.reason));
    if (queue) this.#topic.countWaiting(1);
    repeat.enqueued(() => {
      place.cancel();
      abortWatch?.cancel();
      if (queue) this.#topic.countWaiting(-1);
    });
    return repeat;
  }

  /** Has repeats of `first` wait for it. */
  add(first: PendingPublish, repeats: Queue<PendingPublish> = new Queue()): void {
    const key = first.entry.idempotencyKey!;
    this.#byKey.set(key, { first, repeats });
    first.onEnd((receipt) => {
      this.#byKey.delete(key);
      if (receipt) this.#accepted(key, receipt, repeats);
      else this.#handOver(first, repeats);
    });
  }

  #accepted(key: string, receipt: Receipt, repeats: Queue<PendingPublish>): void {
    this.#topic.remember(key, receipt);
    for (const repeat of repeats.values()) {
      repeat.dequeue();
      repeat.resolve(duplicateOf(receipt));
    }
  }

  #handOver(first: PendingPublish, repeats: Queue<PendingPublish>): void {
    while (repeats.size > 0) {
      const heir = repeats.first!.value;
      const { entry, options } = heir;
      const onRejected = (error: unknown) => heir.reject(error);
      try {
        if (options.signal?.aborted) throw options.signal.reason;
        heir.dequeue();
        const publish = this.#topic.append(entry, {
          ...options,
          onRejected,
          ignoresMaxWaiting: true,
          replaces: first,
        });
        if (publish === undefined) {
          heir.resolve();
          return this.#accepted(entry.idempotencyKey!, receiptOf(entry), repeats);
        }
        publish.onEnd((receipt) => receipt && heir.resolve(receipt));
        return this.add(publish, repeats);
      } catch (error) {
        heir.reject(error);
      }
    }
  }

  /** Rejects the repeats, so that none takes over. */
  rejectAll(error: () => Error): void {
    for (const { repeats } of this.#byKey.values()) {
      while (repeats.size > 0) repeats.first!.value.reject(error());
    }
  }
}
