import type { DeadLetterFilter, LetterStore } from "../../storage/engine.ts";
import { type Letter, letterKey, type LetterRef, refOf } from "../../storage/entry.ts";

export class MemoryLetters implements LetterStore {
  /** Oldest first. */
  readonly #letters = new Map<string, { letter: Letter; number: number }>();
  #added = 0;

  count(): number {
    return this.#letters.size;
  }

  put(letter: Letter, capacity: number): boolean {
    const key = letterKey(refOf(letter));
    if (!this.#letters.delete(key) && this.#letters.size >= capacity) return false;
    this.#letters.set(key, { letter, number: this.#added++ });
    return true;
  }

  *scan({ id, topic, subscription }: DeadLetterFilter, size: () => number): Iterable<LetterRef[]> {
    const end = this.#added;
    let page: LetterRef[] = [];
    for (const { letter, number } of this.#letters.values()) {
      if (number >= end) break;
      if (
        (id === undefined || id === letter.entry.id) &&
        (topic === undefined || topic === letter.entry.topic) &&
        (subscription === undefined || subscription === letter.subscription)
      ) page.push(refOf(letter));
      if (page.length < size()) continue;
      yield page;
      page = [];
    }
    yield page;
  }

  get(letter: LetterRef): Letter | undefined {
    return this.#letters.get(letterKey(letter))?.letter;
  }

  delete(letters: readonly LetterRef[]): number {
    return letters.filter((letter) => this.#letters.delete(letterKey(letter))).length;
  }
}
