// An id is `<epoch>-<partition>-<offset>`. The epoch is drawn anew each time a topic
// comes into being, so an id from a deleted topic never names a place in its successor.

/** 80 random bits as text. */
export function randomToken(): string {
  let token = "";
  for (const byte of crypto.getRandomValues(new Uint8Array(16))) token += (byte & 31).toString(32);
  return token;
}

const LAST_DIGITS = Array.from({ length: 1000 }, (_, n) => String(n).padStart(3, "0"));

/** Makes and reads the ids of one partition. */
export class Ids {
  readonly #prefix: string;
  #thousands = 0;
  #head = "";

  constructor(epoch: string, partition: number) {
    this.#prefix = `${epoch}-${partition}-`;
  }

  at(offset: number): string {
    if (offset < 1000) return this.#prefix + offset;
    // Printing a number is the slowest step of a publish, so it is done once in a thousand.
    if (offset < this.#thousands || offset >= this.#thousands + 1000) this.#moveTo(offset);
    return this.#head + LAST_DIGITS[offset - this.#thousands];
  }

  #moveTo(offset: number): void {
    this.#thousands = offset - offset % 1000;
    this.#head = this.#prefix + this.#thousands / 1000;
  }

  /** `NaN` if the id is not one of this partition. */
  offsetOf(id: string): number {
    const offset = Number(id.slice(this.#prefix.length));
    return Number.isSafeInteger(offset) && offset >= 0 && this.at(offset) === id ? offset : NaN;
  }
}
