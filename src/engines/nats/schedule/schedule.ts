// One topic's schedule, as this broker runs it. It takes one step at a time: finding the next due time,
// or publishing a page. Each ends by telling the host when the next should begin, except that a full
// topic is tried again on the real clock, and a step that fails leaves that to `DueNotices`.

import type { Cancel } from "../../../base/queue.ts";
import type { Schedule } from "../../../storage/engine.ts";
import type { Scheduled } from "../../../storage/entry.ts";
import { startBackgroundTimer } from "../../clock/clock.ts";
import type { NatsContext } from "../context.ts";
import { bodyOf } from "../format.ts";
import type { NatsTopic } from "../topic.ts";
import { Dispatcher } from "./dispatcher.ts";
import { BUCKET_MS, type Earliest, NO_TIMERS, type Timer } from "./timers.ts";

/** How often a full topic is tried, since it may be another broker that makes room. */
const FULL_MS = 200;
/** The most messages that are published at once. */
const PAGE = 256;

/** The step that is under way, and what has happened since it began. */
interface Step {
  done?: Promise<void>;
  drainWaits: boolean;
  earliestNotice: number;
  /** Whether a message has been settled or cancelled, so that a full topic may not be any more. */
  mayHaveRoom: boolean;
}

/** When the next message is due, and whether it has found no room. */
interface Outcome {
  readonly next: number;
  readonly full?: boolean;
}

export class NatsSchedule implements Schedule {
  readonly #topic: NatsTopic;
  readonly #context: NatsContext;
  readonly #token: string;
  readonly #dispatcher: Dispatcher;
  #takenUp = false;
  /** The earliest due time that this broker knows of. */
  #next = Infinity;
  /** Timers that are listed and due, with the next one last. A list can be long, and slow to get. */
  #listed: Timer[] = [];
  #step: Step | undefined;
  #needsRescan = true;
  /** Set while it waits for room. */
  #fullTimer: Cancel | undefined;

  constructor(topic: NatsTopic) {
    this.#topic = topic;
    this.#context = topic.context;
    this.#token = topic.stream.token;
    this.#dispatcher = new Dispatcher(topic);
  }

  /** Whether it has yet to see the timers, or its last step has failed. */
  get needsRescan(): boolean {
    return this.#needsRescan;
  }

  add(message: Scheduled): Promise<void> {
    const { codec, link, scheduleCalls } = this.#context;
    message.entry.encoded = bodyOf(message.entry, codec, link.maxPayload);
    return scheduleCalls.add(this.#topic, message);
  }

  async cancel(id: string): Promise<boolean> {
    const at = await this.#context.scheduleCalls.cancel(this.#token, id);
    if (at === Infinity) return false;
    if (at < this.#next + BUCKET_MS) this.#retry(); // It may have been the next.
    return true;
  }

  takeUp(): void {
    this.#takenUp = true;
    this.#context.addTopic(this.#topic);
    this.#context.notices.watch(this.#token, this);
    this.#start(() => this.#findNext(0), { drainWaits: true });
  }

  stop(): void {
    this.#takenUp = false;
    this.#fullTimer?.cancel();
    this.#dispatcher.stop();
    this.#context.notices.unwatch(this.#token, this);
    this.#context.host.nextDue(this.#topic, Infinity);
  }

  flushing(): Promise<unknown> | undefined {
    const step = this.#step?.drainWaits ? this.#step.done : undefined;
    return this.#context.scheduleCalls.latest(this.#token) ?? step;
  }

  publishDue(now: number): void {
    if (this.#step) this.#step.drainWaits = true;
    else this.#start((step) => this.#publishPage(now, step), { drainWaits: true });
  }

  /** A message has been scheduled for `at`, by any broker. */
  notice(at: number): void {
    if (this.#listed.length > 0 && at < this.#listed[0]!.at) this.#listed = [];
    if (this.#step) this.#step.earliestNotice = Math.min(this.#step.earliestNotice, at);
    else if (at < this.#next) this.#plan(at);
  }

  /** Finds the next due time anew, in case it has missed a notice. */
  async rescan(): Promise<void> {
    this.#needsRescan = true;
    while (this.#step) await this.#step.done;
    await this.#start(() => this.#findNext(0), { drainWaits: false });
  }

  /** A subscriber in this broker may have made room. */
  released(): void {
    if (this.#dispatcher.reserving) this.#retry();
  }

  /** The next message may be gone, or have room. */
  #retry(): void {
    if (this.#step) this.#step.mayHaveRoom = true;
    else if (this.#next <= Date.now()) this.#plan(this.#next);
    else this.#start(() => this.#findNext(this.#next), { drainWaits: false });
  }

  #plan(at: number): void {
    this.#next = at;
    this.#fullTimer?.cancel();
    if (this.#takenUp) this.#context.host.nextDue(this.#topic, at);
  }

  #start(
    work: (step: Step) => Promise<Outcome>,
    { drainWaits }: Pick<Step, "drainWaits">,
  ): Promise<void> | undefined {
    if (!this.#takenUp) return undefined;
    const step: Step = this.#step = { drainWaits, earliestNotice: Infinity, mayHaveRoom: false };
    this.#fullTimer?.cancel();
    return step.done = work(step).then(
      (outcome) => this.#ended(step, outcome),
      (error) => this.#failed(error),
    );
  }

  #ended({ earliestNotice, mayHaveRoom }: Step, { next, full }: Outcome): void {
    this.#step = undefined;
    if (!full || mayHaveRoom || earliestNotice < next) {
      return this.#plan(Math.min(next, earliestNotice));
    }
    this.#next = next;
    if (this.#takenUp) this.#fullTimer = startBackgroundTimer(FULL_MS, () => this.#retry());
  }

  #failed(error: unknown): void {
    this.#step = undefined;
    this.#needsRescan = true;
    this.#dispatcher.release();
    // With nothing due, an outage is left for the calls that it fails to report.
    if (this.#takenUp && this.#next <= Date.now()) this.#context.scheduler.report(error);
  }

  /** Returns the first timers, given that there is none before `from`. */
  async #list(from: number): Promise<Earliest> {
    const { notices, scheduled: { timers } } = this.#context;
    this.#listed = [];
    if (!await notices.listen()) return NO_TIMERS;
    const earliest = await timers.earliest(this.#token, from);
    if (from === 0) this.#needsRescan = false;
    return earliest;
  }

  async #findNext(from: number): Promise<Outcome> {
    return this.#idleUntil((await this.#list(from)).next);
  }

  #idleUntil(next: number): Outcome {
    if (next > Date.now()) this.#dispatcher.release(); // What it kept room for is gone.
    return { next };
  }

  async #publishPage(now: number, step: Step): Promise<Outcome> {
    await this.#context.scheduleCalls.latestCancel(this.#token); // It may be of what is due.
    if (this.#listed.length === 0) {
      const { timers, next } = await this.#list(this.#next);
      const until = Math.min(now, step.earliestNotice);
      this.#listed = timers.filter(({ at }) => at <= until).reverse();
      if (this.#listed.length === 0) return this.#idleUntil(next);
    }
    const listed = this.#listed;
    const page = listed.slice(-PAGE).reverse();
    const { done, full } = await this.#dispatcher.dispatch(page);
    listed.length -= done;
    // Once the list is used up, or a notice has emptied it, the next step lists from here.
    return { next: (this.#listed.at(-1) ?? page[0]!).at, full };
  }
}
