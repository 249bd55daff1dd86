import { Queue } from "../base/queue.ts";
import type { Entry, Letter } from "../storage/entry.ts";
import type { Assignment } from "./assignment.ts";
import type { Progress } from "./barrier.ts";
import type { DeadLetterQueue } from "./dead_letter_queue.ts";
import { Lane, type Source } from "./lane.ts";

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
    failed(): void {},
    settled: ({ letter }) => this.#deadLetters.redriven(letter!),
  };
  readonly #deadLetters: DeadLetterQueue;
  readonly #lane: Lane;
  readonly #waiting = new Queue<Letter>();
  /** Letters are numbered as they are added, so that a drain can wait for them. */
  #added = 0;
  /** Whether the lane has one. Letters are not consecutive, so even a batch holds only one. */
  #taken = false;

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

  add(letter: Letter): void {
    this.#waiting.push(letter);
    this.#added++;
    this.#lane.wake();
  }

  pending(): boolean {
    return this.#waiting.size > 0;
  }

  next(): Entry | undefined {
    if (this.#taken || !this.pending()) return undefined;
    const letter = this.#waiting.shift()!;
    this.#taken = true;
    return { ...letter.entry, letter };
  }

  commit(oldest: Entry | undefined): void {
    this.#taken = oldest !== undefined;
  }

  handBack(entries: readonly Entry[]): boolean {
    for (const { letter } of entries) this.#deadLetters.unhide(letter!);
    this.#taken = false;
    return true;
  }

  /** With no member to take them, the letters that are not in flight become dead letters again. */
  rest(): void {
    const letters = this.#waiting.values();
    while (this.pending()) this.#waiting.shift();
    this.#lane.rest();
    for (const letter of letters) this.#deadLetters.unhide(letter);
  }
}
