// How delivery reads from an engine.

import type { Entry } from "./entry.ts";
import type { Blocker } from "./host.ts";

/** Where a new subscription starts. */
export type StartPosition = "latest" | "earliest" | number | Date | { after: string };

/** What all members of a group agree on. */
export interface GroupSpec {
  readonly name: string;
  /** Sorted names, or a pattern. */
  readonly topics: readonly string[] | { readonly match: string };
  readonly order: "partition" | "key";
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
  slide?(): Entry | undefined;
  /** Reads an unsettled entry again, so that it need not be kept. Fails like `next`. */
  reread?(offset: number): Entry | undefined;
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
