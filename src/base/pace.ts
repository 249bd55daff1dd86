// Delivery runs on microtasks, which starve timers and I/O for as long as there is work. So every
// operation calls `pace`, and once a slice of busy time is used up they all wait for the event
// loop to turn.
//
// A slice starts at the first operation after a turn. Time is `Date.now`, so under a fake clock
// that stands still no slice ever ends.

const SLICE_MS = 4;
/** The most work that shares one reading of the clock, which costs as much as a publish. */
const MAX_STRIDE = 28;

/**
 * What handing a value to user code counts for, where other operations count for 1. If that code
 * suddenly blocks, a timer waits for `MAX_STRIDE / HAND_OVER` values, and perhaps for one more.
 */
const HAND_OVER = 4;

/** `RESOLVED.then(f)` queues a microtask at a third of the cost of `queueMicrotask`. */
export const RESOLVED: Promise<void> = Promise.resolve();

/** The fake timers of Jest, Vitest and Sinon have a `clock`, and the others have other names. */
export function isFake(timer: { name: string }, name: string): boolean {
  return timer.name !== name || "clock" in timer;
}

// Taken at load, because a turn has to come even once the timers are fake.
const { setImmediate, MessageChannel, setTimeout, Date: RealDate } = globalThis as
  & typeof globalThis
  & { setImmediate?: (callback: () => void) => void };

function onNextTurn(callback: () => void): void {
  if (setImmediate && !isFake(setImmediate, "setImmediate")) {
    setImmediate(callback);
  } else if (MessageChannel) {
    const { port1, port2 } = new MessageChannel();
    port1.onmessage = () => {
      port1.close();
      callback();
    };
    port2.postMessage(0);
  } else {
    // This is Jest's jsdom, whose real `setTimeout` has no name for `isFake` to go by. While that has
    // only ever been fake, the event loop cannot be reached, and a microtask has to do.
    const real = [setTimeout, globalThis.setTimeout].find((timer) => !("clock" in timer));
    if (real) real(callback);
    else RESOLVED.then(callback);
  }
}

let turn: Promise<boolean> | undefined;
let sliceStart: number | undefined;
/** Whether this slice is used up. */
let usedUp = false;
/** Whether the slice before this one was used up. */
let flooded = false;
let lastReading = 0;
/** How much work shares the last reading, and how much of that is still to come. */
let stride = 0;
let countdown = 0;

/** Resolves on the event loop's next turn, with whether work was paused to allow it. */
export function nextTurn(): Promise<boolean> {
  return turn ??= new Promise((resolve) => {
    onNextTurn(() => {
      resolve(usedUp);
      turn = sliceStart = undefined;
      flooded = usedUp;
      usedUp = false;
      countdown = stride = 0;
    });
  });
}

/** Counts one operation, and returns the turn to wait for if the slice is used up. */
export function pace(): Promise<unknown> | undefined {
  return --countdown > 0 ? undefined : readClock();
}

/** The same for handing a value to user code. */
export function paceHandOver(): Promise<unknown> | undefined {
  countdown -= HAND_OVER;
  return countdown > 0 ? undefined : readClock();
}

function readClock(): Promise<unknown> | undefined {
  if (usedUp) return turn;
  const now = Date.now();
  if (sliceStart === undefined) {
    sliceStart = now;
    stride = 1;
    nextTurn();
  } else if (Math.abs(now - sliceStart) >= SLICE_MS) {
    usedUp = true;
    stride = 0;
    return turn;
  } else {
    // While the clock stands still operations are quick, so it is read less often.
    stride = now === lastReading ? Math.min(stride * 2, MAX_STRIDE) : 1;
  }
  lastReading = now;
  countdown = stride;
}

/** Holds back `outcome` until `turn`, if there is one to wait for. */
export function paced<T>(outcome: Promise<T>, turn: Promise<unknown> | undefined): Promise<T> {
  return turn === undefined ? outcome : holdBack(outcome, turn);
}

// A separate function, because one that has a closure allocates its scope on every call.
function holdBack<T>(outcome: Promise<T>, turn: Promise<unknown>): Promise<T> {
  return outcome.finally(() => turn);
}

/** `Date.now()`, or in a sustained flood on the real clock, the last reading of it. */
export function timestamp(): number {
  return flooded && stride === MAX_STRIDE && Date === RealDate ? lastReading : Date.now();
}

/** Starts a new slice when a timer fires, since the time up to then was spent idle, or was fake. */
export function restartSlice(): void {
  sliceStart = undefined;
}
