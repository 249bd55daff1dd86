// A topic lets go of old history when it is used. This does it for those that no one uses any more.
// It needs no timer: space is wanted only when topics or messages are added, and those call `plan`.

import { nextTurn, pace } from "../base/pace.ts";
import type { Context } from "../delivery/context.ts";
import type { OpenTopics } from "./topics.ts";

/** The least pause between two sweeps, and how much each topic that a sweep visits adds to it. */
const PAUSE_MS = 100;
const PAUSE_PER_TOPIC_MS = 5;
/** What each millisecond of searching storage adds. */
const PAUSE_PER_SEARCH_MS = 200;

export class Expiry {
  readonly #context: Context;
  readonly #topics: OpenTopics;
  #sweptAt = 0;
  #pause = 0;
  #sweeping = false;

  constructor(context: Context, topics: OpenTopics) {
    this.#context = context;
    this.#topics = topics;
  }

  /** Starts a sweep, unless one is under way or has just ended. */
  plan(): void {
    if (this.#sweeping || Math.abs(Date.now() - this.#sweptAt) < this.#pause) return;
    this.#sweeping = true;
    this.#sweep().catch((error) => this.#context.monitor.report(error));
  }

  async #sweep(): Promise<void> {
    const context = this.#context;
    let pause = PAUSE_MS;
    try {
      // By then the stored groups hold their messages, and `createTopic` may have set a longer age.
      await nextTurn();
      if (context.closed) return;
      const start = performance.now();
      const open = this.#topics.all()
        .filter(({ topic }) => topic.config.retainAge !== Infinity);
      const aging = [...open, ...context.store.agingTopics()];
      pause += (performance.now() - start) * PAUSE_PER_SEARCH_MS;
      for (const item of aging) {
        if (context.closed) return;
        const handle = this.#topics.find("topic" in item ? item.topic.name : item.name);
        if (handle) handle.topic.expire();
        else if (!("topic" in item)) this.#topics.expireStored(item);
        pause += PAUSE_PER_TOPIC_MS;
        const turn = pace();
        if (turn !== undefined) await turn;
      }
    } finally {
      this.#sweeping = false;
      this.#sweptAt = Date.now();
      this.#pause = pause;
    }
  }
}
