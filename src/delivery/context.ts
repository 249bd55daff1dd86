import type { Group } from "./group.ts";
import type { Member } from "./member.ts";
import type { Monitor } from "./monitor.ts";
import type { DeadLetterOffice } from "./office.ts";

/** What the subscriptions of one broker share. */
export interface Context {
  readonly monitor: Monitor;
  readonly office: DeadLetterOffice;
  readonly closeTimeout: number;
  /** Members that are subscribed, or still have work in hand. */
  readonly members: Set<Member>;
  /** How many drains of the whole broker are under way. */
  draining: number;
  /** Handlers and loops get no more messages. */
  halted: boolean;
  /** No timer is started any more. */
  closed: boolean;
  left(member: Member): void;
  ended(group: Group): void;
  topicLost(name: string): void;
}
