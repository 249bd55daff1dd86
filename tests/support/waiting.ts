// Ways to wait that work whether or not the clock is fake.

const realSetTimeout = setTimeout;
const PATIENCE_MS = 30_000;

/** One turn of the event loop. */
export const turn = () => new Promise((resolve) => setImmediate(resolve));

/** Lets a process or server that has no clock of ours get on. */
export const realDelay = (ms) => new Promise((resolve) => realSetTimeout(resolve, ms));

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
