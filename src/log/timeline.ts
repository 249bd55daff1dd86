// The timestamps of one partition. They never fall, so that a time can be found by bisecting,
// except once the clock is set back by more than an hour. Otherwise one publish under a wrong clock
// would put every later message in the future. Entries from before such a fall then count as no
// newer than the fall.
//
// It may be the fall that is wrong, as on a machine that boots in 1970, and believing it would
// expire all history. So a fall of over a day is undone if the clock later leaps as far forward.
// Entries from after it then count as no older than the time that it fell from.

const HOUR = 3_600_000;
const DAY = 24 * HOUR;
const NO_FALLS: readonly Fall[] = [];

/** The clock was set back `from` one time `to` another, before the entry at `offset`. */
interface Fall {
  readonly offset: number;
  readonly from: number;
  readonly to: number;
  readonly undone?: boolean;
}

/** What a {@linkcode Timeline} needs of its partition. */
export interface Stamped {
  readonly start: number;
  readonly end: number;
  timestampAt(offset: number): number;
  /** The falls have changed. */
  fallsChanged(): void;
}

export class Timeline {
  readonly #log: Stamped;
  #falls: readonly Fall[] = NO_FALLS;
  /** It starts as `undefined`, so that V8 keeps one heap number, which the entries then share. */
  #last: number;
  /** The last answer of `since`, which holds for all times `from` one `to` another. */
  #known: { offset: number; from: number; to: number } | undefined;

  constructor(log: Stamped) {
    this.#log = log;
    this.#last = 0;
  }

  get falls(): readonly Fall[] {
    return this.#falls;
  }

  restore(falls: readonly Fall[]): void {
    const { start, end } = this.#log;
    const fall = falls.at(-1);
    this.#falls = falls;
    if (fall?.offset === end) this.#last = fall.to;
    else if (end > start) this.#last = this.#log.timestampAt(end - 1);
  }

  /** Returns the timestamp for the next entry. */
  stamp(now: number): number {
    return now === this.#last ? this.#last : this.#moveTo(now);
  }

  #moveTo(now: number): number {
    this.notice(now);
    if (now > this.#last) this.#last = now;
    return this.#last;
  }

  /** Records a fall if the clock has been set far back, or the undoing of one. */
  notice(now: number): void {
    const leap = now - this.#last;
    if (leap < -HOUR) {
      const { start, end } = this.#log;
      const fall = { offset: end, from: this.#last, to: now };
      this.#setFalls([...this.#falls.filter(({ offset }) => offset > start), fall]);
      this.#last = now;
    } else if (leap > DAY) {
      const fall = this.#falls.at(-1);
      const depth = fall === undefined || fall.undone ? 0 : fall.from - fall.to;
      if (depth > DAY && leap >= depth) {
        this.#setFalls(this.#falls.with(-1, { ...fall!, undone: true }));
      }
    }
  }

  #setFalls(falls: readonly Fall[]): void {
    this.#falls = falls;
    this.#known = undefined;
    this.#log.fallsChanged();
  }

  /** The first offset that was accepted at or after `time`. */
  seek(time: number): number {
    this.notice(Date.now());
    let { start: low, end: high } = this.#log;
    while (low < high) {
      const middle = Math.floor((low + high) / 2);
      if (this.#timeAt(middle) < time) low = middle + 1;
      else high = middle;
    }
    return low;
  }

  /** `seek`, for a time that moves on little from one call to the next. */
  since(time: number): number {
    if (this.#known === undefined || time < this.#known.from || time > this.#known.to) {
      const offset = this.seek(time);
      const to = offset < this.#log.end ? this.#timeAt(offset) : time;
      this.#known = { offset, from: time, to };
    }
    return this.#known.offset;
  }

  #timeAt(offset: number): number {
    let time = this.#log.timestampAt(offset);
    for (const fall of this.#falls) {
      if (fall.undone && offset >= fall.offset) time = Math.max(time, fall.from);
      if (!fall.undone && offset < fall.offset) time = Math.min(time, fall.to);
    }
    return time;
  }
}
