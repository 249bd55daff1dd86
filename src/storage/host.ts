import type { Cancel } from "../base/queue.ts";
import type { Letter } from "./entry.ts";

/** Local engines answer at once, so that delivery on them never awaits. */
export type Eventually<T> = T | Promise<T>;

/** What an engine may ask of its broker. */
export interface Host {
  /** Raises a stall if `wait` goes on without progress. */
  watch(wait: Wait): Cancel;
  /** Raises an `error` event. */
  report(error: unknown): void;
  /** Whether a subscription of that name on that topic lives in this broker. */
  reads(subscription: string, topic: string): boolean;
  /** Hands a letter to its subscription, if that lives in this broker. */
  redrive(letter: Letter): boolean;
}

export interface Wait {
  /** Who waits, such as "Publishers are". */
  readonly who: string;
  /** Any measure that falls when there is progress. */
  backlog(): number;
  blockers(): Blocker[];
}

export interface Blocker {
  readonly name: string;
  /** The topic on which it is behind. */
  readonly topic: { readonly name: string };
  /** The likely reason why it is not moving. */
  diagnose(): string;
}
