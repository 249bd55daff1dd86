import { Queue } from "../base/queue.ts";
import type { Entry, Letter } from "../storage/entry.ts";
import { Lane, type Tally } from "./lane.ts";

/**
 * The dead letters of one topic that are on their way back to a subscription. Each stays
 * in the store, hidden, until it is settled, so neither a crash nor leaving loses it.
 */
export class RedriveLane extends Lane {
  readonly #waiting = new Queue<Letter>();
  /** Letters are numbered as they are added, so that a drain can wait for them. */
  due = 0;
  position = 0;

  constructor(tap: Tally) {
    super(tap, {
      update(): void {},
      finish: ({ letter }) => tap.group.context.office.clear(letter!),
    });
  }

  /** How many letters are not settled. */
  get size(): number {
    return this.due - this.position;
  }

  add(letter: Letter): void {
    this.#waiting.push(letter);
    this.due++;
    this.tap.open++;
    if (this.entries.length === 0) this.offer();
  }

  /** Shows the letters that no one has in hand in the store again. */
  giveUp(): void {
    const letters = this.#waiting.values();
    while (this.#waiting.shift());
    if (!this.held) letters.push(...this.entries.splice(0).map(({ letter }) => letter!));
    this.endWait();
    for (const letter of letters) this.tap.group.context.office.restore(letter);
    this.tap.open -= letters.length;
    this.position += letters.length;
  }

  protected pull(): Entry | undefined {
    // Letters are not consecutive, so a batch holds one.
    const letter = this.entries.length === 0 ? this.#waiting.shift() : undefined;
    return letter && { ...letter.entry, letter };
  }

  protected advance(): boolean {
    this.position = this.due - this.#waiting.size - this.entries.length;
    if (this.tap.closed || this.tap.group.members.size === 0) this.giveUp();
    return this.#waiting.size > 0;
  }
}
