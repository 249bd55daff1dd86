// Decides whether a publish goes to the outbox or waits in its partition's queue.

import type { PendingPublish } from "../../storage/publish_queue.ts";
import { wakeAll } from "./context.ts";
import { Outbox } from "./outbox.ts";
import type { Partition } from "./partition.ts";
import type { NatsTopic } from "./topic.ts";

export class Producer {
  readonly outbox: Outbox;
  readonly #topic: NatsTopic;

  constructor(topic: NatsTopic) {
    this.#topic = topic;
    this.outbox = new Outbox(topic.context.api, topic, this);
  }

  offer(publish: PendingPublish, partition: Partition): void {
    if (partition.queue.size > 0 || partition.room <= 0) {
      return this.#wait(publish, partition, false);
    }
    this.outbox.add(publish, partition);
    const { config: { capacity }, purger } = this.#topic;
    // Early, so that a steady publisher finds room without a pause.
    if (partition.room === Math.floor(capacity / 2) && partition.room > 100) purger.sweepNow();
  }

  #wait(publish: PendingPublish, partition: Partition, first: boolean): void {
    const { context, purger } = this.#topic;
    const { queue } = partition;
    const patient = queue.mayWait(publish.options);
    if (!patient) partition.impatient.push(publish);
    queue.add(publish, first);
    if (queue.size === 1) {
      partition.full = false;
      // Batches stop lingering, and a drain stops holding cursors back.
      if (context.aiming > 0) wakeAll(context);
      else partition.wake();
    }
    if (queue.size === 1 || !patient) purger.sweepNow();
  }

  /** Lets in the publishes that there is room for. */
  admit(partition: Partition): void {
    for (let publish; partition.room > 0 && (publish = partition.queue.shift());) {
      this.outbox.add(publish, partition);
      this.#topic.purger.resetBackoff();
    }
    if (partition.queue.size === 0) partition.impatient = [];
  }

  stored(publish: PendingPublish, partition: Partition, offset: number): void {
    const { entry } = publish;
    entry.id = partition.ids.at(offset);
    entry.partition = partition.index;
    entry.offset = offset;
    partition.end = Math.max(partition.end, offset + 1);
    for (const cursor of partition.cursors) cursor.expect(offset);
    if (this.#topic.context.aiming > 0) partition.wake();
    this.#topic.countPublished(1);
    this.#topic.purger.sweepLater();
    publish.resolve();
  }

  /** The partition is full after all. The publishes are in the order they were made. */
  bounced(publishes: PendingPublish[], partition: Partition): void {
    partition.room = 0;
    for (const publish of publishes.reverse()) this.#wait(publish, partition, true);
    this.#topic.purger.sweepNow();
  }
}
