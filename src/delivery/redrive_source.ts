import { RESOLVED } from "../base/pace.ts";
import { Queue } from "../base/queue.ts";
import type { Entry, Letter, LetterRef } from "../storage/entry.ts";
import type { Assignment } from "./assignment.ts";
import type { Progress } from "./barrier.ts";
import type { DeadLetterQueue } from "./dead_letter_queue.ts";
import { Lane, type Queued, type Source } from "./lane.ts";

/**
 * Fills a lane with the dead letters of one topic that are on their way back to a consumer. Each
 * stays in the store, hidden, until it is settled, so neither a crash nor leaving loses it.
 */
export class RedriveSource implements Source, Progress {
  readonly assignment: Assignment;
  readonly urgent = true;
  /** Attempts at a redriven letter are not stored. Settling it removes the letter. */
  readonly cursor: Source["cursor"] = {
    unread: 0,
    delivered(): void {},
    commit(): void {},
    failed: (entry) => entry,
    settled: () => this.#deadLetters.redriven(this.#taken!),
  };
  readonly #deadLetters: DeadLetterQueue;
  readonly #lane: Lane;
  readonly #waiting = new Queue<LetterRef>();
  /** Letters are numbered as they are added, so that a drain can wait for them. */
  #added = 0;
  /** The one that the lane has. Letters are not consecutive, so even a batch holds only one. */
  #taken: LetterRef | undefined;
  /** The content of the first that waits. Only one is read at a time, as they may be large. */
  #read: { readonly ref: LetterRef; done: boolean; letter?: Letter | undefined } | undefined;

  constructor(assignment: Assignment) {
    this.assignment = assignment;
    this.#deadLetters = assignment.consumer.context.deadLetters;
    this.#lane = new Lane(assignment, this);
  }

  get due(): number {
    return this.#added;
  }

  get unsettled(): number {
    return this.#waiting.size + this.#lane.size;
  }

  /** A letter counts until its delivery ends, even once it is dead-lettered out of its batch. */
  get settledUpTo(): number {
    return this.#added - this.#waiting.size - (this.#taken ? 1 : 0);
  }

  get failures(): readonly Queued[] {
    return this.#lane.queued.filter(({ spent }) => spent !== undefined);
  }

  add(letter: LetterRef): void {
    this.#waiting.push(letter);
    this.#added++;
    if (this.#waiting.size === 1) this.#startReading(letter);
    this.#lane.wake();
  }

  pending(): boolean {
    return this.#waiting.size > 0;
  }

  next(): Entry | undefined {
    while (this.#taken === undefined && this.pending()) {
      const ref = this.#waiting.first!.value;
      if (this.#read?.ref !== ref) this.#startReading(ref);
      const { done, letter } = this.#read!;
      if (!done) return undefined;
      this.#waiting.shift();
      this.#read = undefined;
      if (letter !== undefined) {
        this.#taken = ref;
        return { ...letter.entry, letter: ref };
      }
      // Another broker has removed it, or it cannot be read and stays a dead letter.
      this.#deadLetters.unhide(ref);
      RESOLVED.then(() => this.assignment.consumer.changed());
    }
  }

  #startReading(ref: LetterRef): void {
    const found = this.#deadLetters.read(ref);
    if (!(found instanceof Promise)) {
      this.#read = { ref, done: true, letter: found };
      return;
    }
    const read = this.#read = { ref, done: false };
    this.assignment.wakeAfter(
      found.then((letter) => Object.assign(read, { done: true, letter })),
      this.#lane,
    );
  }

  commit(oldest: Queued | undefined): void {
    if (oldest === undefined) this.#taken = undefined;
  }

  handBack(entries: readonly Queued[]): boolean {
    if (entries.length > 0) this.#deadLetters.unhide(this.#taken!);
    this.#taken = undefined;
    return true;
  }

  takeRetry(): boolean {
    return false;
  }

  /** With no member to take them, the letters that are not in flight become dead letters again. */
  rest(): void {
    const letters = this.#waiting.values();
    while (this.pending()) this.#waiting.shift();
    this.#read = undefined;
    this.#lane.rest();
    for (const letter of letters) this.#deadLetters.unhide(letter);
  }
}
