// A topic lets go of old history when it is used. This does it for those that no one uses any more.
// It needs no timer: space is wanted only when topics or messages are added, and those call `plan`.

import { nextTurn, pace } from "../base/pace.ts";
import type { Context } from "../delivery/context.ts";
import type { OpenTopics } from "./topics.ts";

/** The least pause between two sweeps, and how much each topic that a sweep visits adds to it. */
const PAUSE_MS = 100;
const PAUSE_PER_TOPIC_MS = 5;

export class Expiry {
  readonly #context: Context;
  readonly #topics: OpenTopics;
  #sweptAt = 0;
  #pause = 0;

  constructor(context: Context, topics: OpenTopics) {
    this.#context = context;
    this.#topics = topics;
  }

  /** Starts a sweep, unless one is under way or has just ended. */
  plan(): void {
    if (Math.abs(Date.now() - this.#sweptAt) < this.#pause) return;
    this.#pause = Infinity;
    this.#sweep().catch((error) => this.#context.monitor.report(error));
  }

  async #sweep(): Promise<void> {
    const context = this.#context;
    let visited = 0;
    try {
      // By then the stored groups hold their messages, and `createTopic` may have set a longer age.
      await nextTurn();
      if (context.closed) return;
      const open = this.#topics.all().map(({ topic }) => topic.name);
      for (const name of new Set([...open, ...context.store.agingTopics()])) {
        if (context.closed) return;
        const topic = this.#topics.peek(name);
        if (topic.config.retainAge !== Infinity) topic.expire();
        visited++;
        const turn = pace();
        if (turn !== undefined) await turn;
      }
    } finally {
      this.#sweptAt = Date.now();
      this.#pause = PAUSE_MS + visited * PAUSE_PER_TOPIC_MS;
    }
  }
}
