// The part of the engine boundary that is for storage which answers at once, and which other brokers
// use too. Each of them keeps every group, as a sole owner does. The engine brings that copy up to
// date through the `Mirror`, so that while a broker has the storage to itself, it is a sole owner.

import type { Cancel } from "../base/queue.ts";
import type {
  GroupSpec,
  MaybePromise,
  PendingFilter,
  StoredGroup,
  Subscriber,
  Topic,
} from "./engine.ts";
import type { Entry, LetterRef, Unsettled } from "./entry.ts";

/** What the engine implements. */
export interface Peers {
  /** Learns now what other brokers have done. */
  catchUp(): void;
  /**
   * Catches up and runs `work`, while no other broker writes. It does so at once if none is writing,
   * and otherwise in the order of these calls, ahead of any publish that is not stored yet. Unless it
   * is `synced`, what it stores only has to outlive the process.
   */
  exclusively<T>(work: () => T, synced?: boolean): MaybePromise<T>;
  /** Once `deadline` aborts, no write waits for another broker for more than a moment. */
  limitWaits(deadline: AbortSignal): void;
  membersChanged(consumer: Membership): void;
  /** Whether another broker has members of the group, or one of its messages in hand. */
  readElsewhere(group: string): boolean;
  /**
   * The oldest message of each partition that is neither settled nor waiting for a retry, for groups
   * that another broker reads. What that one has in hand is not stored, and this is the nearest to it.
   */
  firstInLine(filter: PendingFilter, limit: number): Unsettled[];
  /** Resolves once every live broker with members has acted on the last change to the group. */
  confirmed(group: string): MaybePromise<void>;
  /** As in `Server`. */
  freezeEnds(): Cancel & { readonly known: Promise<unknown> };
  /** As in `Server`. */
  redrive(letters: readonly LetterRef[]): MaybePromise<number>;
}

/** A group or a lone subscription, with its members in this broker. */
export interface Membership extends GroupSpec {
  readonly grouped: boolean;
  readonly skips: boolean;
  readonly members: readonly Pick<GroupSpec, "name" | "topics">[];
}

/** What the broker implements. */
export interface Mirror {
  /** A broker that has closed keeps its cursors as they are, and follows no more changes. */
  readonly closed: boolean;
  /** The open topic of that name, or all of them. */
  topic(name: string): Topic | undefined;
  topics(): Topic[];
  /** Opens a topic, whatever the limit. */
  open(name: string): Topic;
  /** A topic that is not open has news. Opens it if a consumer wants it. */
  offer(name: string): void;
  topicDeleted(name: string): void;
  /** A topic that was not stored yet turns out to have `change` more partitions. */
  topicResized(topic: Topic, change: number): void;
  /** Another broker has made or changed the group. */
  groupStored(group: StoredGroup): void;
  groupDeleted(name: string): void;
  /** The messages that members have, or whose dead letters are not stored yet. */
  inHand(): ReadonlyMap<Subscriber, readonly Entry[]>;
}
