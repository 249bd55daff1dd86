import { cannot } from "../base/check.ts";

/** The options of a topic that an engine acts on, and a durable one stores. */
export interface TopicConfig {
  readonly capacity: number;
  readonly partitions: number;
  /** How many messages of history a partition keeps. 0 is no retention. */
  readonly retainMessages: number;
  readonly retainAge: number;
  readonly maxWaiting: number;
  /** For how long idempotency keys are remembered, and how many. */
  readonly idempotencyAge: number;
  readonly idempotencyKeys: number;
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
  idempotencyAge: 86_400_000,
  idempotencyKeys: 1_000_000,
  created: false,
  clone: false,
};

/** The options that a broker has been given for a topic. */
export interface StatedConfig {
  /** The broker's defaults for every topic. */
  readonly defaults: Partial<TopicConfig>;
  /** The options for this very topic. */
  readonly own: Partial<TopicConfig>;
}

/** The options to lay over a topic's `current` ones. Defaults never undo `createTopic`. */
export function changesOf(
  { defaults, own }: StatedConfig,
  current?: { created: boolean },
): Partial<TopicConfig> {
  const base = current?.created ? { clone: defaults.clone ?? false } : defaults;
  return { ...base, ...own };
}

/** The error for asking for another partition count than the `actual` one, if any. */
export function conflictWith(
  topic: string,
  { partitions }: Partial<TopicConfig>,
  actual: number,
): RangeError | undefined {
  if (partitions === undefined || partitions === actual) return undefined;
  return new RangeError(
    `${cannot("use", topic)} with ${partitions} partitions: it has ${actual}, ` +
      "and another count would move keys",
  );
}
