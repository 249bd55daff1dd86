// The whole boundary between storage and delivery. An engine keeps ordered entries,
// decides when there is room, and gives each follower a feed per partition. It knows
// nothing of handlers, retries or what makes a message a dead letter.

import type { Cancel } from "../base/queue.ts";
import type { Entry, Letter } from "./entry.ts";
import type { Topic, TopicConfig } from "./topic.ts";

/** The key under which an {@linkcode Engine} keeps the way to open it. */
export const OPEN: unique symbol = Symbol("open");

/** Where a broker keeps its messages. Made by `sqlite()` or `jetstream()`, and opaque. */
export interface Engine {
  /** @internal */
  readonly [OPEN]: (host: Host) => Store;
}

/** Local engines answer at once, so that delivery on them never awaits. */
export type Eventually<T> = T | Promise<T>;

/** Which dead letters are meant. Every field that is given has to match exactly. */
export interface DeadLetterFilter {
  /** The id of the message. */
  id?: string | undefined;
  /** The topic of the message. */
  topic?: string | undefined;
  /** The name of the subscription that gave up on it. */
  subscription?: string | undefined;
}

/** Where a new subscription starts. */
export type StartPosition = "latest" | "earliest" | number | Date | { after: string };

/** What all members of a group agree on. */
export interface GroupSpec {
  readonly name: string;
  /** Sorted names, or a pattern. */
  readonly topics: readonly string[] | { readonly match: string };
  readonly order: "partition" | "key";
}

/** One broker's open storage. */
export interface Store {
  /** Whether what it holds outlives the broker, and is out of reach after `close`. */
  readonly durable: boolean;
  readonly letters: LetterStore;
  /** A handle on a topic. Nothing is stored until it is used. */
  topic(name: string, stated: Partial<TopicConfig>): Topic;
  /** The topics that are stored, whether or not the broker has them open. */
  topicNames?(): Iterable<string>;
  /** The groups that hold publishers back from the start. */
  groups?(): Iterable<GroupSpec>;
  /** Throws if the engine cannot serve such a subscription. */
  admit?(spec: GroupSpec, grouped: boolean): void;
  saveGroup?(spec: GroupSpec): void;
  deleteGroup?(name: string): Eventually<void>;
  /** Learns of topics that other brokers made. */
  refresh?(): Promise<void>;
  /** Learns where each topic ends, and has feeds stop there until cancelled. */
  aim?(): Cancel & { readonly done: Promise<void> };
  /** Never rejects. Once `deadline` aborts, it waits no more than a moment. */
  close?(deadline?: AbortSignal): Eventually<void>;
}

export interface LetterStore {
  count(): Eventually<number>;
  /** Adds a letter as the newest, or replaces its twin. `false` if that would pass `capacity`. */
  put(letter: Letter, capacity: number): Eventually<boolean>;
  /** Oldest first. */
  list(filter: DeadLetterFilter, limit: number): Eventually<Letter[]>;
  /** Gives the number that were there. */
  delete(letters: readonly Letter[]): Eventually<number>;
  /** Offers a letter to the other brokers, if the store is shared. Gives whether one took it. */
  forward?(letter: Letter): Promise<boolean>;
}

/** What an engine may ask of its broker. */
export interface Host {
  /** Raises a stall if `wait` goes on without progress. */
  watch(wait: Wait): Cancel;
  /** Raises an `error` event. */
  report(error: unknown): void;
  /** Whether a subscription of that name on that topic lives in this broker. */
  reads(subscription: string, topic: string): boolean;
  /** Hands a letter to its subscription, if that lives in this broker. */
  redrive(letter: Letter): boolean;
}

export interface Wait {
  /** Who waits, such as "Publishers are". */
  readonly who: string;
  /** Any measure that falls when there is progress. */
  backlog(): number;
  blockers(): Blocker[];
}

export interface Blocker {
  readonly name: string;
  /** The topic on which it is behind. */
  readonly topic: { readonly name: string };
  /** The likely reason why it is not moving. */
  diagnose(): string;
}

/** A subscription or group, as one of its topics sees it. */
export interface Follower extends Blocker {
  /** Set if the position is shared and outlives the members. */
  readonly shared: GroupSpec | undefined;
  /** Whether it gives up unread messages rather than hold publishers back. */
  readonly skips: boolean;
  /** Whether anyone is waiting for its messages to be settled. */
  readonly watched: boolean;
  readonly ordered: GroupSpec["order"];
  /** Called for each partition that is in use, now or later. */
  attach(feed: Feed): void;
  /** Fails its members. A group keeps its position, for members that join later. */
  fail(error: unknown): void;
  /** Another broker has deleted the topic or the group. */
  lose(what: "topic" | "group"): void;
}

/** One follower's way through one partition. */
export interface Feed {
  readonly partition: number;
  /** Where the next entry will be read. */
  readonly position: number;
  /** The offset after the newest entry. */
  readonly end: number;
  /** What `end` will be once the publishes made so far are accepted. */
  readonly due: number;
  readonly unread: number;
  /** Whether waiting for a fuller batch would be in vain, or hold publishers up. */
  readonly pressed: boolean;
  readonly ledger?: Ledger | undefined;
  /** Set by the follower as it attaches. */
  reader: FeedReader;
  /** Whether `next` is worth calling. If not, the reader is woken once it is. */
  pending(): boolean;
  /** The next entry below `limit`. If there is none yet, the reader is woken for it. */
  next(limit: number): Entry | undefined;
  /** `next`, and `release` up to that entry, for a feed whose entries are all at first attempt. */
  slide?(limit: number): Entry | undefined;
  /** All before `settled` is settled, and nothing before `hold` needs keeping. */
  release(settled: number, hold: number): void;
  /**
   * The follower has no members for now. Gives `true` if the feed takes back what is read and
   * not settled, to come again after `delay`, here or in another broker.
   */
  rest?(delay: number): boolean;
  /** Someone has begun to wait for this feed's position to move. */
  watch?(): void;
  close(): void;
}

export interface FeedReader {
  /** Something about the feed has changed. */
  wake(): void;
  /** `count` unread entries are gone, as is any read but undelivered one before `hold`. */
  skip(count: number, hold: number): void;
}

/** Keeps count of attempts where they have to survive the process. */
export interface Ledger {
  /** `entry` is about to be handed over. */
  begin?(entry: Entry): void;
  /** `entry` will come again, having used `entry.spent` attempts. */
  update(entry: Entry): void;
  /** `entry` is acknowledged or dead-lettered. */
  finish(entry: Entry): void;
}
