import type { Cancel } from "../base/queue.ts";
import { BACKGROUND_TIMERS, startTimer } from "../base/timer.ts";
import type { BrokerEvent } from "./events.ts";

const WINDOW_MS = 60_000;
const LINES_PER_WINDOW = 5;

/** The events of one type since `start`. */
interface Window {
  readonly start: number;
  seen: number;
  /** How many were left out, and not yet counted in a line. */
  leftOut: number;
}

/** Where events go without `onEvent`: the first few of each type in a minute, and then a count. */
export class ConsoleLog {
  readonly #windows = new Map<string, Window>();
  #timer: Cancel | undefined;

  print({ type, description }: BrokerEvent): void {
    const now = performance.now();
    let window = this.#windows.get(type);
    if (window === undefined || now - window.start >= WINDOW_MS) {
      if (window?.leftOut) this.printCounts();
      window = { start: now, seen: 0, leftOut: 0 };
      this.#windows.set(type, window);
    }
    window.seen++;
    if (window.seen <= LINES_PER_WINDOW) return warn(description);
    if (window.seen === LINES_PER_WINDOW + 1) {
      warn(`More ${type} events in this minute are only counted. To hear them all, pass onEvent`);
    }
    window.leftOut++;
    const left = window.start + WINDOW_MS - now;
    this.#timer ??= startTimer(left, () => this.printCounts(), BACKGROUND_TIMERS);
  }

  printCounts(): void {
    this.#timer?.cancel();
    this.#timer = undefined;
    for (const [type, window] of this.#windows) {
      if (window.leftOut > 0) warn(`${window.leftOut} more ${type} event(s)`);
      window.leftOut = 0;
    }
  }
}

function warn(line: string): void {
  console.warn("[sluice] %s", line);
}
