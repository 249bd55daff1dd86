export const range = (count, first = 0) => Array.from({ length: count }, (_, i) => first + i);

/** A small seeded generator. */
export function seeded(seed) {
  let state = Math.imul(seed + 1, 0x9e3779b1);
  const next = () => {
    let z = state = state + 0x9e3779b9 | 0;
    z = Math.imul(z ^ z >>> 16, 0x85ebca6b);
    z = Math.imul(z ^ z >>> 13, 0xc2b2ae35);
    return ((z ^ z >>> 16) >>> 0) / 2 ** 32;
  };
  const below = (count) => Math.floor(next() * count);
  return {
    next,
    below,
    chance: (share) => next() < share,
    pick: (items) => items[below(items.length)],
  };
}

/** Seeds `Math.random`, which `select` and jitter draw from, until disposed. */
export function seedMathRandom(seed) {
  const real = Math.random;
  Math.random = seeded(seed).next;
  return { [Symbol.dispose]: () => Math.random = real };
}

/** A signal that counts its listeners. */
export function watchedSignal() {
  const controller = new AbortController();
  const { signal } = controller;
  const listeners = new Set();
  signal.addEventListener = (...args) => {
    listeners.add(args[1]);
    AbortSignal.prototype.addEventListener.apply(signal, args);
  };
  signal.removeEventListener = (...args) => {
    listeners.delete(args[1]);
    AbortSignal.prototype.removeEventListener.apply(signal, args);
  };
  return { signal, listeners, abort: (reason?) => controller.abort(reason) };
}

export const ODD_NAMES = ["__proto__", "constructor", "a b", "user:é/1"];
