import type { Monitor } from "./monitor.ts";
import type { DeadLetterOffice } from "./office.ts";

/** What the subscriptions of one broker share. */
export interface Context {
  readonly monitor: Monitor;
  readonly office: DeadLetterOffice;
  readonly closeTimeout: number;
  /** How many drains of the whole broker are under way. */
  draining: number;
  /** Handlers and loops get no more messages. */
  halted: boolean;
  /** No timer is started any more. */
  closed: boolean;
  topicLost(name: string): void;
}
