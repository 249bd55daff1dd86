import type { Cancel } from "../../../base/queue.ts";
import type { Subscriber } from "../../../storage/engine.ts";
import type { SharedCursor } from "./cursor.ts";
import type { SharedStore } from "./store.ts";

/** A partition that is to go to another broker stands still while a handler hangs. This says so. */
export class HandoverWatch {
  readonly #store: SharedStore;
  readonly #watches = new Map<Subscriber, Cancel>();
  #leaving = new Map<Subscriber, SharedCursor[]>();

  constructor(store: SharedStore) {
    this.#store = store;
  }

  /** Follows each commit. */
  review(): void {
    const { ownerships, host } = this.#store;
    if (ownerships.size === 0 && this.#watches.size === 0) return;
    const cursors = [...ownerships].flatMap(({ leaving }) => leaving);
    this.#leaving = Map.groupBy(cursors, ({ subscriber }) => subscriber);
    for (const [subscriber, watch] of this.#watches) {
      if (this.#leaving.has(subscriber)) continue;
      watch.cancel();
      this.#watches.delete(subscriber);
    }
    for (const subscriber of this.#leaving.keys()) {
      if (this.#watches.has(subscriber)) continue;
      const own = () =>
        this.#leaving.get(subscriber)!.filter(({ place }) => !place.log.topic.deleted);
      const watch = host.watch({
        who: "Handing a partition to another broker is",
        backlog: () => own().length,
        blockers: () => own().some(({ unread }) => unread > 0) ? [subscriber] : [],
      });
      this.#watches.set(subscriber, watch);
    }
  }

  close(): void {
    for (const watch of this.#watches.values()) watch.cancel();
  }
}
