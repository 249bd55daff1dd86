/** A ring never shrinks below this, so that steady traffic does not reallocate. */
const SLOTS_KEPT = 4096;
const NO_SLOTS: never[] = [];

/**
 * A first-in, first-out buffer with random access that takes memory as needed.
 *
 * The number of slots is zero or a power of two, and a vacant slot holds
 * `undefined`, so that what was shifted can be collected.
 */
export class Ring<T> {
  #slots: (T | undefined)[] = NO_SLOTS;
  #head = 0;
  size = 0;

  push(value: T): void {
    if (this.size === this.#slots.length) this.#resize(this.size * 2 || 2);
    this.#slots[(this.#head + this.size++) & (this.#slots.length - 1)] = value;
  }

  /** The ring must not be empty. */
  shift(): T {
    const slots = this.#slots;
    const value = slots[this.#head] as T;
    slots[this.#head] = undefined;
    this.#head = (this.#head + 1) & (slots.length - 1);
    if (--this.size * 4 < slots.length && slots.length > SLOTS_KEPT) {
      this.#resize(slots.length / 2);
    }
    return value;
  }

  /** `index` counts from the oldest value and must be below `size`. */
  at(index: number): T {
    return this.#slots[(this.#head + index) & (this.#slots.length - 1)] as T;
  }

  #resize(length: number): void {
    const slots = new Array<T | undefined>(length).fill(undefined);
    for (let i = 0; i < this.size; i++) slots[i] = this.at(i);
    this.#slots = slots;
    this.#head = 0;
  }
}
