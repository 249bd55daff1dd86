// The boundary between storage and delivery.
//
// An engine keeps the messages of each partition in order, decides when there is room for more,
// and gives each subscriber a cursor for each partition. It knows nothing of handlers, retries or
// what makes a message a dead letter.
//
//   The engine implements   Store, Topic, Cursor, Schedule, LetterStore.
//   The broker implements   Host, Subscriber and CursorListener.
//
// Where other brokers use the same storage, the engine adds `Server` if a server keeps the
// groups, or `Peers` if each broker keeps a copy of them.

import { sharedSymbol } from "../base/copies.ts";
import type { Cancel } from "../base/queue.ts";
import type { StatedConfig, TopicConfig } from "./config.ts";
import type { Entry, Letter, LetterRef, Scheduled, Stub, Unsettled } from "./entry.ts";
import type { Mirror, Peers } from "./peers.ts";
import type { AppendOptions, PendingPublish } from "./publish_queue.ts";

/** The key under which an {@linkcode Engine} keeps the way to open it. */
export const OPEN: unique symbol = sharedSymbol("open") as never;

/** Where a broker keeps its messages. Made by `sqlite()` or `jetstream()`, and opaque. */
export interface Engine {
  /** @internal */
  readonly [OPEN]: (host: Host) => Store;
}

/** Local engines answer at once, so that delivery on them never awaits. */
export type MaybePromise<T> = T | Promise<T>;

// What the engine implements.

/** One broker's open storage. */
export interface Store {
  /** Whether what it holds outlives the broker, and is out of reach after `close`. */
  readonly durable: boolean;
  readonly letters: LetterStore;
  /** Set if a server keeps the groups of several brokers. */
  readonly server?: Server;
  /** Set if several brokers each keep a copy of the groups. */
  readonly peers?: Peers;
  /** Set if it is all in one file. */
  readonly file?: StoreFile;
  /** Returns a handle on a topic. Nothing is stored until it is used. */
  topic(name: string, stated: StatedConfig): Topic;
  /** The stored topics, open or not. It may leave out those that `pattern` does not match. */
  topicNames(pattern: string): Iterable<string>;
  /** The stored topics that may have messages past their age, to be told to `expire`. */
  agingTopics(): Iterable<AgingTopic>;
  /** Returns `entry` with the payload that was stored, since a reader may have changed its copy. */
  renew(entry: Entry): Entry;
  /** The stored groups that this broker has to hold messages for, before anyone joins them. */
  groups(): Iterable<StoredGroup>;
  /** Stores a new, changed or moved group, which has subscribed to all its topics by now. */
  saveGroup(group: StoredGroup): void;
  deleteGroup(name: string): MaybePromise<void>;
  /** Never rejects. Once `deadline` aborts, it waits no more than a moment. */
  close(deadline?: AbortSignal): MaybePromise<void>;
}

export interface StoreFile {
  readonly path: string;
  /** Overwrites `target` with all that is committed at one moment, and checks it for damage. */
  copyTo(target: string): Promise<void>;
}

/** A topic's log. `BaseTopic` has the part that all engines share. */
export interface Topic {
  readonly name: string;
  readonly config: TopicConfig;
  /** Whether `config.partitions` is a guess until the engine has answered. */
  readonly provisional: boolean;
  /** How many publishes this broker has had accepted. */
  readonly published: number;
  /** How many publishes wait for room. */
  readonly waiting: number;
  readonly subscribers: ReadonlySet<Subscriber>;
  readonly schedule: Schedule;
  /** Whether `forget` would lose scheduled messages or idempotency keys. */
  readonly losesDataIfForgotten: boolean;
  /** Throws if the topic cannot be used as it is configured. */
  verify(): void;
  /** Applies the options that are stated by its turn. Another partition count fails it. */
  configure(stated: () => StatedConfig): MaybePromise<void>;
  describe(): MaybePromise<TopicState>;
  /** Lets go of the history and the keys that have grown too old. The topic need not be open. */
  expire(): void;

  /** Accepts `entry` and stamps it with its place at once, or returns a publish that will. */
  append(entry: Entry, options: AppendOptions): PendingPublish | undefined;
  /** The same for an entry with an `idempotencyKey`. Of a repeat it sets `duplicate` instead. */
  appendOnce(entry: Entry, options: AppendOptions): PendingPublish | undefined;
  /** If a partition is nearly full, a short wait that may leave room for a run of publishes. */
  awaitRoom(partition: number): Promise<unknown> | undefined;
  /** If publishes are under way that wait for no subscriber, resolves when they have moved on. */
  flushing(): Promise<unknown> | undefined;
  /** Rejects the publishes that are not accepted yet, and publishes nothing more that is due. */
  rejectPending(error: () => Error): void;

  /**
   * Attaches a cursor for each partition in use, now or later. `named` is whether the subscriber
   * asked for this very topic, rather than for a pattern.
   */
  subscribe(subscriber: Subscriber, from: StartPosition, named: boolean): MaybePromise<void>;
  /** Attaches no more cursors. The subscriber closes those that it has. */
  unsubscribe(subscriber: Subscriber): void;
  /**
   * Throws if `from` is not in the log, or else returns the way to move a group there. Shared storage
   * has `seek` instead.
   */
  planSeek?(from: StartPosition): (subscriber: Subscriber) => void;

  /** The broker lets go of the topic. Stored history stays. */
  forget(): void;
  /** Discards all that is stored. */
  delete(): MaybePromise<void>;
}

/** A topic's scheduled messages, until they are published. It keeps `Host.nextDue` up to date. */
export interface Schedule {
  /** Replaces any of the same id that is not due yet. Fails if `Host.maxScheduled` is reached. */
  add(message: Scheduled): MaybePromise<void>;
  /** Returns whether any of that id was waiting, and now will never be published. */
  cancel(id: string): MaybePromise<boolean>;
  /** Finds out when the first of the messages that were stored earlier is due. */
  takeUp(): void;
  /** Starts to publish some of what is due by `now`, in order, and each exactly once. */
  publishDue(now: number): void;
}

/**
 * One subscriber's place in one partition.
 *
 * An entry is read by `next`. Each attempt at it begins with `delivered`, and is followed by
 * `failed` or, in the end, by `settled`. Entries may settle in any order, so unsettled ones can lie
 * far behind `position`. A group's cursor starts with those that an earlier broker left unsettled.
 */
export interface Cursor {
  readonly partition: number;
  /** The oldest offset that `next` may yet read. It moves backwards when entries are handed back. */
  readonly position: number;
  /** The offset after the newest entry. */
  readonly end: number;
  /** What `end` will be once the publishes made so far are accepted. */
  readonly due: number;
  /** How many entries `next` has yet to read. */
  readonly unread: number;
  /** Whether to wait for a fuller batch would be in vain, or would hold publishers up. */
  readonly urgent: boolean;
  /** The timestamp of the oldest unsettled entry, if there is one and it can be told at once. */
  readonly oldestAt: number | undefined;
  /** The unsettled entries that have failed, as far as this broker keeps them. */
  readonly failures: Iterable<Entry | Stub>;
  /** Called once, by `Subscriber.attach`. */
  listen(listener: CursorListener): void;
  /** Whether `next` is worth calling. If not, the listener is woken once it is. */
  pending(): boolean;
  /**
   * Reads the next entry. If there is none yet, the listener is woken for it. Entries at `limit`
   * or later are not wanted. `position` is before it, so a cursor that reads in order can ignore it.
   */
  next(limit?: number): Entry | Stub | undefined;
  /** Reads an unsettled entry again. If storage fails, so does the subscriber. */
  reread(offset: number): Entry | Stub | undefined;
  /** An entry or a batch is about to be handed to a member. */
  delivered(entries: Entry | Entry[]): void;
  /**
   * `entry` will be delivered again, as its `spent` and `backoff` say. Returns what to keep of it,
   * or nothing if the engine takes it back, to be read again by this broker or another.
   */
  failed(entry: Entry): Entry | Stub | undefined;
  /**
   * The entry is acknowledged or dead-lettered. A subscriber that skips must hold no one back, so it
   * also says this as soon as a lane takes the entry.
   */
  settled(entry: Pick<Entry, "offset">): void;
  /** Follows a run of calls of `settled`. All entries before `offset` have had one. */
  commit(offset: number): void;
  /** Has `next` start again at the oldest unsettled entry. None is in flight. */
  rewind(): void;
  /**
   * Offers back what is unread, and in partition order also what is read and not in flight. Returns
   * whether the engine takes it, to be read again after `delay`, by this broker or another.
   */
  handBack(delay: number): boolean;
  close(): void;
}

/** The dead letters of all topics. */
export interface LetterStore {
  count(): MaybePromise<number>;
  /**
   * Adds a letter as the newest, replacing any of the same message and subscription. Returns
   * `false` if there would then be more than `capacity`.
   */
  put(letter: Letter, capacity: number): MaybePromise<boolean>;
  /**
   * Yields pages of up to `size()` letters, oldest first, and none that is added meanwhile. It reads no
   * payloads, which may not all fit in memory.
   */
  scan(
    filter: DeadLetterFilter,
    size: () => number,
  ): Iterable<LetterRef[]> | AsyncIterable<LetterRef[]>;
  get(letter: LetterRef): MaybePromise<Letter | undefined>;
  /** Returns how many of them were there. */
  delete(letters: readonly LetterRef[]): MaybePromise<number>;
}

/** What is needed only where a server keeps the topics and groups of several brokers. */
export interface Server {
  /** A subscription is about to be made. Throws if the engine cannot serve it. */
  admit(spec: WantedGroup, grouped: boolean): void;
  /** Calls `check` once the stored topics among these are known. Later calls on them wait for it. */
  inspect(topics: readonly Topic[], check: () => void): Promise<void>;
  /** Makes or changes a group on `topics`, by the rules of `createGroup`. Resolves with its order. */
  defineGroup(
    spec: WantedGroup,
    topics: readonly Topic[],
    from: StartPosition,
  ): Promise<GroupSpec["order"]>;
  /** Resolves once every live broker, this one too, has told its subscribers. */
  setPaused(group: string, paused: boolean): Promise<void>;
  /** Moves a group on one topic or all, and tells its subscribers in every broker. */
  seek(group: string, from: StartPosition, topic: string | undefined): Promise<void>;
  /** What groups have stored of their messages. It includes the oldest `limit`, in any order. */
  pending(filter: PendingFilter, limit: number): Promise<Unsettled[]>;
  /** Of the groups and own subscriptions on the topics that this broker uses. It holds up no publish. */
  backlogs(): Promise<(Backlog | OwnLag)[]>;
  /** Learns of topics that other brokers have made. */
  refresh(): Promise<void>;
  /** Asks where each partition ends. If `due`, after this broker's waiting publishes. */
  ends(topic: Topic, due: boolean): Promise<readonly number[]>;
  /**
   * Until cancelled, cursors may leave unread what other brokers publish from now on, or else a drain
   * might never end. `known` resolves once each cursor's `end` is up to date.
   */
  freezeEnds(): Cancel & { readonly known: Promise<void> };
  /** Has one broker redrive each letter, this or another. Resolves with how many were taken. */
  redrive(letters: readonly LetterRef[]): Promise<number>;
}

// What the broker implements.

/** What an engine may ask of its broker. */
export interface Host {
  readonly maxScheduled: number;
  readonly mirror: Mirror;
  /** Has `publishDue` called once `at` has come, in place of any earlier such wish. */
  nextDue(topic: Topic, at: number): void;
  /** Raises a stall if `wait` goes on without progress. */
  watch(wait: Wait): Cancel;
  /** Raises an `error` event. */
  report(error: unknown): void;
  /**
   * Resolves on the event loop's next turn, with whether delivery was paused to allow it. Only the
   * broker's copy of the package knows that, and the engine may come from another.
   */
  nextTurn(): Promise<boolean>;
  /** Whether any member has a message in hand. */
  delivering(): boolean;
  /** Has the topics that no one is using let go of old history, unless they just did. */
  expire(): void;
  /** The longer of a topic's stored `retention.age` and the one that this broker would give it. */
  ageOf(stored: AgingTopic): number;
  /** Whether the topic has `clone: true`, which is never stored. */
  clones(topic: string): boolean;
  /** Whether a subscription of that name on that topic lives in this broker. */
  reads(subscription: string, topic: string): boolean;
  /** Hands a letter to its subscription. Returns `false` unless that lives in this broker. */
  redrive(letter: LetterRef): boolean;
  /** Whether a letter is on its way through a subscription of this broker. */
  redriving(letter: LetterRef): boolean;
}

/** A group or a lone subscription, as one topic sees it. It has one of these for each topic. */
export interface Subscriber extends Blocker {
  /** Set for a group, whose position outlives its members. */
  readonly group: GroupSpec | undefined;
  readonly order: GroupSpec["order"];
  /** Whether it gives up unread messages rather than hold publishers back. */
  readonly skips: boolean;
  /** Whether it skips, and no one waits for it to do so. */
  readonly peeks: boolean;
  /** Whether anyone is waiting for its messages to be settled. */
  readonly watched: boolean;
  /** Whether any of its members in this broker reads this topic. */
  readonly hasMembers: boolean;
  /** `replaced` is a cursor of the same partition, of which nothing is in hand. */
  attach(cursor: Cursor, replaced?: Cursor): void;
  /** Until cancelled, nothing more of `cursor` is handed over, not even what it has read. */
  stop(cursor: Cursor): Cancel;
  /** Until cancelled, which has to be done once, its members get no message from any topic. */
  suspend(): Cancel;
  /** Another broker, or this one, has paused or resumed the group. */
  setPaused(paused: boolean): void;
  /**
   * The group has been moved. What is in hand is taken back and the cursors are closed, just after
   * `connect` is called with the subscriber that takes over from this one.
   */
  moved(connect: (successor: Subscriber) => void): void;
  /** Fails its members. A group keeps its position, for members that join later. */
  fail(error: unknown): void;
  /** Another broker has deleted the topic or the group, or taken the topic out of the group. */
  deleted(what: "topic" | "group" | "assignment"): void;
}

export interface CursorListener {
  /** The cursor may have more to read, or its `position`, `due` or `urgent` has changed. */
  wake(): void;
  /** `count` unread entries are gone, as is any before `offset` that is read and not delivered. */
  skip(count: number, offset: number): void;
  /** Has `handBack` called, unless an entry is in flight. */
  rest(): void;
}

/** Something that may stall. */
export interface Wait {
  /** Who waits, such as "Publishers are". */
  readonly who: string;
  /** Any measure that falls when there is progress. */
  backlog(): number;
  blockers(): Blocker[];
}

/** A subscription that a stall may name. */
export interface Blocker {
  readonly name: string;
  /** The topic on which it is behind. */
  readonly topic: { readonly name: string };
  /** The likely reason why it is not moving. */
  diagnose(): string;
}

// The data that crosses.

/** Where a new subscription starts. */
export type StartPosition = "latest" | "earliest" | number | Date | { after: string };

/** What all members of a group agree on. A lone subscription has the same. */
export interface GroupSpec {
  readonly name: string;
  /** Sorted names, or a pattern. */
  readonly topics: readonly string[] | { readonly match: string };
  readonly order: "partition" | "key" | "none";
}

export interface StoredGroup extends GroupSpec {
  readonly paused: boolean;
}

/** What `createGroup` asks for. Without an order, a group keeps the one that it has. */
export interface WantedGroup extends Omit<GroupSpec, "order"> {
  readonly order: GroupSpec["order"] | undefined;
}

/** A stored topic whose history or idempotency keys may be too old. */
export interface AgingTopic extends Pick<TopicConfig, "retainAge" | "idempotencyAge" | "created"> {
  readonly name: string;
}

/** A topic's figures for `stats`. */
export interface TopicState {
  readonly held: number;
  readonly partitions: { start: number; end: number }[];
  readonly scheduled: number;
  /** Its groups as shared storage has them, whether or not this broker reads them. */
  readonly groups?: GroupState[];
}

export interface GroupState {
  readonly name: string;
  readonly lag: number;
  readonly paused: boolean;
  readonly oldestAt: number | null;
  /** How many other brokers have members. */
  readonly brokers: number;
}

/** What a subscription or group has not settled of one topic. */
export interface Backlog {
  readonly topic: string;
  /** The group's name, or outside a group the subscription's. Unset if that is generated. */
  readonly subscription: string | undefined;
  readonly lag: number;
  readonly oldestAt: number | null;
}

/** How far a lone subscription is behind. Its cursors know only of what has been sent to them. */
export interface OwnLag {
  readonly subscriber: Subscriber;
  readonly lag: number;
}

/** Which messages `pending` lists. */
export interface PendingFilter {
  /** The topic of the message. */
  topic?: string | undefined;
  /** The name of the subscription or group. */
  subscription?: string | undefined;
}

/** Which dead letters are meant. Every field that is given has to match exactly. */
export interface DeadLetterFilter {
  /** The id of the message. */
  id?: string | undefined;
  /** The topic of the message. */
  topic?: string | undefined;
  /** The name of the subscription that gave up on it. */
  subscription?: string | undefined;
}
