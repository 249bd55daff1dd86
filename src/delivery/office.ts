// Invariants:
// - A message's lane is held until its letter is stored, so it is always in one of the two.
// - A letter that is being redriven stays stored, hidden, and keeps its room. Failing again
//   therefore never waits for room.

import { pace, SETTLED } from "../base/pace.ts";
import { type Cancel, Queue } from "../base/queue.ts";
import { show } from "../base/show.ts";
import { REAL_TIMERS, startTimer } from "../base/timer.ts";
import type { DeadLetterFilter, LetterStore } from "../storage/engine.ts";
import { dataOf, type Letter, letterKey } from "../storage/entry.ts";
import type { Blocker } from "../storage/host.ts";
import type { DeadLetter } from "./events.ts";
import type { Monitor } from "./monitor.ts";

/** How soon to try again where nothing would tell that it is worth it. */
const RETRY_MS = 250;

export interface OfficeOptions {
  readonly capacity: number;
  readonly overflow: "wait" | "drop-oldest";
}

/** A subscription's share of one topic, as the office sees it. */
export interface Addressee extends Blocker {
  readonly closed: boolean;
  /** Its letters that are not stored yet. */
  burying: number;
  redrive(letter: Letter): void;
}

interface Burial {
  readonly letter: Letter;
  readonly tap: Addressee;
  readonly stored: () => void;
}

export function deadLetterOf({ entry, ...rest }: Letter): DeadLetter {
  return { message: dataOf(entry), ...rest };
}

/** Stores dead letters, in the order they fail, and keeps track of those being redriven. */
export class DeadLetterOffice {
  readonly #store: LetterStore;
  readonly #options: OfficeOptions;
  readonly #monitor: Monitor;
  readonly #hidden = new Set<string>();
  readonly #returning = new Queue<Burial>();
  readonly #arriving = new Queue<Burial>();
  #filing = false;
  #fileAgain = false;
  #filed = 0;
  #failing = false;
  #stall: Cancel | undefined;
  #retry: Cancel | undefined;
  #closed = false;
  #lastTurn: Promise<unknown> = SETTLED;
  readonly #underWay = new Set<Promise<unknown>>();

  constructor(store: LetterStore, options: OfficeOptions, monitor: Monitor) {
    this.#store = store;
    this.#options = options;
    this.#monitor = monitor;
  }

  async count(): Promise<number> {
    return Math.max(0, await this.#store.count() - this.#hidden.size);
  }

  async list(filter: DeadLetterFilter, limit = Infinity): Promise<Letter[]> {
    // A copy, since one that is settled while the store answers is still in the answer.
    const hidden = new Set(this.#hidden);
    const letters = await this.#store.list(filter, limit + hidden.size);
    return letters.filter((letter) => !hidden.has(letterKey(letter))).slice(0, limit);
  }

  async remove(letters: readonly Letter[]): Promise<number> {
    const count = await this.#store.delete(letters);
    this.#file();
    return count;
  }

  /** Calls `stored` once the letter is. If `tap` closes while it waits for room, it never is. */
  bury(letter: Letter, tap: Addressee, stored: () => void): void {
    const { spent: _spent, error: _error, skipped: _skipped, letter: was, ...entry } = letter.entry;
    letter = { ...letter, entry, subscription: was?.subscription ?? letter.subscription };
    tap.burying++;
    (was ? this.#returning : this.#arriving).push({ letter, tap, stored });
    this.#file();
  }

  /** Hides a letter and sends it to `tap`, unless it is on its way already. */
  redrive(letter: Letter, tap: Addressee): boolean {
    const key = letterKey(letter);
    if (this.#hidden.has(key)) return false;
    this.#hidden.add(key);
    tap.redrive(letter);
    return true;
  }

  /** A redriven letter was not settled after all. */
  restore(letter: Letter): void {
    // Now it can be dropped to make room.
    if (this.#hidden.delete(letterKey(letter)) && this.#arriving.size > 0) this.#file();
  }

  /** A redriven letter is settled. If it failed again, it has been replaced and is not hidden. */
  clear(letter: Letter): void {
    if (!this.#hidden.delete(letterKey(letter))) return;
    this.#track(this.remove([letter]).catch((error) => this.#monitor.report(error)));
  }

  /** `tap` has closed, so its letters stop waiting for room. */
  dismiss(tap: Addressee): void {
    if (tap.burying === 0) return;
    // The first may be half way to the store, and is dropped later if it does not get there.
    for (let place = this.#arriving.first?.next, next; place; place = next) {
      next = place.next;
      if (place.value.tap === tap) place.cancel();
    }
    this.#file();
  }

  /** Whatever lists letters and acts on them takes turns, so that none is dropped and redriven. */
  inTurn<T>(work: () => Promise<T>): Promise<T> {
    const result = this.#lastTurn.then(work);
    this.#track(this.#lastTurn = result.catch(() => {}));
    return result;
  }

  /** Has a drain wait for `work`, which must not reject. */
  #track(work: Promise<unknown>): void {
    this.#underWay.add(work);
    work.then(() => this.#underWay.delete(work));
  }

  settling(): Promise<unknown> | undefined {
    return this.#underWay.size > 0 ? Promise.all(this.#underWay) : undefined;
  }

  close(): void {
    this.#closed = true;
    this.#stall?.cancel();
    this.#retry?.cancel();
  }

  #file(): void {
    this.#fileAgain = true;
    if (!this.#filing) this.#track(this.#fileAll());
  }

  /** On an engine that answers at once and has room, a lone letter is stored at once. */
  async #fileAll(): Promise<void> {
    const { capacity, overflow } = this.#options;
    this.#filing = true;
    for (let place; (place = this.#returning.first ?? this.#arriving.first);) {
      const { letter, tap, stored } = place.value;
      this.#fileAgain = false;
      if (this.#closed && tap.closed) {
        place.cancel(); // It has been reported as abandoned.
        this.restore(letter);
        continue;
      }
      try {
        const put = this.#store.put(letter, place.queue === this.#returning ? Infinity : capacity);
        const accepted = typeof put === "boolean" ? put : await put;
        this.#failing = false;
        if (!accepted) {
          if (overflow === "drop-oldest") await this.inTurn(() => this.#dropOldest());
          if (this.#fileAgain) continue;
          break;
        }
      } catch (error) {
        if (!this.#failing) this.#monitor.report(error, letter.subscription);
        this.#failing = true;
        break;
      }
      place.cancel();
      tap.burying--;
      this.#filed++;
      this.restore(letter);
      this.#announce(letter);
      stored();
      const turn = this.#arriving.size > 0 && pace();
      if (turn) await turn;
    }
    this.#filing = false;
    this.#waitForRoom();
  }

  async #dropOldest(): Promise<void> {
    // Something may have made room while this waited for its turn.
    if (this.#fileAgain) return;
    const oldest = await this.list({}, 1);
    if (oldest.length > 0) await this.remove(oldest);
  }

  #announce(letter: Letter): void {
    const { entry, subscription, attempts, error } = letter;
    const description = `${show(subscription)} dead-lettered offset ${entry.offset} of ` +
      `${show(entry.topic)} after ${attempts} attempt(s): ${show(error)}`;
    this.#monitor.emit({ type: "dead-letter", letter: deadLetterOf(letter), description });
  }

  #waitForRoom(): void {
    const arriving = this.#arriving;
    while (arriving.first?.value.tap.closed) arriving.shift();
    this.#retry?.cancel();
    if (this.#closed || arriving.size + this.#returning.size === 0) {
      this.#stall?.cancel();
      this.#stall = undefined;
      return;
    }
    this.#stall ??= this.#monitor.watch({
      who: "A dead letter is",
      backlog: () => -this.#filed,
      blockers: () => arriving.values().map(({ tap }) => tap).filter((tap) => !tap.closed),
    });
    if (this.#failing || this.#store.forward) {
      this.#retry = startTimer(RETRY_MS, () => this.#file(), REAL_TIMERS);
    }
  }
}
