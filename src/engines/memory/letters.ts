import type { DeadLetterFilter, LetterStore } from "../../storage/engine.ts";
import { type Letter, letterKey, type LetterRef, refOf } from "../../storage/entry.ts";

export class MemoryLetters implements LetterStore {
  /** Oldest first. */
  readonly #letters = new Map<string, Letter>();

  count(): number {
    return this.#letters.size;
  }

  put(letter: Letter, capacity: number): boolean {
    const key = letterKey(refOf(letter));
    if (!this.#letters.delete(key) && this.#letters.size >= capacity) return false;
    this.#letters.set(key, letter);
    return true;
  }

  find({ id, topic, subscription }: DeadLetterFilter, limit: number): LetterRef[] {
    const found: LetterRef[] = [];
    for (const letter of this.#letters.values()) {
      if (found.length >= limit) break;
      if (
        (id === undefined || id === letter.entry.id) &&
        (topic === undefined || topic === letter.entry.topic) &&
        (subscription === undefined || subscription === letter.subscription)
      ) found.push(refOf(letter));
    }
    return found;
  }

  get(letter: LetterRef): Letter | undefined {
    return this.#letters.get(letterKey(letter));
  }

  delete(letters: readonly LetterRef[]): number {
    return letters.filter((letter) => this.#letters.delete(letterKey(letter))).length;
  }
}
