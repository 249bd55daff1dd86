import {
  BOOLEAN,
  check,
  checkOptions,
  DELAY,
  isObject,
  type Rule,
  type Rules,
} from "../base/check.ts";
import { refuseOtherVersion } from "../base/copies.ts";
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
import { START } from "../delivery/telemetry.ts";
import { DEFAULT_CONFIG, type StatedConfig } from "../storage/config.ts";
import { OPEN } from "../storage/engine.ts";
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
  idempotency: nested({ age: DURATION, keys: limit(1) }),
  clone: BOOLEAN,
  schema: SCHEMA,
};

const BROKER_OPTIONS: Rules = {
  defaults: nested(TOPIC_OPTIONS),
  topics: PLAIN_OBJECT,
  deadLetters: nested({ capacity: limit(1), overflow: oneOf("wait", "drop-oldest") }),
  maxTopics: limit(1),
  maxScheduled: limit(0),
  stallTimeout: DURATION,
  closeTimeout: DELAY,
  onEvent: FUNCTION,
  engine: {
    allowed: "made by sqlite() or jetstream()",
    is: (value) => isObject(value) && OPEN in value,
  },
  telemetry: {
    allowed: "made by openTelemetry()",
    is: (value) => isObject(value) && START in value,
  },
};

export function checkBrokerOptions(options: BrokerOptions): void {
  refuseOtherVersion(options?.engine, OPEN, "create a broker");
  refuseOtherVersion(options?.telemetry, START, "create a broker");
  checkOptions(options, BROKER_OPTIONS, "create a broker");
  for (const [name, topic] of Object.entries(options.topics ?? {})) {
    check(name, NAME, "the name", "configure", name);
    checkOptions(topic, TOPIC_OPTIONS, "configure", name);
  }
}

export interface Settings extends StatedConfig {
  readonly schema: Schema | undefined;
}

/** A copy, so that changing `options` later changes nothing. */
function configOf(options: TopicOptions): StatedConfig["own"] {
  const { capacity, partitions, maxWaiting, clone, retention, idempotency } = options;
  const config = {
    capacity,
    partitions,
    maxWaiting,
    clone,
    retainMessages: retention && (retention.messages ?? DEFAULT_RETAINED),
    retainAge: retention && (retention.age ?? Infinity),
    idempotencyAge: idempotency && (idempotency.age ?? DEFAULT_CONFIG.idempotencyAge),
    idempotencyKeys: idempotency && (idempotency.keys ?? DEFAULT_CONFIG.idempotencyKeys),
  };
  return Object.fromEntries(Object.entries(config).filter(([, value]) => value !== undefined));
}

export function defaultsOf(options: TopicOptions = {}): Settings {
  return { defaults: configOf(options), own: {}, schema: options.schema };
}

export function settingsOf(base: Settings, options: TopicOptions = {}, created = false): Settings {
  const own = { ...configOf(options), ...created && { created } };
  return overlaid(base, { defaults: {}, own, schema: options.schema });
}

/** `base`, with a topic's own settings replaced by those that `changes` has. */
export function overlaid(base: Settings, { own, schema = base.schema }: Settings): Settings {
  return { defaults: base.defaults, own: { ...base.own, ...own }, schema };
}
