/** The least that a reach is set ahead. */
const MIN_AHEAD = 4;
/** The most that crashes in a row make it grow to. */
const MAX_GROWN = 16_384;

/**
 * How many of a group's first deliveries in a partition have to be watched, if the process crashes
 * now, to be sure to meet what it had in hand: those that were in hand at the last commit, and those
 * made since. The file has a figure some way ahead of that, so that it seldom needs a write of its
 * own, and no further, so that a restart stays quick.
 */
export class Reach {
  /** What the file has. */
  #stored: number;
  /** How many deliveries are still to be watched, because of an earlier crash. */
  #toWatch: number;
  /**
   * Retries that have come due since a crash can use up the watch. So for its first deliveries a
   * broker that follows a crash asks for more.
   */
  readonly #grown: number;
  #delivered = 0;
  #deliveredAtCommit = 0;
  #inHand = 0;
  #inHandAtCommit = 0;
  #running = false;

  constructor(stored: number) {
    this.#stored = this.#toWatch = stored;
    this.#grown = Math.min(stored * 4, MAX_GROWN);
  }

  /** Whether anything has been handed over since the start, or the last `stop`. */
  get running(): boolean {
    return this.#running;
  }

  get toWatch(): number {
    return this.#toWatch;
  }

  /** `count` messages are about to be handed over. Returns whether they are to be watched. */
  deliver(count: number): boolean {
    this.#running = true;
    this.#delivered += count;
    this.#inHand += count;
    if (this.#toWatch === 0) return false;
    this.#toWatch = Math.max(0, this.#toWatch - count);
    return true;
  }

  /** A message has failed or is settled. One that was out of attempts was never in hand. */
  end(): void {
    if (this.#inHand > 0) this.#inHand--;
  }

  /** The broker stops cleanly, so only what is left of an earlier crash counts. */
  stop(): void {
    this.#running = false;
  }

  get #recent(): number {
    return this.#delivered - this.#deliveredAtCommit;
  }

  get #least(): number {
    return Math.max(this.#toWatch, this.#delivered <= this.#grown * 8 ? this.#grown : 0);
  }

  /** If the file's figure is too low, returns the one to write at once. */
  extend(): number | undefined {
    const needed = this.#inHandAtCommit + this.#recent;
    if (needed <= this.#stored && this.#least <= this.#stored) return undefined;
    return this.#stored = Math.max(2 * needed + MIN_AHEAD, this.#least);
  }

  /** The figure to write with a commit. */
  get next(): number {
    if (!this.#running) return this.#toWatch;
    return Math.max(this.#inHand + 2 * this.#recent + MIN_AHEAD, this.#least);
  }

  committed(): void {
    this.#stored = this.next;
    this.#deliveredAtCommit = this.#delivered;
    this.#inHandAtCommit = this.#inHand;
  }
}
