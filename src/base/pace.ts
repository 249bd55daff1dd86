// Delivery runs on microtasks, which starve timers and I/O for as long as there is
// work. So every operation calls `pace`, and once a slice of busy time is used up
// they all wait for the event loop to turn.
//
// A slice starts at the first operation after a turn. Time is `Date.now`, so under
// a fake clock that stands still no slice ever ends.

const SLICE_MS = 4;
/** The most operations that share one reading of the clock. */
const MAX_STRIDE = 32;

// Taken at load: a turn has to come even while the timers are fake.
const immediate = (globalThis as { setImmediate?: (run: () => void) => void }).setImmediate;

const RealDate = Date;

let turn: Promise<boolean> | undefined;
let sliceStart: number | undefined;
let cut = false;
/** Whether the slice before this one was used up. */
let flooded = false;
let lastReading = 0;
let stride = 1;
let countdown = 0;

/** Resolves on the event loop's next turn, with whether work was paused to allow it. */
export function nextTurn(): Promise<boolean> {
  return turn ??= new Promise((resolve) => {
    const turned = () => {
      resolve(cut);
      turn = sliceStart = undefined;
      flooded = cut;
      cut = false;
      countdown = stride = 0;
    };
    if (immediate) return immediate(turned);
    const { port1, port2 } = new MessageChannel();
    port1.onmessage = () => (port1.close(), turned());
    port2.postMessage(0);
  });
}

/** Counts one operation, and returns the turn to wait for if the slice is used up. */
export function pace(): Promise<unknown> | undefined {
  return --countdown > 0 ? undefined : readClock();
}

function readClock(): Promise<unknown> | undefined {
  if (cut) return turn;
  const now = Date.now();
  if (sliceStart === undefined) {
    sliceStart = now;
    stride = 1;
    nextTurn();
  } else if (Math.abs(now - sliceStart) >= SLICE_MS) {
    cut = true;
    stride = 0;
    return turn;
  } else {
    // The clock costs more than an operation, so read it less often while it stands still.
    stride = now === lastReading ? Math.min(stride * 2, MAX_STRIDE) : 1;
  }
  lastReading = now;
  countdown = stride;
}

/**
 * `Date.now()`, which costs as much as the rest of a publish. In a sustained flood on the real
 * clock, it is the reading that the last few operations share.
 */
export function timestamp(): number {
  return flooded && stride === MAX_STRIDE && Date === RealDate ? lastReading : Date.now();
}

/** A timer fired, so the time that led up to it was spent idle, or was fake. */
export function restartSlice(): void {
  sliceStart = undefined;
}

/** Counts one operation, and holds back its outcome for a turn if the slice is used up. */
export function paced<T>(outcome: Promise<T>): Promise<T> {
  const turn = pace();
  return turn === undefined ? outcome : outcome.finally(() => turn);
}

/** `SETTLED.then(f)` queues a microtask at a third of the cost of `queueMicrotask`. */
export const SETTLED: Promise<void> = Promise.resolve();
