import type { MaybePromise, Topic } from "../storage/engine.ts";
import type { Assignment } from "./assignment.ts";
import type { Member } from "./member.ts";
import type { PartitionReader } from "./partition_reader.ts";

/** A consumer's way through one partition, or through the letters that are redriven to it. */
export interface Progress {
  readonly assignment: Assignment;
  /** Everything before this is settled. */
  readonly settledUpTo: number;
  /** How far there is to go. It falls if a waiting publish is withdrawn. */
  readonly due: number;
}

interface Goal {
  readonly progress: Progress;
  readonly offset: number;
  /** Unset for redriven letters. */
  readonly partition?: number;
}

/** How far a member had to go at some moment. A drain, or `until: "end"`, waits for it. */
export class Barrier {
  /** By partition. */
  readonly #offsets = new Map<Topic, number[]>();
  /** A goal that has been met is not looked at again. */
  readonly #unmet: Goal[] = [];

  /**
   * At the `"end"` of what this broker knows to be accepted, or of what is `"due"` once waiting
   * publishes are. `ends` has the partitions' ends where the engine had to be asked.
   */
  constructor(member: Member, at: "end" | "due", ends?: Map<Topic, readonly number[]>) {
    for (const assignment of member.assignments) {
      const { topic, readers, redrives } = assignment;
      const offsets: number[] = [];
      for (const progress of readers) {
        const { partition } = progress.cursor;
        const offset = offsets[partition] = ends?.get(topic)?.[partition] ?? progress.cursor[at];
        this.#unmet.push({ progress, offset, partition });
      }
      this.#offsets.set(topic, offsets);
      if (redrives) this.#unmet.push({ progress: redrives, offset: redrives.due });
    }
  }

  /**
   * After all that was published before this call, by any broker. Shared storage has to wait for
   * the publishes that have no room yet to count them, and does so only if `awaitQueued`.
   */
  static now(member: Member, awaitQueued: boolean): MaybePromise<Barrier> {
    const { server, peers } = member.consumer.context.store;
    peers?.catchUp();
    if (server === undefined) return new Barrier(member, "due");
    const asked = member.assignments.map(async ({ topic }) => {
      return [topic, await server.ends(topic, awaitQueued)] as const;
    });
    return Promise.all(asked).then((ends) => new Barrier(member, "due", new Map(ends)));
  }

  /** A partition that came into use after the barrier has nothing before it. */
  goalOf({ assignment, cursor }: PartitionReader): number {
    return this.#offsets.get(assignment.topic)?.[cursor.partition] ?? 0;
  }

  get reached(): boolean {
    while (this.#unmet.length > 0 && isMet(this.#unmet.at(-1)!)) this.#unmet.pop();
    return this.#unmet.length === 0;
  }
}

function isMet({ progress, offset, partition }: Goal): boolean {
  const { current } = progress.assignment;
  // If the group has been moved, or the partition has changed hands, the new reader has to get as far.
  if (partition !== undefined && (current !== progress.assignment || current.changesReaders)) {
    const reader = current.readers.find(({ cursor }) => cursor.partition === partition);
    if (reader === undefined) return current.closed;
    progress = reader;
  }
  return progress.assignment.closed || progress.settledUpTo >= Math.min(offset, progress.due);
}
