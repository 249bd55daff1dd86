// The boundary between storage and delivery. An engine keeps ordered entries,
// decides when there is room, and gives each follower a feed per partition. It knows
// nothing of handlers, retries or what makes a message a dead letter.

import type { Cancel } from "../base/queue.ts";
import type { Letter } from "./entry.ts";
import type { GroupSpec } from "./follower.ts";
import type { Eventually, Host } from "./host.ts";
import type { Stated, Topic } from "./topic.ts";

/** The key under which an {@linkcode Engine} keeps the way to open it. */
export const OPEN: unique symbol = Symbol("open");

/** Where a broker keeps its messages. Made by `sqlite()` or `jetstream()`, and opaque. */
export interface Engine {
  /** @internal */
  readonly [OPEN]: (host: Host) => Store;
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

/** One broker's open storage. */
export interface Store {
  /** Whether what it holds outlives the broker, and is out of reach after `close`. */
  readonly durable: boolean;
  readonly letters: LetterStore;
  /** A handle on a topic. Nothing is stored until it is used. */
  topic(name: string, stated: Stated): Topic;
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
