// Ways to wait that work whether or not the clock is fake.

const [realSetTimeout, realClearTimeout] = [setTimeout, clearTimeout];
const PATIENCE_MS = Number(Deno.env.get("SLUICE_PATIENCE") ?? 40_000);

/** One turn of the event loop. */
export const turn = () => new Promise((resolve) => setImmediate(resolve));

/** Lets a process or server that has no clock of ours get on. */
export const realDelay = (ms) => new Promise((resolve) => realSetTimeout(resolve, ms));

/** Sets `Date.now` ahead until disposed, and leaves timers alone. */
export function shiftClock(ms) {
  const { now } = Date;
  Date.now = () => now() + ms;
  return { [Symbol.dispose]: () => Date.now = now };
}

export async function turns(count) {
  while (count-- > 0) await turn();
}

/** Gives the first truthy result of `condition`. */
export async function until(condition) {
  const start = performance.now();
  for (let tries = 0; performance.now() - start < PATIENCE_MS; tries++) {
    const result = await condition();
    if (result) return result;
    await (tries < 20 ? turn() : realDelay(2));
  }
  throw new Error(`It never came true: ${condition}`);
}

/** Turns a hang into a failure. */
export function withinPatience(promise) {
  return new Promise((resolve, reject) => {
    const timer = realSetTimeout(() => reject(new Error("It never finished")), PATIENCE_MS + 500);
    Promise.resolve(promise).then(resolve, reject).finally(() => realClearTimeout(timer));
  });
}

/** Shows the state of a promise. */
export function track(promise) {
  const tracked = { state: "pending", value: undefined, promise };
  promise.then(
    (value) => Object.assign(tracked, { state: "resolved", value }),
    (value) => Object.assign(tracked, { state: "rejected", value }),
  );
  return tracked;
}

export const never = () => new Promise(() => {});
