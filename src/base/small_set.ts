// A set that costs no memory while it has one item or none, as most sets of a subscription do.
// The functions return the set as it is afterwards. An item must not be a `Set` itself.

export type SmallSet<T extends object> = T | Set<T> | undefined;

export function withItem<T extends object>(set: SmallSet<T>, item: T): SmallSet<T> {
  if (set === undefined) return item;
  return set instanceof Set ? set.add(item) : new Set([set, item]);
}

/** Returns `undefined` if that leaves it empty. */
export function withoutItem<T extends object>(set: SmallSet<T>, item: T): SmallSet<T> {
  if (set === item) return undefined;
  if (set instanceof Set && set.delete(item) && set.size === 0) return undefined;
  return set;
}

export function sizeOf<T extends object>(set: SmallSet<T>): number {
  if (set === undefined) return 0;
  return set instanceof Set ? set.size : 1;
}

/** A copy, oldest first, so the set may change while it is walked. */
export function itemsOf<T extends object>(set: SmallSet<T>): T[] {
  if (set === undefined) return [];
  return set instanceof Set ? [...set] : [set];
}
