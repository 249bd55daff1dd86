// Invariants:
// - A message is settled only once its letter is stored, so it is always in the log or the store.
// - A letter that is being redriven stays stored, hidden, and keeps its room. Failing again
//   therefore never waits for room.
// - A letter goes unstored only if its assignment has closed, and either the store refuses it or
//   the broker has closed too.

import { nextTurn, pace, RESOLVED } from "../base/pace.ts";
import { type Cancel, Queue } from "../base/queue.ts";
import { explain } from "../base/show.ts";
import { REAL_TIMERS, startTimer } from "../base/timer.ts";
import type { DeadLetterFilter, MaybePromise, Store } from "../storage/engine.ts";
import { type Letter, letterKey, type LetterRef, originalOf, refOf } from "../storage/entry.ts";
import type { Assignment } from "./assignment.ts";
import type { Monitor } from "./monitor.ts";
import type { Stalls } from "./stalls.ts";

/** How soon to try again after a failure, or for room that another broker may have made. */
const RETRY_MS = 250;
/** The most letters that are looked up at once. */
const PAGE = 1000;

export interface DeadLetterLimits {
  readonly capacity: number;
  readonly overflow: "wait" | "drop-oldest";
}

interface Unstored {
  readonly letter: Letter;
  readonly assignment: Assignment;
  readonly onStored: () => void;
}

/** Stores dead letters, in the order they fail, and keeps track of those being redriven. */
export class DeadLetterQueue {
  readonly #store: Store;
  readonly #limits: DeadLetterLimits;
  readonly #monitor: Monitor;
  readonly #stalls: Stalls;
  /** The keys of the letters that are being redriven. */
  readonly #hidden = new Set<string>();
  /** Letters that were redriven and have failed again. They go first, as they need no room. */
  readonly #replacements = new Queue<Unstored>();
  readonly #additions = new Queue<Unstored>();
  /** How many of all those each assignment has. */
  readonly #unstored = new Map<Assignment, number>();
  #storing = false;
  /** Whether room may have been made since the last try began. */
  #tryAgain = false;
  /** Why the last try failed, if it did. */
  #failure: string | undefined;
  #storedCount = 0;
  #stall: Cancel | undefined;
  #retry: Cancel | undefined;
  #closed = false;
  #lastRead: Promise<void> = RESOLVED;
  #lastExclusive: Promise<unknown> = RESOLVED;
  readonly #underWay = new Set<Promise<unknown>>();

  constructor(store: Store, limits: DeadLetterLimits, monitor: Monitor, stalls: Stalls) {
    this.#store = store;
    this.#limits = limits;
    this.#monitor = monitor;
    this.#stalls = stalls;
  }

  async count(): Promise<number> {
    return Math.max(0, await this.#store.letters.count() - this.#hidden.size);
  }

  /**
   * Hands `take` the letters that match, oldest first and a page at a time, until it has taken
   * `limit`. It returns how many it took, and so does this.
   */
  async forEachPage(
    filter: DeadLetterFilter,
    limit: number,
    take: (letters: LetterRef[]) => MaybePromise<number>,
  ): Promise<number> {
    // A copy, since one that is settled while the store answers is still in the answer.
    const hidden = new Set(this.#hidden);
    let taken = 0;
    let size = Math.min(limit + hidden.size, PAGE);
    if (limit === 0) return 0;
    for await (const page of this.#store.letters.scan(filter, () => size)) {
      const letters = page.filter((letter) => !hidden.has(letterKey(letter)));
      while (letters.length > 0 && taken < limit) {
        taken += await take(letters.splice(0, limit - taken));
      }
      if (taken === limit) break;
      if (page.length === PAGE) await nextTurn();
      size = PAGE; // It has passed over some, and may over many more.
    }
    return taken;
  }

  async remove(letters: readonly LetterRef[]): Promise<number> {
    const count = await this.#store.letters.delete(letters);
    this.#startStoring();
    return count;
  }

  /** Runs `work` after all earlier work, so that no letter is both removed and redriven. */
  exclusively<T>(work: () => Promise<T>): Promise<T> {
    const result = this.#lastExclusive.then(work);
    this.#lastExclusive = result.catch(() => {});
    this.#track(this.#lastExclusive);
    return result;
  }

  /** If work is under way that waits for no user, resolves when that is done. */
  flushing(): Promise<unknown> | undefined {
    return this.#underWay.size > 0 ? Promise.all(this.#underWay) : undefined;
  }

  /** `work` must not reject. */
  #track(work: Promise<unknown>): void {
    this.#underWay.add(work);
    work.then(() => this.#underWay.delete(work));
  }

  close(): void {
    this.#closed = true;
    this.#stall?.cancel();
    this.#retry?.cancel();
  }

  // Redriving.

  /** Hides a letter and sends it to `assignment`. Returns `false` if it is on its way already. */
  redrive(letter: LetterRef, assignment: Assignment): boolean {
    const key = letterKey(letter);
    if (this.#hidden.has(key)) return false;
    this.#hidden.add(key);
    assignment.redrive(letter);
    return true;
  }

  isRedriving(letter: LetterRef): boolean {
    return this.#hidden.has(letterKey(letter));
  }

  /** Resolves once the reads so far are done, so that those letters are ready for a member. */
  get lastRead(): Promise<void> {
    return this.#lastRead;
  }

  /** Returns a letter's content, if it is still there. A failure is reported, not thrown. */
  read(letter: LetterRef): MaybePromise<Letter | undefined> {
    const report = (error: unknown) => void this.#monitor.report(error, letter.subscription);
    try {
      const found = this.#store.letters.get(letter);
      if (!(found instanceof Promise)) return found;
      const read = found.catch(report);
      this.#lastRead = read.then(() => {});
      return read;
    } catch (error) {
      return report(error);
    }
  }

  /** A redriven letter is a dead letter again, and so can be dropped to make room. */
  unhide(letter: LetterRef): void {
    if (this.#hidden.delete(letterKey(letter)) && this.#additions.size > 0) this.#startStoring();
  }

  /** A redriven letter is settled. If it failed again, it has been replaced and is not hidden. */
  redriven(letter: LetterRef): void {
    if (!this.#hidden.delete(letterKey(letter))) return;
    this.#track(this.remove([letter]).catch((error) => this.#monitor.report(error)));
  }

  // Storing.

  /** On an engine that answers at once and has room, a lone letter is stored before this returns. */
  add(failed: Letter, assignment: Assignment, onStored: () => void): void {
    const redriven = failed.entry.letter;
    const subscription = redriven?.subscription ?? failed.subscription;
    const entry = originalOf(this.#store.renew(failed.entry));
    const letter = { ...failed, entry, subscription };
    const queue = redriven ? this.#replacements : this.#additions;
    queue.push({ letter, assignment, onStored });
    this.#countUnstored(assignment, 1);
    this.#startStoring();
  }

  /** Whether `assignment` has a letter that is not stored yet. */
  holdsUp(assignment: Assignment): boolean {
    return this.#unstored.has(assignment);
  }

  /** The letters that are not stored yet. */
  get unstored(): Pick<Unstored, "letter" | "assignment">[] {
    return [...this.#replacements.values(), ...this.#additions.values()];
  }

  /** Why letters are not being stored. */
  diagnose(): string {
    return this.#failure ?? "the dead-letter store is full: redrive or remove letters";
  }

  /** Its letters stop waiting for room. */
  assignmentClosed(assignment: Assignment): void {
    if (this.holdsUp(assignment)) this.#startStoring();
  }

  #countUnstored(assignment: Assignment, change: number): void {
    const count = (this.#unstored.get(assignment) ?? 0) + change;
    if (count === 0) this.#unstored.delete(assignment);
    else this.#unstored.set(assignment, count);
  }

  #startStoring(): void {
    this.#tryAgain = true;
    if (!this.#storing) this.#track(this.#storeAll());
  }

  async #storeAll(): Promise<void> {
    const { capacity, overflow } = this.#limits;
    this.#storing = true;
    while (this.#replacements.size + this.#additions.size > 0) {
      const replaces = this.#replacements.size > 0;
      const queue = replaces ? this.#replacements : this.#additions;
      const { letter, assignment, onStored } = queue.first!.value;
      if (this.#closed && assignment.closed) {
        this.#shift(queue); // Its message has been reported as abandoned.
        continue;
      }
      this.#tryAgain = false;
      try {
        const put = this.#store.letters.put(letter, replaces ? Infinity : capacity);
        const accepted = typeof put === "boolean" ? put : await put;
        this.#failure = undefined;
        if (!accepted) {
          if (overflow === "drop-oldest") await this.exclusively(() => this.#dropOldest());
          if (this.#tryAgain) continue;
          break;
        }
      } catch (error) {
        if (!this.#failure) this.#monitor.report(error, letter.subscription);
        this.#failure = `its dead letter cannot be stored: ${explain(error)}`;
        break;
      }
      this.#shift(queue);
      this.#storedCount++;
      this.#monitor.deadLettered(letter);
      onStored();
      const turn = this.#additions.size > 0 ? pace() : undefined;
      if (turn) await turn;
    }
    this.#storing = false;
    this.#waitForRoom();
  }

  #shift(queue: Queue<Unstored>): void {
    const { letter, assignment } = queue.shift()!;
    this.#countUnstored(assignment, -1);
    this.unhide(refOf(letter));
  }

  async #dropOldest(): Promise<void> {
    // Something may have made room while this waited for earlier work.
    if (this.#tryAgain) return;
    await this.forEachPage({}, 1, (oldest) => this.remove(oldest).then(() => 1));
  }

  /** Watches over the letters that the store has refused, if there are any. */
  #waitForRoom(): void {
    this.#dropClosed();
    this.#retry?.cancel();
    if (this.#closed || this.#unstored.size === 0) {
      this.#stall?.cancel();
      this.#stall = undefined;
      return;
    }
    this.#stall ??= this.#stalls.watch({
      who: "A dead letter is",
      backlog: () => -this.#storedCount,
      blockers: () => [...this.#unstored.keys()].filter(({ closed }) => !closed),
    });
    if (this.#failure || this.#store.server || this.#store.peers) {
      this.#retry = startTimer(RETRY_MS, () => this.#startStoring(), REAL_TIMERS);
    }
  }

  #dropClosed(): void {
    if (![...this.#unstored.keys()].some(({ closed }) => closed)) return;
    for (let left = this.#additions.size; left > 0; left--) {
      const unstored = this.#additions.shift()!;
      if (unstored.assignment.closed) this.#countUnstored(unstored.assignment, -1);
      else this.#additions.push(unstored);
    }
  }
}
