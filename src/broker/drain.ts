import { throwIfAborted } from "../base/abort.ts";
import { nextTurn, RESOLVED } from "../base/pace.ts";
import { select } from "../channel/select.ts";
import { Barrier } from "../delivery/barrier.ts";
import type { Consumer } from "../delivery/consumer.ts";
import type { Blocker, Wait } from "../storage/engine.ts";
import type { Parts } from "./parts.ts";

/**
 * Waits until handlers and running loops have nothing left to do. Work can flow back to a
 * subscription that was already passed, so it sweeps until one sweep meets no obstacle.
 */
export class Drain implements Wait {
  readonly who: string;
  readonly #parts: Parts;
  readonly #signal: AbortSignal | undefined;
  /** The publisher's `progress` at the last sweep. */
  #progress = -1;
  /** How many messages had been published at the last look for a stall, and whether that rose. */
  #published = Infinity;
  #publishing = false;

  constructor(parts: Parts, who: string, signal: AbortSignal | undefined) {
    this.who = who;
    this.#parts = parts;
    this.#signal = signal;
  }

  /** `then` runs in the same step as the last sweep, before any new work can come. */
  async run(then?: () => void): Promise<void> {
    const { context, store } = this.#parts;
    const options = { priority: true, signal: this.#signal };
    const stall = context.stalls.watch(this);
    const ends = context.closed ? undefined : (store.server ?? store.peers)?.freezeEnds();
    context.countDrains(1);
    try {
      for (const consumer of context.consumers) consumer.endLingering();
      throwIfAborted(this.#signal);
      if (ends) await select({ known: ends.known }, options);
      else await RESOLVED; // A loop that starts in this very step is to be waited for.
      let clear = false;
      while (!clear) {
        clear = true;
        for (const obstacle of this.#obstacles()) {
          clear = false;
          await select({ obstacle }, options);
        }
      }
      then?.();
    } finally {
      context.countDrains(-1);
      context.monitor.printCounts();
      ends?.cancel();
      stall.cancel();
    }
  }

  *#obstacles(): Generator<Promise<unknown>> {
    const { context, topics, timetable, publisher } = this.#parts;
    const passed = new Set<Consumer>();
    for (const member of context.members) {
      const { consumer } = member;
      if (!member.attended) continue;
      if (member.active && member.registering) yield member.registering;
      if (member.active && !passed.has(consumer)) {
        if (!member.restricted) passed.add(consumer);
        const barrier = new Barrier(member, "end");
        const reached = () =>
          !member.active || context.halted || consumer.paused || barrier.reached;
        if (!reached()) yield consumer.drain(reached, this.#signal);
      }
      const done = () => !member.attended || member.idle || !context.members.has(member);
      if (!done()) yield consumer.drain(done, this.#signal);
    }
    for (
      const writer of [
        context.deadLetters,
        ...topics.all().map(({ topic }) => topic),
        timetable,
      ]
    ) {
      const flushing = writer.flushing();
      if (flushing) yield flushing;
    }
    // A publishAll that is only letting the event loop turn is not done. It resumes on the first
    // of these turns, and has shown that it has more by the second.
    if (publisher.streaming && publisher.progress !== this.#progress && !context.halted) {
      this.#progress = publisher.progress;
      yield nextTurn().then(nextTurn);
    }
  }

  get #awaited(): Consumer[] {
    const attended = [...this.#parts.context.members].filter((member) => member.attended);
    return [...new Set(attended.map(({ consumer }) => consumer))];
  }

  /** Called at each look for a stall, so it also notes whether publishing goes on. */
  backlog(): number {
    const published = this.#parts.topics.all().reduce((sum, { topic }) => sum + topic.published, 0);
    this.#publishing = published > this.#published;
    this.#published = published;
    return this.#awaited.reduce((sum, consumer) => sum + consumer.lag, 0);
  }

  blockers(): Blocker[] {
    const behind = this.#awaited.filter(({ hasMembers, paused }) => hasMembers && !paused)
      .flatMap(({ assignments }) => assignments.filter(({ lag }) => lag > 0));
    const busy = [...this.#parts.context.members].filter((member) =>
      !member.idle && member.attended
    );
    const blockers = [...behind, ...busy.flatMap((member) => member.blockers)];
    if (!this.#publishing) return blockers;
    const diagnose = () => "a publisher keeps going: stop your sources before you drain or close";
    return blockers.map(({ name, topic }) => ({ name, topic, diagnose }));
  }
}
