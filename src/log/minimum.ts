/** The lowest of some rising numbers, which knows when it has to be worked out again. */
export class Minimum {
  #value = Infinity;
  /** How many of the numbers are that low. */
  #count = 0;

  get value(): number {
    return this.#value;
  }

  add(value: number): void {
    if (value < this.#value) {
      this.#value = value;
      this.#count = 0;
    }
    if (value === this.#value) this.#count++;
  }

  /** One of the numbers has risen from `value`, or is gone. Returns whether the lowest has changed. */
  remove(value: number): boolean {
    return value === this.#value && --this.#count === 0;
  }

  clear(): void {
    this.#value = Infinity;
  }
}
