// Finds the topics that a pattern matches, and the patterns that match a topic, without trying all.
//
// A match has the same text wherever the pattern has no wildcard. So both are filed under keys that
// are one dot-separated part and its position, and only what shares a key has to be tried.

import { itemsOf, sizeOf, type SmallSet, withItem, withoutItem } from "../base/small_set.ts";
import { isWildcard } from "../storage/selector.ts";

/** The key that every name has, for the patterns that are all wildcards. */
const ANY = "";

function keysOf(name: string): string[] {
  const keys = name.split(".").flatMap((part, i) => isWildcard(part) ? [] : `${i}.${part}`);
  return [...keys, ANY];
}

/** What it finds are candidates: all that match, and perhaps some that do not. */
export class NameIndex<T extends object> {
  readonly #byKey = new Map<string, SmallSet<T>>();

  addTopic(name: string, value: T): void {
    for (const key of keysOf(name)) this.#add(key, value);
  }

  topicsFor(pattern: string): T[] {
    return itemsOf(this.#byKey.get(this.#rarestKey(pattern)));
  }

  addPattern(pattern: string, value: T): void {
    this.#add(this.#rarestKey(pattern), value);
  }

  patternsFor(name: string): T[] {
    return keysOf(name).flatMap((key) => itemsOf(this.#byKey.get(key)));
  }

  delete(name: string, value: T): void {
    for (const key of keysOf(name)) {
      const rest = withoutItem(this.#byKey.get(key), value);
      if (rest === undefined) this.#byKey.delete(key);
    }
  }

  #add(key: string, value: T): void {
    this.#byKey.set(key, withItem(this.#byKey.get(key), value));
  }

  #rarestKey(pattern: string): string {
    const count = (key: string) => key === ANY ? Infinity : sizeOf(this.#byKey.get(key));
    return keysOf(pattern).reduce((rarest, key) => count(key) < count(rarest) ? key : rarest);
  }
}
