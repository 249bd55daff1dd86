// The boundary between a broker and its telemetry, which lives behind an entry point of its own.

import { sharedSymbol } from "../base/copies.ts";
import type { Backlog } from "../storage/engine.ts";
import type { Entry } from "../storage/entry.ts";
import type { Handler, Message } from "./types.ts";

/** The key under which a {@linkcode Telemetry} keeps the way to start it. */
export const START: unique symbol = sharedSymbol("start") as never;

/** Where a broker sends traces and metrics. Made by `openTelemetry()`, and opaque. */
export interface Telemetry {
  /** @internal */
  readonly [START]: (broker: Observed) => Observer;
}

/** What telemetry may ask of its broker. */
export interface Observed {
  /** Raises an `error` event. */
  report(error: unknown): void;
  deadLetters(): Promise<number>;
  /** Of the topics that the broker has open. */
  backlogs(): Promise<Backlog[]>;
}

/** One broker's telemetry. Nothing here throws, or changes how a call ends. */
export interface Observer {
  /**
   * Traces a call that publishes or schedules. `topic` and `options` are not checked yet. `call`
   * takes the headers to add, and if it sends `many` messages, a function to call as each is accepted.
   */
  send<T>(
    topic: string,
    options: { readonly headers?: unknown } | undefined,
    call: (added: Entry["headers"], sent: () => void) => Promise<T>,
    many?: boolean,
  ): Promise<T>;
  /** `name` is unset if it is generated. */
  member(group: string | undefined, name: string | undefined): MemberObserver;
  close(): void;
}

/** How an attempt has ended. A message is `"returned"` if its member was told to stop. */
export type Outcome = "acknowledged" | "retried" | "put-off" | "dead-lettered" | "returned";

/** Hears of the attempts that one member makes. */
export interface MemberObserver {
  /** The member's, unless that is generated. */
  readonly name: string | undefined;
  /** `batch` is set if the message stands for one. */
  delivered(message: Message, batch: readonly Entry[] | undefined): void;
  /** One message of a batch is dead-lettered, and the attempt goes on. */
  failedInPart(batch: Message, error: unknown): void;
  ended(message: Message, outcome: Outcome, error: unknown): void;
  /** Returns a handler that calls this one in the context of its attempt. */
  wrap(handler: Handler): Handler;
}
