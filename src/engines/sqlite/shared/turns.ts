// On a full partition, room goes to the broker that sees it first. That is always the one that reads
// it, so a flood of its own would keep all others out. A broker that is being passed therefore says so,
// and the others leave new room alone for a moment.

import { realNow } from "../../clock/clock.ts";
import type { SharedPartition } from "./partition.ts";
import { standIn } from "./standby.ts";

/** For how long a broker lets others go first before it complains, and for how long they then wait. */
const PASSED_MS = 30;
const YIELD_MS = 10;

export class Turns {
  readonly #log: SharedPartition;
  #passedSince: number | undefined;
  #yielding = false;

  constructor(log: SharedPartition) {
    this.#log = log;
  }

  /** Another broker has published. */
  passed(): void {
    const { index, queue, topic: { name, store: { feed, writer } } } = this.#log;
    if (queue.size === 0) return;
    const now = realNow();
    if (now - (this.#passedSince ??= now) < PASSED_MS) return;
    this.#passedSince = now;
    feed.tell("starved", name, index);
    writer.nudge();
  }

  /** This broker has published. */
  served(): void {
    this.#passedSince = undefined;
  }

  /** Another broker has complained. */
  yield(): void {
    const log = this.#log;
    const waitedFor = log.cursors().filter(({ subscriber }) => !subscriber.skips);
    if (this.#yielding || waitedFor.length === 0) return;
    const progress = waitedFor.reduce((least, { progress }) => Math.min(least, progress), log.end);
    const pin = standIn(log, "other publishers", false, { frontier: log.end, progress });
    this.#yielding = true;
    log.topic.store.poller.after(YIELD_MS, () => {
      this.#yielding = false;
      pin.close();
    });
  }
}
