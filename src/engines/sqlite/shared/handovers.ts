import type { Cancel } from "../../../base/queue.ts";
import type { SharedCursor } from "./cursor.ts";
import type { SharedStore } from "./store.ts";

/** A partition that is to go to another broker stands still while a handler hangs. This says so. */
export class HandoverWatch {
  readonly #store: SharedStore;
  #watch: Cancel | undefined;

  constructor(store: SharedStore) {
    this.#store = store;
  }

  get #leaving(): SharedCursor[] {
    return [...this.#store.ownerships].flatMap(({ leaving }) => leaving);
  }

  /** Follows each commit. */
  review(): void {
    const { ownerships, host } = this.#store;
    if (ownerships.size === 0 || this.#leaving.length === 0) return this.cancel();
    this.#watch ??= host.watch({
      who: "Handing a partition to another broker is",
      backlog: () => this.#leaving.length,
      blockers: () => this.#leaving.flatMap(({ unread, subscriber }) => unread ? subscriber : []),
    });
  }

  cancel(): void {
    this.#watch?.cancel();
    this.#watch = undefined;
  }
}
