import { cannot } from "../base/check.ts";
import type { Entry } from "./entry.ts";
import type { Follower, StartPosition } from "./follower.ts";
import type { Eventually, Host } from "./host.ts";
import type { Admission, Ticket } from "./line.ts";
import { partitionOf } from "./partitioner.ts";

/** The options of a topic that an engine acts on, and a durable one stores. */
export interface TopicConfig {
  readonly capacity: number;
  readonly partitions: number;
  /** How many messages of history a partition keeps. 0 is no retention. */
  readonly retainMessages: number;
  readonly retainAge: number;
  readonly maxWaiting: number;
  /** Whether `createTopic` has configured it. */
  readonly created: boolean;
  /** Never stored, since it is about one process's objects. */
  readonly clone: boolean;
}

export const DEFAULT_CONFIG: TopicConfig = {
  capacity: 10_000,
  partitions: 1,
  retainMessages: 0,
  retainAge: Infinity,
  maxWaiting: 1_000_000,
  created: false,
  clone: false,
};

/** What a broker has been told about a topic. */
export interface Stated {
  readonly defaults: Partial<TopicConfig>;
  readonly own: Partial<TopicConfig>;
}

/** The options to lay over those that a topic has `now`. Defaults never undo `createTopic`. */
export function changesOf(
  { defaults, own }: Stated,
  now?: { created: boolean },
): Partial<TopicConfig> {
  return { ...now?.created ? { clone: defaults.clone ?? false } : defaults, ...own };
}

export interface TopicShape {
  readonly held: number;
  readonly partitions: { start: number; end: number }[];
  /** Groups that only other brokers have members of. */
  readonly elsewhere?: { name: string; lag: number }[];
}

const NOBODY: ReadonlySet<Follower> = new Set();

/** A topic in some engine. */
export abstract class Topic {
  readonly name: string;
  readonly host: Host;
  config: TopicConfig;
  /** Publishes that this broker has had accepted. */
  published = 0;
  /** Publishes that wait for room. */
  waiting = 0;
  #followers: Set<Follower> | undefined;
  #turn = 0;

  constructor(name: string, config: TopicConfig, host: Host) {
    this.name = name;
    this.config = config;
    this.host = host;
  }

  get followers(): ReadonlySet<Follower> {
    return this.#followers ?? NOBODY;
  }

  /** Whether `config.partitions` is a guess until the engine has answered. */
  get provisional(): boolean {
    return false;
  }

  /** Accepts and stamps `entry` at once, or gives a ticket that settles later. */
  abstract append(entry: Entry, admission: Admission): Ticket | undefined;
  /** Applies the stated options. Fails, changing nothing, on another partition count. */
  abstract configure(stated: Stated): Eventually<void>;
  abstract describe(): Eventually<TopicShape>;
  /** Rejects the publishes that wait. */
  abstract turnAway(error: () => Error): void;
  /** Discards all that is stored. */
  abstract delete(): Eventually<void>;
  /** Resolves once the publishes that wait for no subscriber are through, if there are any. */
  abstract settling(): Promise<unknown> | undefined;
  /** The broker lets go of the topic. Stored history stays. */
  forget?(): void;
  /** Throws if the topic cannot be used as it is configured. */
  verify?(): void;
  /** Where each partition ends, if that takes asking. If `patient`, after publishes that wait. */
  ends?(patient: boolean): Promise<readonly number[]>;
  /** Attaches a feed for each partition in use. */
  protected abstract connect(follower: Follower, from: StartPosition, named: boolean): Eventually<
    void
  >;

  /** `named` is whether the follower asked for this very topic, rather than a pattern. */
  follow(follower: Follower, from: StartPosition, named: boolean): Eventually<void> {
    (this.#followers ??= new Set()).add(follower);
    return this.connect(follower, from, named);
  }

  unfollow(follower: Follower): void {
    this.#followers?.delete(follower);
  }

  protected route(key: string | undefined): number {
    const { partitions } = this.config;
    if (partitions === 1) return 0;
    return key === undefined ? this.#turn++ % partitions : partitionOf(key, partitions);
  }

  /** The error for asking for another partition count than the `actual` one, if any. */
  protected conflictWith(
    { partitions }: Partial<TopicConfig>,
    actual: number,
  ): RangeError | undefined {
    if (partitions === undefined || partitions === actual) return undefined;
    return new RangeError(
      `${cannot("use", this.name)} with ${partitions} partitions: it has ${actual}, ` +
        "and another count would move keys",
    );
  }
}
