import type { MaybePromise } from "../storage/engine.ts";
import type { Assignment } from "./assignment.ts";
import type { Member } from "./member.ts";

/** A consumer's way through one partition, or through the letters that are redriven to it. */
export interface Progress {
  readonly assignment: Assignment;
  /** Everything before this is settled. */
  readonly settledUpTo: number;
  /** How far there is to go. It falls if a waiting publish is withdrawn. */
  readonly due: number;
}

/** How far a member had to go at some moment. A drain, or `until: "end"`, waits for it. */
export class Barrier {
  readonly #goals = new Map<Progress, number>();
  /** A goal that has been met is not looked at again. */
  readonly #unmet: Progress[] = [];

  /**
   * At the `"end"` of what this broker knows to be accepted, or of what is `"due"` once waiting
   * publishes are. `ends` has the partitions' ends where the engine had to be asked.
   */
  constructor(member: Member, at: "end" | "due", ends?: Map<Assignment, readonly number[]>) {
    for (const assignment of member.assignments) {
      for (const reader of assignment.readers) {
        const { cursor } = reader;
        this.#add(reader, ends?.get(assignment)?.[cursor.partition] ?? cursor[at]);
      }
      const { redrives } = assignment;
      if (redrives) this.#add(redrives, redrives.due);
    }
  }

  /**
   * After all that was published before this call, by any broker. Shared storage has to wait for
   * the publishes that have no room yet to count them, and does so only if `awaitQueued`.
   */
  static now(member: Member, awaitQueued: boolean): MaybePromise<Barrier> {
    const { shared } = member.consumer.context.store;
    if (shared === undefined) return new Barrier(member, "due");
    const asked = member.assignments.map(async (assignment) => {
      return [assignment, await shared.ends(assignment.topic, awaitQueued)] as const;
    });
    return Promise.all(asked).then((ends) => new Barrier(member, "due", new Map(ends)));
  }

  #add(progress: Progress, goal: number): void {
    this.#goals.set(progress, goal);
    this.#unmet.push(progress);
  }

  /** A partition that came into use after the barrier has nothing before it. */
  goalOf(progress: Progress): number {
    return this.#goals.get(progress) ?? 0;
  }

  get reached(): boolean {
    while (this.#unmet.length > 0) {
      const progress = this.#unmet.at(-1)!;
      const goal = Math.min(this.goalOf(progress), progress.due);
      if (!progress.assignment.closed && progress.settledUpTo < goal) return false;
      this.#unmet.pop();
    }
    return true;
  }
}
