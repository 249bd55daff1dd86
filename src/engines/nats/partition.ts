// What this broker knows of one partition. The server has the last word on room, but waiting for
// its refusals would waste a pipeline each time, so publishes are let in on an estimate.

import type { Blocker } from "../../storage/engine.ts";
import { Ids } from "../../storage/ids.ts";
import {
  type PendingPublish,
  PublishQueue,
  type QueuedPartition,
} from "../../storage/publish_queue.ts";
import type { BaseTopic } from "../../storage/topic.ts";
import type { NatsCursor } from "./cursor.ts";

export class Partition implements QueuedPartition {
  readonly index: number;
  readonly subject: string;
  readonly epoch: string;
  readonly ids: Ids;
  readonly queue: PublishQueue;
  readonly cursors: Set<NatsCursor> = new Set();
  /** The offset after the newest message that is known of. */
  end = 0;
  /** How many more publishes should fit. */
  room = 0;
  /** Publishes that have been let in, and those of them that are over, ever. */
  admitted = 0;
  finished = 0;
  /** Whether a look found it full, and nothing here has been settled since. */
  full = false;
  /** Whether the last look found any consumer, and how many looks there have been. */
  followed = false;
  looks = 0;
  /** Counts the times that something was settled here. */
  releases = 0;
  /** Everything before this is purged. */
  purged = 0;
  /** Publishes that may not wait, but are in the queue until a look confirms that it is full. */
  impatient: PendingPublish[] = [];
  #blockers: Blocker[] = [];

  constructor(topic: BaseTopic, index: number, subject: string, epoch: string) {
    this.index = index;
    this.subject = subject;
    this.epoch = epoch;
    this.ids = new Ids(epoch, index);
    this.queue = new PublishQueue(topic, this);
  }

  /** Whether publishes wait that may well have room. */
  get undecided(): boolean {
    return this.queue.size > 0 && (!this.full || this.impatient.length > 0);
  }

  /** Returns a test of whether the publishes made so far are over, or wait for a subscriber. */
  checkpoint(): () => boolean {
    const { admitted, looks } = this;
    return () =>
      this.followed && this.queue.size > 0 && this.looks > looks + 1
        ? this.finished >= admitted
        : this.finished === this.admitted && !this.undecided;
  }

  blockers(): Blocker[] {
    return this.#blockers;
  }

  /** A look has found it full, behind `blockers`. `asked` were impatient before it began. */
  block(blockers: Blocker[], current: boolean, asked: number): void {
    this.#blockers = blockers;
    if (current) this.full = true;
    for (const publish of this.impatient.splice(0, asked)) {
      if (publish.queued) publish.reject(this.queue.refusal(publish.options));
    }
  }

  wake(): void {
    for (const cursor of this.cursors) cursor.wake();
  }
}
