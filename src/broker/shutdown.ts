import { after } from "../channel/cases.ts";
import { select } from "../channel/select.ts";
import { Barrier } from "../delivery/barrier.ts";
import type { Member } from "../delivery/member.ts";
import { Message } from "../delivery/message.ts";
import { PullMember } from "../delivery/pull_member.ts";
import type { TopicState } from "../storage/engine.ts";
import { BrokerClosedError } from "../storage/errors.ts";
import { Drain } from "./drain.ts";
import type { Parts } from "./parts.ts";
import type { CloseResult } from "./types.ts";

/** The closing of a broker: drain, then end everything in one step, then close the engine. */
export class Shutdown {
  readonly #parts: Parts;
  readonly #deadline = new AbortController();
  readonly #result: Promise<CloseResult>;
  #abandoned = 0;

  constructor(parts: Parts) {
    this.#parts = parts;
    parts.timetable.cutOff(Date.now());
    parts.store.peers?.limitWaits(this.#deadline.signal);
    this.#result = this.#run();
  }

  /** Waits for the result. Every call of `close` can make it less patient, and none more. */
  async wait(timeout: number, drain: boolean): Promise<CloseResult> {
    const { context, timetable } = this.#parts;
    if (!drain && !context.closed) {
      timetable.stop();
      context.halt();
    }
    const cases = { closed: this.#result, late: after(timeout) };
    if (timeout === 0 || (await select(cases, { priority: true })).key === "late") {
      this.#deadline.abort();
    }
    return { ...await this.#result };
  }

  async #run(): Promise<CloseResult> {
    const { context: { monitor, deadLetters }, store } = this.#parts;
    const { signal } = this.#deadline;
    try {
      await new Drain(this.#parts, "Closing is", signal).run(() => this.#end());
    } catch (error) {
      if (!signal.aborted) monitor.report(error);
      this.#end();
    }
    // Calls on dead letters that are under way finish, on an engine that answers at once.
    if (!store.server) await deadLetters.flushing();
    // An engine that cannot be reached must not keep the broker from closing.
    const counted = deadLetters.count().catch((error) => {
      monitor.report(error);
      return 0;
    });
    await store.close(signal);
    monitor.printCounts();
    return { abandoned: this.#abandoned, deadLetters: await counted };
  }

  #end(): void {
    const { context, store, timetable, observer } = this.#parts;
    const error = new BrokerClosedError("The broker closed before all messages were settled");
    // In memory, a subscription that no loop is reading stays readable to its end.
    const stays = (member: Member) =>
      member.active && !member.attended && !store.durable && !member.consumer.paused;
    const members = [...context.members];
    const staying = members.filter(stays);
    observer?.close();
    context.close();
    timetable.stop();
    const abandoned = this.#stop(members.filter((member) => !stays(member)), error);
    context.liftHalt();
    for (const member of staying) {
      for (const message of member.open) Message.laneOf(message)!.cancelTimer();
      if (!member.bounded) member.endAt(new Barrier(member, "end"));
    }
    // Last, since abort listeners are user code.
    for (const message of abandoned) Message.abort(message, error);
  }

  /** Ends `members` and publishers, and reports what is lost. Returns the messages to abort. */
  #stop(members: Member[], error: Error): Message[] {
    const { context, store, topics, publisher } = this.#parts;
    // A group's label changes as its members end.
    const labels = new Map([...context.consumers].map((consumer) => [consumer, consumer.label]));
    const losses: [string, number][] = members
      .filter(({ consumer }) => !labels.has(consumer))
      .map(({ name, inFlight }) => [name, inFlight]);
    for (const member of members) member.stopWaiting();
    publisher.close();
    // Closing is not meant to finish the backlog of a group that is paused.
    const done = new Set(members.filter(({ consumer, idle }) => consumer.paused && idle));
    const messages = members.flatMap((member) => member.abandon());
    for (const member of members) {
      const cutShort = member instanceof PullMember && member.consumer.lag > 0 && !done.has(member);
      member.end(cutShort ? { error } : undefined);
    }
    for (const [consumer, label] of labels) {
      consumer.endSleeps();
      for (const assignment of consumer.assignments) {
        if (assignment.members.length > 0) continue;
        assignment.close();
        if (consumer.grouped && store.durable) continue;
        // A redriven letter that has just failed again is not lost: the store still has it.
        losses.push([label, assignment.lag - (assignment.redrives?.unsettled ?? 0)]);
      }
    }
    const lost = store.durable
      ? []
      : topics.all().filter(({ topic }) => topic.losesDataIfForgotten);
    const scheduled = lost.reduce(
      (sum, { topic }) => sum + (topic.describe() as TopicState).scheduled,
      0,
    );
    this.#abandoned = context.monitor.abandoned(losses, scheduled);
    return messages;
  }
}
