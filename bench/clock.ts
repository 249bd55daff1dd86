// A clock that the processes of one machine agree on, to some microseconds.

/**
 * `Date.now` has whole milliseconds, and `performance.timeOrigin` need be no finer. Their difference
 * is largest just as `Date.now` ticks, and is then the true origin.
 */
function findOrigin(): number {
  let origin = 0;
  for (let ticks = 0, last = Date.now(); ticks < 10;) {
    const date = Date.now();
    origin = Math.max(origin, date - performance.now());
    if (date !== last) ticks++;
    last = date;
  }
  return origin;
}

const ORIGIN = findOrigin();

/** Returns epoch milliseconds, with a fraction. */
export function now(): number {
  return ORIGIN + performance.now();
}

export function sleep(ms: number): Promise<void> {
  return new Promise((resolve) => setTimeout(resolve, Math.max(0, ms)));
}
