import { RESOLVED } from "../base/pace.ts";
import type { Cancel } from "../base/queue.ts";
import { itemsOf, type SmallSet, withItem, withoutItem } from "../base/small_set.ts";
import type { Cursor, GroupSpec, Subscriber, Topic } from "../storage/engine.ts";
import type { Entry, LetterRef, Stub } from "../storage/entry.ts";
import { PAUSED } from "../storage/errors.ts";
import type { Consumer } from "./consumer.ts";
import { KeyReader } from "./key_reader.ts";
import type { Lane, Source } from "./lane.ts";
import type { Member } from "./member.ts";
import type { PartitionReader } from "./partition_reader.ts";
import { PartitionSource } from "./partition_source.ts";
import { RedriveSource } from "./redrive_source.ts";
import type { SubscriptionStats } from "./types.ts";
import { UnorderedReader } from "./unordered_reader.ts";

const ELSEWHERE = "it is read by another broker, which is slow, frozen or not on this topic";

const READERS = { partition: PartitionSource, key: KeyReader, none: UnorderedReader };
const NO_MISHAPS = { retried: 0, deadLettered: 0, skipped: 0 };

/** One consumer's share of one topic: a reader for each partition, and the counters of `stats`. */
export class Assignment implements Subscriber {
  declare readonly consumer: Consumer;
  readonly topic: Topic;
  #readers: SmallSet<PartitionReader>;
  #redrives: RedriveSource | undefined;
  /** Set when it closes. */
  #unreadAtClose: number | undefined;
  #restarts = 0;
  /** What has taken over from it, if the group has been moved. */
  #successor: Assignment | undefined;
  /** The cursors that are stopped or replaced, each with the lanes that have found it so. */
  #stopped: WeakMap<Source["cursor"], Lane[]> | undefined;
  #inFlight = 0;
  #acknowledged = 0;
  /** Made when first needed, since most assignments never count any of these. */
  #mishaps: typeof NO_MISHAPS | undefined;

  constructor(consumer: Consumer, topic: Topic) {
    this.consumer = consumer;
    this.topic = topic;
  }

  get readers(): PartitionReader[] {
    return itemsOf(this.#readers);
  }

  /** The members that read its topic. */
  get members(): Member[] {
    return this.consumer.members.filter((member) => member.reads(this.topic.name));
  }

  get redrives(): RedriveSource | undefined {
    return this.#redrives;
  }

  get closed(): boolean {
    return this.#unreadAtClose !== undefined;
  }

  /** Whether any member could still take its messages. */
  get served(): boolean {
    return !this.closed && this.consumer.hasMembers;
  }

  /** Itself, or what reads the topic in its place since the group was moved. */
  get current(): Assignment {
    return this.#successor?.current ?? this;
  }

  /** Whether a partition's reader may have been replaced by another. */
  get changesReaders(): boolean {
    return this.#stopped !== undefined;
  }

  /** Whether `lane` may deliver from `source`. If it is only stopped, it is woken afterwards. */
  admits(lane: Lane, source: Source): boolean {
    return !this.closed && (this.#stopped === undefined || !this.#parks(lane, source));
  }

  #parks(lane: Lane, { cursor }: Source): boolean {
    const lanes = this.#stopped!.get(cursor);
    if (lanes !== undefined && lanes.at(-1) !== lane) lanes.push(lane);
    return lanes !== undefined;
  }

  redrive(letter: LetterRef): void {
    this.#redrives ??= new RedriveSource(this);
    this.#redrives.add(letter);
  }

  /** The last member has left. What is not in flight goes back to where it came from, if it can. */
  rest(): void {
    this.#redrives?.rest();
    for (const reader of this.readers) reader.rest();
  }

  /** Reads all that is unsettled again, with new readers. The old lanes are never woken again. */
  restart(): void {
    const { readers } = this;
    this.#restarts++;
    this.#readers = this.#redrives = undefined;
    for (const { cursor } of readers) {
      cursor.rewind();
      this.attach(cursor);
    }
  }

  /** Wakes `lane` after `turn`, unless a restart has replaced it by then. */
  wakeAfter(turn: Promise<unknown>, lane: Lane): void {
    const restarts = this.#restarts;
    turn.then(() => this.#restarts === restarts && lane.wake());
  }

  /** Lets go of the topic. What is in flight can still be settled, but nothing comes again. */
  close(): void {
    if (this.closed) return;
    const { context } = this.consumer;
    this.#unreadAtClose = this.#unread;
    this.rest();
    context.deadLetters.assignmentClosed(this);
    // After the broker has closed, stats go on showing what was left.
    if (context.closed) return;
    this.topic.unsubscribe(this);
    for (const { cursor } of this.readers) cursor.close();
  }

  // Counters.

  /** How many messages are not settled. */
  get lag(): number {
    const read = this.readers.reduce((sum, { unsettled }) => sum + unsettled, 0);
    return this.#unread + read + (this.#redrives?.unsettled ?? 0);
  }

  get #unread(): number {
    return this.#unreadAtClose ?? this.readers.reduce((sum, { cursor }) => sum + cursor.unread, 0);
  }

  /** The unsettled entries that have failed: those of each partition, and redriven letters. */
  get failures(): Iterable<Entry | Stub>[] {
    const sources = [...this.readers.map(({ cursor }) => cursor), ...itemsOf(this.#redrives)];
    return sources.map(({ failures }) => failures);
  }

  get stats(): Omit<SubscriptionStats, "oldestAt"> {
    return {
      name: this.name,
      members: this.consumer.memberCount,
      paused: this.consumer.paused,
      lag: this.lag,
      inFlight: this.#inFlight,
      acknowledged: this.#acknowledged,
      ...this.#mishaps ?? NO_MISHAPS,
    };
  }

  /** Whether a message is in hand, or on its way to the dead-letter store. */
  get busy(): boolean {
    return this.#inFlight > 0 || this.consumer.context.deadLetters.holdsUp(this);
  }

  countInFlight(change: number): void {
    this.#inFlight += change;
  }

  /** They are no longer in flight. */
  countAcknowledged(count: number): void {
    this.#inFlight -= count;
    this.#acknowledged += count;
  }

  countRetried(count: number): void {
    this.#countMishap("retried", count);
  }

  countDeadLettered(): void {
    this.#countMishap("deadLettered", 1);
  }

  countSkipped(count: number): void {
    this.#countMishap("skipped", count);
    this.consumer.context.monitor.skipped(this, count);
  }

  #countMishap(kind: keyof typeof NO_MISHAPS, count: number): void {
    this.#mishaps ??= { ...NO_MISHAPS };
    this.#mishaps[kind] += count;
  }

  // What the engine sees.

  get name(): string {
    return this.consumer.label;
  }

  get group(): GroupSpec | undefined {
    return this.consumer.grouped ? this.consumer : undefined;
  }

  get order(): GroupSpec["order"] {
    return this.consumer.order;
  }

  get skips(): boolean {
    return this.consumer.skips;
  }

  get peeks(): boolean {
    return this.consumer.peeks;
  }

  get watched(): boolean {
    return this.consumer.watched;
  }

  get hasMembers(): boolean {
    return this.consumer.reads(this.topic.name);
  }

  attach(cursor: Cursor, replaced?: Cursor): void {
    const reader = new READERS[this.order](this, cursor);
    this.#readers = withItem(this.#readers, reader);
    if (replaced !== undefined) this.#retire(replaced);
    if (cursor.pending()) reader.wake();
  }

  #retire(cursor: Cursor): void {
    const reader = this.readers.find((reader) => reader.cursor === cursor)!;
    this.#readers = withoutItem(this.#readers, reader);
    this.stop(cursor);
    if (reader.unsettled > 0) this.consumer.endSleeps(); // Or backoffs would keep its lanes.
    this.consumer.changed();
  }

  stop(cursor: Cursor): Cancel {
    const stopped = this.#stopped ??= new WeakMap();
    const lanes: Lane[] = [];
    stopped.set(cursor, lanes);
    return {
      cancel(): void {
        stopped.delete(cursor);
        // Later, since a member may take a message at once, and the engine is inside a commit.
        RESOLVED.then(() => lanes.forEach((lane) => lane.wake()));
      },
    };
  }

  suspend(): Cancel {
    return this.consumer.suspend();
  }

  setPaused(paused: boolean): void {
    this.consumer.setPaused(paused);
  }

  moved(connect: (successor: Subscriber) => void): void {
    const successor = this.#successor = new Assignment(this.consumer, this.topic);
    successor.#acknowledged = this.#acknowledged;
    successor.#mishaps = this.#mishaps;
    this.consumer.replace(this, successor, () => connect(successor));
  }

  fail(error: unknown): void {
    for (const member of this.consumer.members) member.end({ error });
  }

  deleted(what: "topic" | "group" | "assignment"): void {
    const { consumer } = this;
    if (what === "group") consumer.end();
    else if (what === "topic") consumer.context.onTopicDeleted(this.topic.name);
    else consumer.context.onTopicLeftOut(consumer, this.topic.name);
  }

  diagnose(): string {
    const { context, backoffs } = this.consumer;
    const { members } = this;
    if (this.consumer.paused) return PAUSED;
    if (context.deadLetters.holdsUp(this)) return context.deadLetters.diagnose();
    const elsewhere = this.#readElsewhere();
    if (elsewhere && members.length === 0) return ELSEWHERE;
    if (!this.consumer.hasMembers) return "the group has no members: join it, or call deleteGroup";
    if (members.length === 0) {
      return "no member reads this topic: subscribe with the group's topics";
    }
    const busy = members.find((member) => member.busy);
    if (busy) return busy.diagnose();
    // Every member that is not busy says the same: a message is not acknowledged.
    if (this.#inFlight > 0) return members[0]!.diagnose();
    if (backoffs.size > 0) return "it is retrying a message that fails";
    if (!members.some((member) => member.attended)) return "nobody reads it";
    return elsewhere ? ELSEWHERE : "it is waiting for the engine";
  }

  #readElsewhere(): boolean {
    const { grouped, name, context: { store } } = this.consumer;
    try {
      return grouped && store.peers?.readElsewhere(name) === true;
    } catch {
      return false; // The engine reports storage that cannot be read.
    }
  }
}
