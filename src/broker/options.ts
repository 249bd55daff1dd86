import {
  BOOLEAN,
  check,
  checkOptions,
  DELAY,
  isObject,
  type Rule,
  type Rules,
} from "../base/check.ts";
import {
  DURATION,
  FUNCTION,
  integer,
  limit,
  NAME,
  nested,
  oneOf,
  PLAIN_OBJECT,
} from "../base/rules.ts";
import { OPEN } from "../engine/engine.ts";
import type { TopicConfig } from "../engine/topic.ts";
import type { BrokerOptions, Schema, TopicOptions } from "./types.ts";

const DEFAULT_RETAINED = 1_000_000;

const SCHEMA: Rule = {
  allowed: "a Standard Schema",
  is: (value) => typeof (value as Schema | null)?.["~standard"]?.validate === "function",
};

export const TOPIC_OPTIONS: Rules = {
  capacity: limit(1),
  partitions: integer(1, 1024),
  retention: nested({ messages: limit(0), age: DURATION }),
  maxWaiting: limit(0),
  clone: BOOLEAN,
  schema: SCHEMA,
};

const BROKER_OPTIONS: Rules = {
  defaults: nested(TOPIC_OPTIONS),
  topics: PLAIN_OBJECT,
  deadLetters: nested({ capacity: limit(1), overflow: oneOf("wait", "drop-oldest") }),
  maxTopics: limit(1),
  stallTimeout: DURATION,
  closeTimeout: DELAY,
  onEvent: FUNCTION,
  engine: {
    allowed: "made by sqlite() or jetstream()",
    is: (value) => isObject(value) && OPEN in value,
  },
};

export function checkBrokerOptions(options: BrokerOptions): void {
  checkOptions(options, BROKER_OPTIONS, "create a broker");
  for (const [name, topic] of Object.entries(options.topics ?? {})) {
    check(name, NAME, "the name", "configure", name);
    checkOptions(topic, TOPIC_OPTIONS, "configure", name);
  }
}

/** What has been said about a topic. What has not keeps its stored value, or the default. */
export interface Settings {
  readonly stated: Partial<TopicConfig>;
  readonly schema: Schema | undefined;
}

export const NO_SETTINGS: Settings = { stated: {}, schema: undefined };

/** A copy, so that changing `options` later changes nothing. */
export function settingsOf(base: Settings, options: TopicOptions = {}): Settings {
  const { capacity, partitions, maxWaiting, clone, retention } = options;
  const given = Object.entries({
    capacity,
    partitions,
    maxWaiting,
    clone,
    retainMessages: retention && (retention.messages ?? DEFAULT_RETAINED),
    retainAge: retention && (retention.age ?? Infinity),
  }).filter(([, value]) => value !== undefined);
  return {
    stated: { ...base.stated, ...Object.fromEntries(given) },
    schema: options.schema ?? base.schema,
  };
}
