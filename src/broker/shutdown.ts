import { nextTurn } from "../base/pace.ts";
import type { Cancel } from "../base/queue.ts";
import { startTimer } from "../base/timer.ts";
import { Mark } from "../delivery/mark.ts";
import type { Member } from "../delivery/member.ts";
import { Reader } from "../delivery/reader.ts";
import { BrokerClosedError } from "../storage/errors.ts";
import { Drain } from "./drain.ts";
import type { Parts } from "./parts.ts";
import type { CloseResult } from "./types.ts";

/** The closing of a broker: drain, then end everything in one step, then close the engine. */
export class Shutdown {
  readonly result: Promise<CloseResult>;
  readonly #parts: Parts;
  readonly #deadline = new AbortController();
  readonly #timers: Cancel[] = [];
  #abandoned = 0;
  #over = false;

  constructor(parts: Parts) {
    this.#parts = parts;
    this.result = this.#run();
  }

  /** Every call of `close` can make it less patient, and none more. */
  hurry(timeout: number, drain: boolean): void {
    const { context, groups } = this.#parts;
    if (this.#over) return;
    if (timeout === 0) this.#deadline.abort();
    else this.#timers.push(startTimer(timeout, () => this.#deadline.abort()));
    if (drain || context.closed) return;
    context.halted = true;
    for (const { group } of groups.members) group.changed();
  }

  async #run(): Promise<CloseResult> {
    const { context, store } = this.#parts;
    const { signal } = this.#deadline;
    try {
      await new Drain(this.#parts, "Closing is", signal).run(() => this.#end());
    } catch (error) {
      if (!signal.aborted) context.monitor.report(error);
      this.#end();
    }
    // Calls on dead letters that are under way finish, on an engine that answers at once.
    if (context.office.settling()) await nextTurn();
    // An engine that cannot be reached must not keep the broker from closing.
    const counted = context.office.count().catch((error) => (context.monitor.report(error), 0));
    await store.close?.(signal);
    const deadLetters = await counted;
    this.#over = true;
    for (const timer of this.#timers) timer.cancel();
    return { abandoned: this.#abandoned, deadLetters };
  }

  #end(): void {
    const { context, store, groups, publisher } = this.#parts;
    const error = new BrokerClosedError("The broker closed before all messages were settled");
    context.closed = context.halted = true;
    context.office.close();

    // In memory, a subscription that no loop is reading stays readable to its end.
    const stays = (member: Member) => member.active && !member.attended && !store.durable;
    const members = [...groups.members];
    const stopped = members.filter((member) => !stays(member));
    const live = groups.all();
    const losses = new Map<string, number>();
    for (const { name, group, holding } of stopped) {
      if (!live.has(group)) losses.set(name, holding);
    }
    for (const member of stopped) member.unpark();
    publisher.close();
    const attempts = stopped.flatMap((member) => member.abandon());
    for (const member of stopped) {
      member.end(member instanceof Reader && member.group.lag > 0 ? { error } : undefined);
    }
    for (const group of live) {
      group.rouse();
      if (group.members.size > 0) continue;
      for (const tap of group.taps) tap.close();
      if (!group.shared || !store.durable) losses.set(group.label, group.lag);
    }
    context.halted = false;
    for (const member of members.filter(stays)) {
      for (const attempt of member.hand.values()) attempt.stopTimer();
      if (!member.until) member.endAt(Mark.at(member.group.taps, "end"));
    }
    this.#abandoned = context.monitor.abandoned(losses);
    // Last, since abort listeners are user code.
    for (const attempt of attempts) attempt.abort(error);
  }
}
