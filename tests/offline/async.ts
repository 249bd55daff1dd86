// Stands in for the part of @std/async that the tests use, where JSR is out of reach.

export function deadline(promise, ms) {
  const late = Promise.withResolvers();
  const timer = setTimeout(() => late.reject(new DOMException("Too late", "TimeoutError")), ms);
  return Promise.race([promise, late.promise]).finally(() => clearTimeout(timer));
}

export async function* pooledMap(limit, source, transform) {
  const results = [];
  const running = new Set();
  for await (const item of source) {
    const result = Promise.resolve().then(() => transform(item));
    const slot = result.catch(() => {}).then(() => running.delete(slot));
    results.push(result);
    running.add(slot);
    if (running.size >= limit) await Promise.race(running);
  }
  yield* results;
}
