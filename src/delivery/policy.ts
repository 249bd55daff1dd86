import {
  cannot,
  checkOptions,
  DELAY,
  isObject,
  number,
  type Rules,
  SIGNAL,
} from "../base/check.ts";
import { DURATION, FUNCTION, isDate, limit, NAME, nested, oneOf, overlay } from "../base/rules.ts";
import type { MemberObserver } from "./telemetry.ts";
import type { HandlerOptions, RetryOptions } from "./types.ts";

type Retry = { readonly [Name in keyof RetryOptions]-?: NonNullable<RetryOptions[Name]> };

/** How one member treats the messages that it takes. */
export interface Policy {
  readonly retry: Retry;
  readonly ackTimeout: number | undefined;
  readonly manual: boolean;
  readonly observer: MemberObserver | undefined;
}

const DEFAULT_RETRY: Retry = {
  maxAttempts: 5,
  minTimeout: 100,
  maxTimeout: 30_000,
  multiplier: 2,
  jitter: 0.2,
  isRetriable: () => true,
};

const DEFAULT_POLICY: Policy = {
  retry: DEFAULT_RETRY,
  ackTimeout: undefined,
  manual: false,
  observer: undefined,
};

/** The options that `subscribe` and `createGroup` share. */
export const GROUP_OPTIONS: Rules = {
  from: {
    allowed: '"latest", "earliest", a valid Date, an offset or { after: messageId }',
    is: (from) =>
      from === "latest" || from === "earliest" || typeof from === "number" ||
      isDate(from) ||
      isObject(from) && typeof from.after === "string" && Object.keys(from).length === 1,
    within: (from: unknown) =>
      typeof from === "number"
        ? Number.isSafeInteger(from) && from >= 0
        : !(isDate(from) && isNaN(+from)),
  },
  order: oneOf("partition", "key", "none"),
};

const OPTIONS: Rules = {
  group: NAME,
  name: NAME,
  ...GROUP_OPTIONS,
  until: oneOf("end"),
  concurrency: limit(1),
  retry: nested({
    maxAttempts: limit(1),
    minTimeout: DELAY,
    maxTimeout: DURATION,
    multiplier: number("a finite number of at least 1", (n) => n >= 1 && n < Infinity),
    jitter: number("a number from 0 to 1", (n) => n >= 0 && n <= 1),
    isRetriable: FUNCTION,
  }),
  ackTimeout: DURATION,
  ack: oneOf("auto", "manual"),
  slow: oneOf("wait", "skip"),
  signal: SIGNAL,
};

/** Checks all that can be checked of `options` alone. `subject` is what is subscribed to. */
export function policyOf(options: HandlerOptions, hasHandler: boolean, subject: string): Policy {
  checkOptions(options, OPTIONS, "subscribe to", subject);
  const refuse = (reason: string) => `${cannot("subscribe to", subject)}: ${reason}`;
  if (options.concurrency !== undefined && !hasHandler) {
    throw new TypeError(refuse('concurrency needs a handler; for several loops use a "group"'));
  }
  if (options.slow === "skip" && options.group !== undefined) {
    throw new TypeError(refuse('slow: "skip" is not for a group, which must see every message'));
  }
  if (!options.retry && !options.ackTimeout && !options.ack) return DEFAULT_POLICY;
  const { minTimeout = 0, maxTimeout = Infinity } = options.retry ?? {};
  if (minTimeout > maxTimeout) {
    throw new RangeError(refuse(
      `retry.minTimeout must be at most retry.maxTimeout (${maxTimeout}), got ${minTimeout}`,
    ));
  }
  // The default cap gives way to a longer first wait.
  const defaults = { ...DEFAULT_RETRY, maxTimeout: Math.max(DEFAULT_RETRY.maxTimeout, minTimeout) };
  const retry = overlay(defaults, options.retry as Partial<Retry>);
  const manual = options.ack === "manual";
  return { ...DEFAULT_POLICY, retry, ackTimeout: options.ackTimeout, manual };
}

/** The wait after attempt number `attempt`. */
export function backoff(retry: Retry, attempt: number): number {
  // Zero times an overflowed power is NaN.
  const grown = retry.minTimeout * retry.multiplier ** (attempt - 1) || 0;
  return Math.min(retry.maxTimeout, grown) * (1 - retry.jitter * Math.random());
}
