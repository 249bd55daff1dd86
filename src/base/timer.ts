import { restartSlice } from "./pace.ts";
import type { Cancel } from "./queue.ts";

/** `setTimeout` fires at once when given more than this. */
const MAX_DELAY = 2 ** 31 - 1;

type Timers = Pick<typeof globalThis, "setTimeout" | "clearTimeout">;

/** The timers as they were at load, for waits that a fake clock must not control. */
export const REAL_TIMERS: Timers = { setTimeout, clearTimeout };

/** Calls `callback` after `delay` ms, which may be any length. `Infinity` holds no timer. */
export function startTimer(
  delay: number,
  callback: () => void,
  { setTimeout: set, clearTimeout: clear }: Timers = globalThis,
): Cancel {
  let id: ReturnType<typeof set> | undefined;
  const arm = (left: number) => {
    id = set(() => {
      id = undefined;
      if (left > MAX_DELAY) return arm(left - MAX_DELAY);
      restartSlice();
      callback();
    }, Math.min(left, MAX_DELAY));
  };
  if (delay !== Infinity) arm(Math.ceil(delay));
  return {
    cancel(): void {
      try {
        if (id !== undefined) clear(id);
      } catch {
        // A fake clock that has been restored throws, and has no timers left.
      }
      id = undefined;
    },
  };
}
