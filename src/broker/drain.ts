import { unlessAborted } from "../base/abort.ts";
import { nextTurn } from "../base/pace.ts";
import type { Group } from "../delivery/group.ts";
import { Mark } from "../delivery/mark.ts";
import type { Blocker, Wait } from "../storage/host.ts";
import type { Parts } from "./parts.ts";

/**
 * Waits until handlers and running loops have nothing left to do. Work can flow back to a
 * subscription that was already passed, so it sweeps until one sweep meets no obstacle.
 */
export class Drain implements Wait {
  readonly who: string;
  readonly #parts: Parts;
  readonly #signal: AbortSignal | undefined;
  #pumped = -1;
  #published = Infinity;
  #flowing = false;

  constructor(parts: Parts, who: string, signal: AbortSignal | undefined) {
    this.who = who;
    this.#parts = parts;
    this.#signal = signal;
  }

  /** `then` runs in the same step as the last sweep, before any new work can come. */
  async run(then?: () => void): Promise<void> {
    const { context, store, groups } = this.#parts;
    const stall = context.monitor.watch(this);
    const aim = context.closed ? undefined : store.aim?.();
    context.draining++;
    try {
      for (const group of groups.all()) group.rouse();
      await unlessAborted(aim?.done, this.#signal);
      for (let clear = false; !clear;) {
        clear = true;
        for (const obstacle of this.#obstacles()) {
          clear = false;
          await unlessAborted(obstacle, this.#signal);
        }
      }
      then?.();
    } finally {
      context.draining--;
      aim?.cancel();
      stall.cancel();
    }
  }

  *#obstacles(): Generator<Promise<unknown>> {
    const { context, groups, topics, publisher } = this.#parts;
    const passed = new Set<Group>();
    for (const member of groups.members) {
      const { group } = member;
      if (!member.attended) continue;
      if (member.active && !member.registered) yield member.registering!;
      if (member.active && !passed.has(group)) {
        passed.add(group);
        const mark = Mark.at(group.taps, "end");
        const reached = () => !member.active || context.halted || mark.reached;
        if (!reached()) yield group.drain(reached, this.#signal);
      }
      const idle = () => !member.attended || !member.busy && member.hand.size === 0;
      const done = () => idle() || !groups.members.has(member);
      if (!done()) yield group.drain(done, this.#signal);
    }
    for (const source of [context.office, ...topics.all().map(({ topic }) => topic)]) {
      const settling = source.settling();
      if (settling) yield settling;
    }
    // A publishAll that is only letting the event loop turn is not done. It resumes on the
    // first of these turns, and has shown that it has more by the second.
    if (publisher.pumps.size > 0 && publisher.pumped !== this.#pumped && !context.halted) {
      this.#pumped = publisher.pumped;
      yield nextTurn().then(nextTurn);
    }
  }

  #awaited(): Set<Group> {
    const members = [...this.#parts.groups.members];
    return new Set(members.filter((member) => member.attended).map(({ group }) => group));
  }

  backlog(): number {
    const published = this.#parts.topics.all().reduce((sum, { topic }) => sum + topic.published, 0);
    this.#flowing = published > this.#published;
    this.#published = published;
    return [...this.#awaited()].reduce((sum, group) => sum + group.lag, 0);
  }

  blockers(): Blocker[] {
    const busy = [...this.#parts.groups.members].filter((member) => member.busy);
    const taps = [
      ...[...this.#awaited()].flatMap(({ taps }) => taps.filter((tap) => tap.lag > 0)),
      ...busy.flatMap(({ group }) => group.lag === 0 ? group.taps.slice(0, 1) : []),
    ];
    if (!this.#flowing) return taps;
    const diagnose = () => "a publisher keeps going: stop your sources before you drain or close";
    return taps.map(({ name, topic }) => ({ name, topic, diagnose }));
  }
}
