// Between commits a broker knows the log only as it was when it last caught up. So whatever it decides
// then is checked again inside the commit: the room for a publish, its idempotency key, whether a due
// message is still there, and how much can be deleted.

import type { LocalCursor } from "../../../log/cursor.ts";
import { OVERTAKEN } from "../../../log/schedule.ts";
import type { Subscriber } from "../../../storage/engine.ts";
import { duplicateOf, type Entry } from "../../../storage/entry.ts";
import type { AppendOptions, PendingPublish } from "../../../storage/publish_queue.ts";
import type { StoredConsumer } from "../consumers.ts";
import { type PartitionRow, SqlitePartition } from "../partition.ts";
import type { PlaceWriter, Position } from "../place.ts";
import { type DueEntry, isDue } from "../schedule.ts";
import { SharedCursor } from "./cursor.ts";
import type { DrainEnds } from "./drains.ts";
import { Holds } from "./holds.ts";
import { Ownership } from "./ownership.ts";
import type { SharedTopic } from "./topic.ts";
import { Turns } from "./turns.ts";

/**
 * The first offset that anyone still needs. It takes a partition, this broker, and the most to return.
 * Other brokers' subscriptions that skip do not count.
 */
const LEAST_HOLD = `SELECT max(start, min(
    coalesce((SELECT min(frontier) FROM positions WHERE partition = ?1), ?3),
    coalesce((SELECT min(frontier) FROM holds
      WHERE partition = ?1 AND (broker = ?2 OR NOT skips)), ?3),
    ?3)) FROM partitions WHERE id = ?1`;

export class SharedPartition extends SqlitePartition {
  declare readonly topic: SharedTopic;
  readonly ownership: Ownership = new Ownership(this);
  readonly turns: Turns = new Turns(this);
  readonly holds: Holds = new Holds(this);
  #storedStart = 0;
  #refreshing = false;
  /** Whether another broker has changed it since the staged publishes were given room. */
  #contested = false;
  /** What is to become of the staged publishes that the commit under way has left out. */
  #leftOut: (() => void)[] = [];

  /** `start` as the file had it at the last look. */
  get storedStart(): number {
    return this.#storedStart;
  }

  get drainEnds(): DrainEnds | undefined {
    return this.topic.store.drains.endsOf(this);
  }

  get full(): boolean {
    return !this.fits(1);
  }

  // Following the file.

  override load(row: PartitionRow): void {
    const known = this.stored;
    this.#storedStart = row.start;
    super.load(row);
    this.holds.follow();
    // Its maker may have stored a hold for a subscription of this broker that has ended since.
    if (!known && this.holds.own !== undefined) this.touch();
  }

  /** Another broker has changed it. */
  refresh(row: PartitionRow): void {
    const before = this.end;
    this.#contested = this.#refreshing = true;
    try {
      this.load(row);
      if (this.end > before) this.topic.store.drains.growing(this, before);
      this.ownership.follow();
      // A cursor may have moved back, so what can go is worked out anew.
      this.restore(row.start, this.end);
      for (const cursor of this.cursors()) this.#skipDeleted(cursor);
      this.grown();
      this.review();
      if (this.end > before) this.turns.passed();
    } finally {
      this.#refreshing = false;
    }
  }

  #skipDeleted(cursor: LocalCursor): void {
    const start = this.#storedStart;
    if (cursor instanceof SharedCursor && cursor.subscriber.skips && cursor.frontier < start) {
      cursor.skipTo(start);
    }
  }

  /** Only a message that is too old to keep can be gone. */
  protected override missing(): number {
    return 0;
  }

  /** Whoever frees messages deletes them, so what follows from another's commit is in no hurry. */
  protected override discard(): void {
    if (this.#refreshing) this.topic.store.writer.addLazily(this);
    else this.touch();
  }

  // Publishing.

  override append(entry: Entry, options: AppendOptions): PendingPublish | undefined {
    const { config: { capacity, maxWaiting }, store: { writer } } = this.topic;
    // Without a subscriber there is always room, so nothing else bounds those that wait for the lock.
    if (this.staged >= capacity + maxWaiting && !options.ignoresMaxWaiting) {
      // A `publishAll` stages many at a time, and a moment's wait must not cut it short.
      if (options.inSeries ? writer.lock.waitingLong : writer.blocked) {
        throw this.queue.refusal(options);
      }
    }
    return super.append(entry, options);
  }

  /** Takes on a publish that had room elsewhere, or earlier. */
  resubmit(publish: PendingPublish, front = false): void {
    const { signal, wait, ignoresMaxWaiting } = publish.options;
    if (signal?.aborted) return publish.reject(signal.reason);
    if (!front && this.queue.size === 0 && this.#keepsRoom(publish)) {
      return void this.write(publish.entry, publish.options, publish);
    }
    this.queue.add(publish, front);
    if (!front) this.review();
    const mayWait = wait !== false && (ignoresMaxWaiting || this.topic.config.maxWaiting > 0);
    if (!mayWait && publish.queued) publish.reject(this.queue.refusal(publish.options));
  }

  /** Takes out the staged publishes. */
  takeStaged(): PendingPublish[] {
    return this.publishes.splice(0);
  }

  /** Rejects the staged publishes whose signal has aborted. */
  dropAborted(): void {
    const aborted = this.#takeOut(({ options }) => options.signal?.aborted === true);
    for (const publish of aborted) publish.reject(publish.options.signal!.reason);
    if (aborted.length === 0) return;
    this.review();
    this.wake();
  }

  #takeOut(unwanted: (publish: PendingPublish) => boolean): PendingPublish[] {
    const { publishes } = this;
    const taken: PendingPublish[] = [];
    let kept = 0;
    for (const publish of publishes) {
      if (unwanted(publish)) taken.push(publish);
      else publishes[kept++] = publish;
    }
    publishes.length = kept;
    return taken;
  }

  override insert(now: number): void {
    this.#takeOut((publish) => this.#isOvertaken(publish));
    while (this.#contested && this.staged > 0 && !this.fits(this.staged)) {
      if (this.#keepsRoom(this.publishes.at(-1)!)) break;
      const publish = this.publishes.pop()!;
      const due = isDue(publish.entry);
      this.#leftOut.push(() => due ? publish.reject(OVERTAKEN) : this.resubmit(publish, true));
    }
    this.#contested = false;
    if (this.staged > 0) this.topic.store.feed.tell("work", this.topic.name, this.index);
    super.insert(now);
  }

  /**
   * A `publishAll` is stored in order. If one of its messages went back to waiting, later ones would
   * pass it in other partitions. So they keep the room that they were given, even past the capacity.
   */
  #keepsRoom({ options }: PendingPublish): boolean {
    return options.inSeries === true && this.topic.config.partitions > 1;
  }

  #isOvertaken(publish: PendingPublish): boolean {
    const { sequence, idempotencyKey }: DueEntry = publish.entry;
    const { db, feed } = this.topic.store;
    if (sequence !== undefined) {
      feed.tell("schedule", this.topic.name);
      if (!db.get("SELECT 1 FROM scheduled WHERE sequence = ?", sequence)) {
        this.#leftOut.push(() => publish.reject(OVERTAKEN));
        return true;
      }
    }
    const first = idempotencyKey === undefined ? undefined : this.topic.recall(idempotencyKey);
    if (first) this.#leftOut.push(() => publish.resolve(duplicateOf(first)));
    return first !== undefined;
  }

  override conclude(error: Error | undefined): void {
    const leftOut = this.#leftOut.splice(0);
    this.topic.store.drains.growing(this, this.end);
    // First, so that they are back in the queue before it is given room.
    for (const end of leftOut) end();
    super.conclude(error);
    if (leftOut.length === 0) return;
    this.review();
    this.wake();
  }

  protected override grow(count: number): void {
    const ends = this.drainEnds;
    if (count > 0) {
      if (ends) ends.own = this.end + count;
      this.turns.served();
      this.ownership.grown();
    }
    super.grow(count);
  }

  // Saving.

  /** Has the next commit save what its cursors hold. */
  touch(): void {
    this.topic.store.writer.add(this);
  }

  /** Others go by the stored holds, so they must not lag. */
  prepare(): void {
    this.compact();
  }

  /** A topic that was not stored yet may have been evicted, or turned out to have fewer partitions. */
  get exists(): boolean {
    const { deleted, open, config } = this.topic;
    return !deleted && (open || this.stored) && this.index < config.partitions;
  }

  override save(): void {
    if (!this.exists) return;
    if (!this.stored) {
      this.dropId(); // If an earlier commit has failed, its id may have gone to another.
      super.save();
      this.holds.seed();
      this.#contested = true; // Its publishes were given room before it had these holds.
      this.topic.store.ownerships.add(this.ownership);
    }
    this.holds.save();
  }

  override trim(): void {
    if (!this.exists) return;
    const { name, store: { db, brokers, feed } } = this.topic;
    // The file has the last word, since a topic that is not open, or a closed broker, misses new readers.
    if (this.start > this.#storedStart) {
      const [row] = db.tuples<[number]>(LEAST_HOLD, this.id, brokers.id, this.start);
      if (row && row[0] < this.start) this.restore(row[0], this.end);
    }
    super.trim();
    feed.tell("progress", name, this.index);
  }

  override saved(): void {
    if (!this.exists) return;
    this.#storedStart = this.start;
    super.saved();
  }

  override savePosition(place: PlaceWriter, position: Position): boolean {
    return this.ownership.savePosition(place, position);
  }

  override noteReach(place: PlaceWriter, reach: number): void {
    this.topic.store.writer.noteReach(this.id, place.consumer.id, reach);
    place.markUnsaved(); // The next commit clears the note.
  }

  // Cursors.

  /** Attaches a subscriber outside a command. `known` is where the log ended when it was evicted. */
  rejoin(subscriber: Subscriber, known: number): void {
    if (subscriber.group) return void this.attach(subscriber, 0);
    const held = Math.max(this.holds.own ?? this.end, known);
    this.#skipDeleted(this.attach(subscriber, Math.min(held, this.end)));
  }

  protected override createCursor(
    subscriber: Subscriber,
    position: number,
    moved: boolean,
  ): LocalCursor {
    const { consumers, writer } = this.topic.store;
    const { group } = subscriber;
    if (group === undefined && this.stored) this.touch();
    // A group gets a new place only from a call that has the lock, and only where there is a row.
    if (group && !(writer.inCommand && this.stored)) {
      const consumer = writer.inCommand ? consumers.of(subscriber) : consumers.find(group.name);
      return this.ownership.standby(subscriber, consumer);
    }
    return super.createCursor(subscriber, position, moved);
  }

  protected override resume(subscriber: Subscriber, group: StoredConsumer): LocalCursor {
    return this.ownership.standby(subscriber, group);
  }

  protected override newCursor(
    subscriber: Subscriber,
    consumer: StoredConsumer,
    position: number,
  ): SharedCursor {
    return new SharedCursor(this, subscriber, consumer, position);
  }

  closed(cursor: SharedCursor): void {
    if (!this.stored || this.topic.deleted) return;
    if (cursor.subscriber.group) this.ownership.closed(cursor);
    else this.touch();
  }
}
