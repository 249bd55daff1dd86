// Publishes a topic's scheduled messages. Subclasses keep them.
//
// Invariants:
// - A message stays in the schedule until its publish is accepted, so it is never in both or neither.
// - At most one of them waits for room, and those behind it stay where they are. It joins the queue
//   where it would be had it joined when it was due, or many publishers would starve the schedule.
// - While publishes are under way the host is told of no due time. The last to end tells it.

import { pace } from "../base/pace.ts";
import type { MaybePromise, Schedule } from "../storage/engine.ts";
import type { Scheduled } from "../storage/entry.ts";
import type { LocalTopic } from "./topic.ts";

/** How soon to try again after storage has failed. */
const RETRY_MS = 1000;

/** What an engine rejects a due message's publish with, if it is to be read from the schedule again. */
export const OVERTAKEN: Error = new Error("Another broker has written first");

export abstract class LocalSchedule<Item extends Scheduled = Scheduled> implements Schedule {
  protected readonly topic: LocalTopic;
  #underWay = 0;
  /** The one that has had to wait, and the way to withdraw it. */
  #queued: { readonly item: Item; readonly stop: AbortController } | undefined;
  /** Set from a failure until the next success. */
  #retryAt: number | undefined;
  #stopped = false;

  constructor(topic: LocalTopic) {
    this.topic = topic;
  }

  abstract readonly size: number;
  abstract add(message: Scheduled): MaybePromise<void>;
  /** When the first is due, or `Infinity`. */
  protected abstract nextAt(): number;
  /** The first of those that are due by `now`, in order. */
  protected abstract due(now: number): Iterable<Item>;
  /** Its publish is accepted, or is a `duplicate`. */
  protected abstract published(item: Item, duplicate: boolean): void;
  /** Removes those of that id whose publish is not accepted, and returns whether there were any. */
  protected abstract remove(id: string): MaybePromise<boolean>;

  /** Those that are due by this time are not replaced, even if the clock has been set back. */
  protected get dueBy(): number {
    return Math.max(Date.now(), this.#queued?.item.at ?? 0);
  }

  cancel(id: string): MaybePromise<boolean> {
    if (this.#queued?.item.id === id) this.#queued.stop.abort();
    return this.remove(id);
  }

  takeUp(): void {
    this.plan();
  }

  /** Tells the host when the next is due. */
  plan(): void {
    if (this.#stopped || this.#underWay > 0) return;
    let at = 0;
    try {
      at = this.nextAt();
    } catch (error) {
      this.#backOff(error);
    }
    this.topic.host.nextDue(this.topic, Math.max(at, this.#retryAt ?? 0));
  }

  publishDue(now: number): void {
    if (this.#stopped || this.#underWay > 0) return;
    const stop = new AbortController();
    try {
      for (const item of this.due(now)) {
        if (!this.#publish(item, stop) || pace() !== undefined) break;
      }
    } catch (error) {
      this.failed(error);
    }
    this.plan();
  }

  /** Returns whether the next may follow at once. */
  #publish(item: Item, stop: AbortController): boolean {
    const { topic } = this;
    const { entry } = item;
    const key = entry.idempotencyKey;
    // If those before it failed, a repeat would take over, and pass them.
    if (key !== undefined && this.#underWay > 0 && topic.isPublishing(key)) return false;
    const onRejected = (error: unknown) => {
      if (error === OVERTAKEN) this.#queued?.stop.abort(); // Or it would pass this one.
      else if (!stop.signal.aborted && !this.#stopped) this.failed(error);
      this.#ended(item);
    };
    const options = { signal: stop.signal, ignoresMaxWaiting: true, since: item.at, onRejected };
    const publish = key === undefined
      ? topic.append(entry, options)
      : topic.appendOnce(entry, options);
    if (publish === undefined) {
      this.published(item, entry.duplicate !== undefined);
      return true;
    }
    this.#underWay++;
    publish.onEnd((receipt) => {
      if (receipt === undefined) return;
      this.#retryAt = undefined;
      this.published(item, receipt.duplicate === true);
      this.#ended(item);
    });
    if (publish.queued) this.#queued = { item, stop };
    return !publish.queued;
  }

  #ended(item: Item): void {
    if (this.#queued?.item === item) this.#queued = undefined;
    this.#underWay--;
    this.plan();
  }

  /** Storage has failed, so it tries again later. */
  protected failed(error: unknown): void {
    this.#backOff(error);
    this.#queued?.stop.abort(); // Or it would pass those that have failed.
    this.plan();
  }

  #backOff(error: unknown): void {
    if (this.#retryAt === undefined) this.topic.host.report(error);
    this.#retryAt = Date.now() + RETRY_MS;
  }

  stop(): void {
    this.#stopped = true;
    this.topic.host.nextDue(this.topic, Infinity);
  }
}
