import type { Receipt } from "../../storage/entry.ts";
import type { PendingPublish } from "../../storage/publish_queue.ts";
import { Outbox } from "./outbox.ts";
import type { Partition } from "./partition.ts";
import type { NatsEntry, Outgoing } from "./round.ts";
import type { NatsTopic } from "./topic.ts";

/** Decides whether a publish goes to the outbox, to be sent, or waits in its partition's queue. */
export class Producer {
  readonly outbox: Outbox;
  readonly #topic: NatsTopic;

  constructor(topic: NatsTopic) {
    this.#topic = topic;
    this.outbox = new Outbox(topic, this);
  }

  add(publish: PendingPublish, partition: Partition): void {
    if (partition.queue.size > 0 || partition.room <= 0) {
      return this.#enqueue(publish, partition, false);
    }
    this.outbox.add(publish, partition);
    const { config, purger } = this.#topic;
    const { room } = partition;
    // Purge at half full, so that a steady publisher finds room without a pause.
    if (room === Math.floor(config.capacity / 2) && room > 100) purger.sweepNow();
  }

  #enqueue(publish: PendingPublish, partition: Partition, front: boolean): void {
    const { context, purger, keys } = this.#topic;
    const mayWait = partition.enqueue(publish, front);
    if ((publish.entry as NatsEntry).keyHash !== undefined) {
      keys.resolveIfRepeat({ publish, partition });
    }
    if (partition.queue.size === 1) {
      // Now that a publisher waits, batches stop lingering and cursors may pass frozen ends.
      if (context.endsFrozen) context.wakeCursors();
      else partition.wake();
    }
    if (partition.queue.size === 1 || !mayWait) purger.sweepNow();
    if (!mayWait) this.#topic.limitWaiting();
  }

  /** Moves to the outbox the queued publishes that there is room for. */
  admit(partition: Partition): void {
    while (true) {
      const publish = partition.dequeue();
      if (publish === undefined) return;
      this.outbox.add(publish, partition);
      this.#topic.purger.resetBackoff();
    }
  }

  /** The server has stored a publish at `offset`. */
  stored(outgoing: Outgoing, offset: number): void {
    const { publish, partition } = outgoing;
    const entry: NatsEntry = publish.entry;
    partition.countFinished(1);
    entry.id = partition.ids.at(offset);
    entry.partition = partition.index;
    entry.offset = offset;
    partition.extendTo(offset + 1);
    for (const cursor of partition.cursors) cursor.published(offset);
    if (this.#topic.context.endsFrozen) partition.wake();
    this.#topic.countPublished(1);
    this.#topic.purger.sweepLater();
    if (entry.keyHash === undefined) publish.resolve();
    else this.#topic.keys.stored(outgoing);
  }

  /** A publish turns out to be a repeat. */
  repeated({ publish, partition }: Outgoing, receipt: Receipt): void {
    partition.countFinished(1);
    publish.resolve(receipt);
  }

  /** The partition is full after all. Puts `publishes`, oldest first, at the front of its queue. */
  requeue(publishes: PendingPublish[], partition: Partition): void {
    partition.clearRoom();
    for (const publish of publishes.reverse()) this.#enqueue(publish, partition, true);
    this.#topic.purger.sweepNow();
  }
}
