// `pause` and `seek` wait until the brokers that have members have acted on them. Each says so by
// writing its rows of `members` again, with the group's new `generation`.

import { brokerClosed } from "../../../storage/errors.ts";
import { labelOf } from "../../../storage/selector.ts";
import type { SharedStore } from "./store.ts";

interface Wait {
  readonly name: string;
  readonly done: () => boolean;
  readonly end: (error?: unknown) => void;
}

export class Confirmations {
  readonly #store: SharedStore;
  readonly #waits = new Set<Wait>();

  constructor(store: SharedStore) {
    this.#store = store;
  }

  /** Returns nothing if there is no one to wait for. */
  await(name: string): Promise<void> | undefined {
    const store = this.#store;
    const { db, consumers, members, host } = store;
    const group = consumers.find(name);
    if (group === undefined) return undefined;
    const sql = "SELECT generation FROM groups WHERE id = ?";
    const generation = db.read(() => db.tuples<[number]>(sql, group.id))[0]?.[0] ?? 0;
    const done = () => members.othersIn(group.id, generation).length === 0;
    if (done()) return undefined;
    const topic = { name: labelOf(group.stored!.topics) };
    const diagnose = () => "a broker that has members has not confirmed it: it may be frozen";
    const blockers = () => [{ name, topic, diagnose }];
    const stall = host.watch({ who: "A pause or seek is", backlog: () => 0, blockers });
    store.countWaiting(1);
    return new Promise((resolve, reject) => {
      const end = (error?: unknown) => {
        this.#waits.delete(wait);
        stall.cancel();
        store.countWaiting(-1);
        if (error) reject(error);
        else resolve();
      };
      const wait = { name, done, end };
      this.#waits.add(wait);
    });
  }

  review(): void {
    for (const { done, end } of this.#waits) {
      if (done()) end();
    }
  }

  close(): void {
    for (const { name, end } of this.#waits) end(brokerClosed("wait for the members of", name));
  }
}
