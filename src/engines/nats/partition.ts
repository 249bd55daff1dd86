// What this broker knows of one partition. Only the server knows for sure whether there is room,
// but each refusal wastes a whole round. So publishes are admitted on an estimate, which
// every sweep of the purger corrects.

import type { Blocker } from "../../storage/engine.ts";
import { Ids } from "../../storage/ids.ts";
import {
  type PendingPublish,
  PublishQueue,
  type QueuedPartition,
} from "../../storage/publish_queue.ts";
import type { NatsCursor } from "./cursor.ts";
import type { NatsTopic } from "./topic.ts";

/** A partition's counts as a sweep begins, to tell what has changed by the time it ends. */
interface Snapshot {
  readonly finished: number;
  readonly releases: number;
  readonly impatient: number;
}

export class Partition implements QueuedPartition {
  readonly index: number;
  readonly subject: string;
  readonly epoch: string;
  readonly ids: Ids;
  readonly queue: PublishQueue;
  readonly #cursors = new Set<NatsCursor>();
  #end = 0;
  #purgedUpTo = 0;
  #room: number;
  /** Places that are kept for scheduled messages, and are not in `#room`. */
  #reserved = 0;
  #lastId: string | undefined;
  /** How many publishes have ever been admitted to the outbox, and how many have left it. */
  #admitted = 0;
  #finished = 0;
  /** Whether a sweep found it full, and this broker has released nothing since. */
  #full = false;
  /** Whether the last sweep found any consumer. */
  #hasConsumers = false;
  #sweeps = 0;
  #releases = 0;
  /** Publishes that may not wait, but are in the queue until a sweep confirms that it is full. */
  #impatient: PendingPublish[] = [];
  #blockers: Blocker[] = [];

  constructor(topic: NatsTopic, index: number, epoch: string, room: number) {
    this.index = index;
    this.subject = topic.stream.subject(index);
    this.epoch = epoch;
    this.ids = new Ids(epoch, index);
    this.queue = new PublishQueue(topic, this);
    this.#room = room;
  }

  /** The offset after the newest message that this broker knows of. */
  get end(): number {
    return this.#end;
  }

  extendTo(end: number): void {
    this.#end = Math.max(this.#end, end);
  }

  // Cursors.

  get cursors(): ReadonlySet<NatsCursor> {
    return this.#cursors;
  }

  attach(cursor: NatsCursor): void {
    this.#cursors.add(cursor);
  }

  detach(cursor: NatsCursor): void {
    this.#cursors.delete(cursor);
  }

  wake(): void {
    for (const cursor of this.#cursors) cursor.wake();
  }

  /** A message was settled or a consumer has gone, so a sweep may find room. */
  released(): void {
    this.#releases++;
    this.#full = false;
  }

  // Publishing.

  /** An estimate of how many more publishes fit. */
  get room(): number {
    return this.#room;
  }

  /** How many scheduled messages fit. */
  get reservedRoom(): number {
    return Math.min(this.#reserved, this.#room + this.#reserved);
  }

  /** Keeps `count` places from other publishes, which would otherwise take each as it comes free. */
  reserve(count: number): void {
    this.#room += this.#reserved - count;
    this.#reserved = count;
  }

  /** The server has refused a publish for lack of room. */
  clearRoom(): void {
    this.#room = -this.#reserved;
  }

  countAdmitted(): void {
    this.#room--;
    this.#admitted++;
  }

  /** `count` admitted publishes are stored, rejected or back in the queue. */
  countFinished(count: number): void {
    this.#finished += count;
  }

  /** The id that this broker last stored a message with. */
  get lastId(): string | undefined {
    return this.#lastId;
  }

  storedWithId(id: string): void {
    this.#lastId = id;
  }

  /** Queues a publish until the next sweep at least. Returns whether it may wait longer. */
  enqueue(publish: PendingPublish, front: boolean): boolean {
    const mayWait = this.queue.mayWait(publish.options);
    if (!mayWait) this.#impatient.push(publish);
    this.queue.add(publish, front);
    if (this.queue.size === 1) this.#full = false;
    return mayWait;
  }

  /** Takes out the oldest queued publish, if there is room for it. */
  dequeue(): PendingPublish | undefined {
    const publish = this.#room > 0 ? this.queue.shift() : undefined;
    if (this.queue.size === 0) this.#impatient = [];
    return publish;
  }

  /** Whether publishes are queued that the next sweep may admit or refuse. */
  get awaitsSweep(): boolean {
    return this.queue.size > 0 && (!this.#full || this.#impatient.length > 0);
  }

  /** Returns a test of whether the publishes made so far are finished, or wait for a subscriber. */
  checkpoint(): () => boolean {
    const admitted = this.#admitted;
    const sweeps = this.#sweeps;
    return () => {
      // What is still queued after a sweep that began after the checkpoint waits for a subscriber.
      const heldBack = this.#hasConsumers && this.queue.size > 0 && this.#sweeps > sweeps + 1;
      if (heldBack) return this.#finished >= admitted;
      return this.#finished === this.#admitted && !this.awaitsSweep;
    };
  }

  blockers(): Blocker[] {
    return this.#blockers;
  }

  // Sweeps.

  /** Everything before this offset is purged. */
  get purgedUpTo(): number {
    return this.#purgedUpTo;
  }

  purged(offset: number): void {
    this.#purgedUpTo = offset;
  }

  snapshot(): Snapshot {
    const impatient = this.#impatient.length;
    return { finished: this.#finished, releases: this.#releases, impatient };
  }

  /** A sweep found `free` places. Publishes unfinished `before` it may still take some of them. */
  swept(before: Snapshot, free: number, hasConsumers: boolean): void {
    this.#room = free - this.#reserved - (this.#admitted - before.finished);
    this.#full = false;
    this.#hasConsumers = hasConsumers;
    this.#sweeps++;
  }

  /** A sweep found it full. Refuses the publishes that may not wait and were queued `before` it. */
  block(before: Snapshot, blockers: Blocker[]): void {
    this.#blockers = blockers;
    if (before.releases === this.#releases) this.#full = true;
    this.refuseImpatient(before.impatient);
  }

  /** Refuses the oldest `count` of the queued publishes that may not wait. */
  refuseImpatient(count = Infinity): void {
    for (const publish of this.#impatient.splice(0, count)) {
      if (publish.queued) publish.reject(this.queue.refusal(publish.options));
    }
  }
}
