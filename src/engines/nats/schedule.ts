// One topic's schedule, as this broker sees it: the calls on it, and when its next message is due.

import { cannot } from "../../base/check.ts";
import type { Cancel } from "../../base/queue.ts";
import type { Schedule } from "../../storage/engine.ts";
import type { Scheduled } from "../../storage/entry.ts";
import { tooManyScheduled } from "../../storage/errors.ts";
import { startBackgroundTimer } from "./clock.ts";
import { Dispatcher } from "./dispatcher.ts";
import { Unanswered } from "./errors.ts";
import { bodyOf } from "./format.ts";
import type { Schedules } from "./schedules.ts";
import type { Timer } from "./timers.ts";
import type { NatsTopic } from "./topic.ts";

/** How often a full topic is looked at, since it may be another broker that makes room. */
const FULL_MS = 200;
/** The most messages that are published at once. */
const PAGE = 256;

export class NatsSchedule implements Schedule {
  readonly #topic: NatsTopic;
  readonly #token: string;
  readonly #schedules: Schedules;
  readonly #dispatcher: Dispatcher;
  /** No message is due before this, as far as it has heard. */
  #next = Infinity;
  /** The earliest time that it has heard of since the step under way began. */
  #heard = Infinity;
  /** Timers that are listed and due, with the next one last. */
  #due: Timer[] = [];
  /** One step runs at a time: a look at the timers, or the publishing of a page. */
  #step: Promise<void> | undefined;
  /** Whether a drain has to wait for that step. */
  #awaited = false;
  #unsure = true;
  /** Set while it waits for room. */
  #fullTimer: Cancel | undefined;
  /** Whether another step has to follow the one under way. */
  #again = false;
  #active = false;

  constructor(topic: NatsTopic) {
    this.#topic = topic;
    this.#token = topic.stream.token;
    this.#schedules = topic.context.schedules;
    this.#dispatcher = new Dispatcher(topic);
  }

  /** Whether it has yet to see the timers, or its last step has failed. */
  get unsure(): boolean {
    return this.#unsure;
  }

  add({ id, at, entry }: Scheduled): Promise<void> {
    const { name, host: { maxScheduled }, context: { codec, link } } = this.#topic;
    const { messages } = this.#schedules;
    const now = Date.now();
    entry.encoded = bodyOf(entry, codec, link.maxPayload);
    const opened = this.#topic.opened();
    opened.catch(() => {}); // It is awaited only after earlier calls.
    return this.#schedules.call(this.#token, id, true, async (room) => {
      await opened;
      if (!room && !await this.#replaces(id, now)) throw tooManyScheduled(name, maxScheduled);
      await messages.add(this.#token, id, at, entry, now).catch((cause) => {
        if (!(cause instanceof Unanswered)) throw cause;
        this.#schedules.giveUp(cause);
        const message = `${cannot("schedule for", name)}: ${cause.message}`;
        throw new Error(`${message}. It may still have been stored`, { cause });
      });
      this.#schedules.announce(this.#token, at);
    });
  }

  async #replaces(id: string, now: number): Promise<boolean> {
    for await (const { at } of this.#schedules.messages.withId(this.#token, id)) {
      if (at > now) return true;
    }
    return false;
  }

  cancel(id: string): Promise<boolean> {
    const { messages } = this.#schedules;
    return this.#schedules.call(this.#token, id, false, async () => {
      let cancelled = false;
      for await (const message of messages.withId(this.#token, id)) {
        if (!await messages.cancel(this.#token, message)) continue;
        cancelled = true;
        // It may have been the next, or the one that waits for room.
        if (message.at <= this.#next) this.#replan();
      }
      return cancelled;
    });
  }

  count(): Promise<number> {
    return this.#schedules.messages.timers.count(this.#token);
  }

  async delete(): Promise<void> {
    await this.#schedules.messages.removeAll(this.#token);
  }

  takeUp(): void {
    this.#active = true;
    this.#topic.context.addTopic(this.#topic);
    this.#schedules.watch(this.#token, this);
    this.#run(0, -Infinity, true);
  }

  stop(): void {
    this.#active = false;
    this.#fullTimer?.cancel();
    this.#dispatcher.stop();
    this.#schedules.unwatch(this.#token, this);
    this.#topic.host.nextDue(this.#topic, Infinity);
  }

  flushing(): Promise<unknown> | undefined {
    return this.#schedules.calls(this.#token) ?? (this.#awaited ? this.#step : undefined);
  }

  /** A message has been scheduled for `at`. */
  heard(at: number): void {
    if (at < (this.#due[0]?.at ?? -Infinity)) this.#due = [];
    this.#heard = Math.min(this.#heard, at);
    if (this.#step === undefined && at < this.#next) this.#plan(at);
  }

  /** A subscriber in this broker may have made room. */
  released(): void {
    if (this.#fullTimer || this.#dispatcher.reserving) this.#replan();
  }

  #replan(): void {
    if (this.#step) this.#again = true;
    else if (this.#next <= Date.now()) this.#plan(this.#next);
    else this.#run(this.#next, -Infinity, false);
  }

  #plan(at: number): void {
    this.#next = at;
    this.#fullTimer?.cancel();
    this.#fullTimer = undefined;
    if (this.#active) this.#topic.host.nextDue(this.#topic, at);
  }

  /** Finds the next time anew, in case it has missed some news. */
  async look(): Promise<void> {
    await this.#step;
    if (this.#step === undefined) await this.#run(0, -Infinity, false);
  }

  publishDue(now: number): void {
    if (this.#step === undefined) this.#run(this.#next, now, true);
    else this.#awaited = true; // It tells the host of the next time when it ends.
  }

  /** Starts a step, given that no timer is before `from`. */
  #run(from: number, now: number, awaited: boolean): Promise<void> | undefined {
    if (!this.#active) return undefined;
    this.#heard = Infinity;
    this.#again = false;
    this.#awaited = awaited;
    this.#fullTimer?.cancel();
    this.#fullTimer = undefined;
    return this.#step = this.#takeStep(from, now).then(({ next, full }) => {
      this.#step = undefined;
      this.#next = Math.min(next, this.#heard);
      if (!full || this.#again || this.#heard < next) this.#plan(this.#next);
      else if (this.#active) this.#fullTimer = startBackgroundTimer(FULL_MS, () => this.#replan());
    }, (error) => {
      this.#step = undefined;
      this.#unsure = true;
      this.#dispatcher.release();
      if (this.#active && now !== -Infinity) this.#topic.context.scheduler.report(error);
    });
  }

  async #takeStep(from: number, now: number): Promise<{ next: number; full?: boolean }> {
    const { timers } = this.#schedules.messages;
    if (now !== -Infinity) await this.#schedules.calls(this.#token); // They may cancel what is due.
    if (!await this.#schedules.listen()) return { next: Infinity };
    if (from === 0 || this.#due.length === 0) {
      this.#due = [];
      const earliest = await timers.earliest(this.#token, from);
      this.#unsure = false;
      this.#due = earliest.filter(({ at }) => at <= now && at <= this.#heard).reverse();
      if (this.#due.length === 0) {
        this.#dispatcher.release();
        return { next: earliest[0]?.at ?? Infinity };
      }
    }
    const due = this.#due;
    const start = due.at(-1)!.at;
    const { done, full } = await this.#dispatcher.dispatch(due.slice(-PAGE).reverse());
    due.length -= done;
    return { next: this.#due === due ? due.at(-1)?.at ?? start : start, full };
  }
}
