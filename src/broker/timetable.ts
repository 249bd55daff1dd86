// Tells each topic's schedule when its next message is due.
//
// One timer waits for the earliest. It goes by the global `setTimeout`, which may be fake, and never
// keeps the process alive. A timer does not count the time that the machine sleeps, nor notice a
// clock that is set. So a second, real one looks at the clock now and then, and that is also the one
// that keeps the process alive.

import { Heap } from "../base/heap.ts";
import { isFake, nextTurn, pace, timestamp } from "../base/pace.ts";
import type { Cancel } from "../base/queue.ts";
import { BACKGROUND_TIMERS, inBackground, REAL_TIMERS, startTimer } from "../base/timer.ts";
import type { Consumer } from "../delivery/consumer.ts";
import type { Topic } from "../storage/engine.ts";

const CHECK_MS = 30_000;

interface Due {
  readonly topic: Topic;
  readonly at: number;
  place?: Cancel;
}

function isRead({ subscribers }: Topic): boolean {
  for (const { hasMembers } of subscribers) {
    if (hasMembers) return true;
  }
  return false;
}

export class Timetable {
  readonly #byTime = new Heap<Due>();
  readonly #byTopic = new Map<Topic, Due>();
  /** Those of the topics that a member in this broker reads. */
  readonly #subscribed = new Set<Topic>();
  #timer: Cancel | undefined;
  /** What that timer waits for. Unset if it has to be started anew. */
  #timerAt: number | undefined = Infinity;
  #turn: Promise<void> | undefined;
  #check: Cancel | undefined;
  /** When that check is to come, by `performance.now()`. It outlasts a change of the timer. */
  #checkAt: number | undefined;
  #keepsAlive = false;
  /** Nothing that is due after this is published, so that closing comes to an end. */
  #cutoff = Infinity;
  #publishing = false;

  has(topic: Topic): boolean {
    return this.#byTopic.has(topic);
  }

  /** `at` is `Infinity` if nothing is to come. */
  set(topic: Topic, at: number): void {
    const before = this.#byTopic.get(topic);
    if (at === (before?.at ?? Infinity)) return;
    before?.place?.cancel();
    if (at === Infinity) {
      this.#byTopic.delete(topic);
    } else {
      const due: Due = { topic, at };
      due.place = this.#byTime.push(due, at);
      this.#byTopic.set(topic, due);
    }
    if (before === undefined || at === Infinity) this.#reviewReaders(topic);
    this.#setTimers();
  }

  membersChanged(consumer: Consumer): void {
    if (this.#byTopic.size === 0) return;
    for (const { topic } of consumer.assignments) this.readersChanged(topic);
  }

  readersChanged(topic: Topic): void {
    if (!this.has(topic)) return;
    this.#reviewReaders(topic);
    this.#setTimers();
  }

  #reviewReaders(topic: Topic): void {
    const read = this.has(topic) && isRead(topic);
    if (read) this.#subscribed.add(topic);
    else this.#subscribed.delete(topic);
  }

  get #nextAt(): number {
    const at = this.#byTime.first?.at ?? Infinity;
    return at > this.#cutoff ? Infinity : at;
  }

  /** If something is due, resolves once it has had its turn. */
  flushing(): Promise<unknown> | undefined {
    return this.#nextAt <= Date.now() ? this.#publishNextTurn() : undefined;
  }

  /** From now on only what is due by `time` is published. */
  cutOff(time: number): void {
    this.#cutoff = time;
    this.#setTimers();
  }

  stop(): void {
    this.cutOff(-Infinity);
  }

  /** A message has been scheduled for `now`, which closing waits for as it would for a publish. */
  extendCutoff(now: number): void {
    if (this.#cutoff !== -Infinity && this.#cutoff < now) this.cutOff(now);
  }

  #publishNextTurn(): Promise<void> {
    return this.#turn ??= nextTurn().then(() => {
      this.#turn = undefined;
      this.#publishDue();
    });
  }

  #publishDue(): void {
    // Not `Date.now()`, or a message could get a timestamp from before it was due.
    const now = Math.min(timestamp(), this.#cutoff);
    this.#publishing = true;
    const unfinished: Topic[] = [];
    while (this.#nextAt <= now) {
      const { topic } = this.#byTime.first!;
      this.set(topic, Infinity);
      topic.schedule.publishDue(now);
      if ((this.#byTopic.get(topic)?.at ?? Infinity) <= now) {
        unfinished.push(topic);
        this.set(topic, Infinity);
      }
      if (pace() !== undefined) break;
    }
    // They go on in the next turn, behind the topics that have been waiting.
    for (const topic of unfinished) this.set(topic, now);
    this.#publishing = false;
    this.#timerAt = undefined;
    this.#setTimers();
  }

  #setTimers(): void {
    if (this.#publishing) return;
    const at = this.#nextAt;
    if (at !== this.#timerAt) {
      const delay = Math.max(0, at - Date.now());
      this.#timerAt = at;
      this.#timer?.cancel();
      this.#timer = startTimer(delay, () => this.#publishDue(), inBackground(globalThis));
      // What is due already must not wait for a fake clock to be moved.
      if (delay === 0) this.#publishNextTurn();
    }
    this.#setCheck(at !== Infinity);
  }

  #setCheck(wanted: boolean): void {
    const keepsAlive = this.#subscribed.size > 0;
    if (!wanted || keepsAlive !== this.#keepsAlive) {
      this.#check?.cancel();
      this.#check = undefined;
    }
    this.#keepsAlive = keepsAlive;
    if (!wanted) this.#checkAt = undefined;
    // If there are no real timers, checking would turn a fake month into thousands of steps.
    if (!wanted || isFake(REAL_TIMERS.setTimeout, "setTimeout")) return;
    this.#checkAt ??= performance.now() + CHECK_MS;
    this.#check ??= startTimer(this.#checkAt - performance.now(), () => {
      this.#check = this.#checkAt = undefined;
      this.#publishDue();
    }, keepsAlive ? REAL_TIMERS : BACKGROUND_TIMERS);
  }
}
