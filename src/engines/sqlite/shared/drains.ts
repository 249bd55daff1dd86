// A drain has to end though other brokers keep publishing, so while one is under way, cursors take
// each log to end where it did when the drain began.

import type { Cancel } from "../../../base/queue.ts";
import type { Mirror } from "../../../storage/peers.ts";
import { SharedCursor } from "./cursor.ts";
import type { SharedPartition } from "./partition.ts";
import type { SharedTopic } from "./topic.ts";

/** How far a group reads on at a time, since the drain then has to wait for that too. */
const STEP = 32;

/** Where cursors take a log to end. */
export interface DrainEnds {
  /** For those that stand by. Their owner may be draining too, and so would never read more. */
  readonly initial: number;
  /** For those that read here. It takes in what this broker publishes. */
  own: number;
  /** For those outside a group, if it is further. */
  lone: number;
}

export class Drains {
  readonly #mirror: Mirror;
  /** Of the partitions that have grown since the latest drain began. */
  readonly #ends = new Map<SharedPartition, DrainEnds>();
  #count = 0;

  constructor(mirror: Mirror) {
    this.#mirror = mirror;
  }

  begin(): Cancel {
    this.#count++;
    this.reset();
    return { cancel: () => --this.#count === 0 && this.reset() };
  }

  /** Lets cursors see all that there is now. */
  reset(): void {
    const logs = [...this.#ends.keys()];
    this.#ends.clear();
    for (const log of logs) log.wake();
  }

  endsOf(log: SharedPartition): DrainEnds | undefined {
    return this.#ends.get(log);
  }

  /** `log` grows, from `end` on. */
  growing(log: SharedPartition, end: number): void {
    if (this.#count === 0 || this.#ends.has(log)) return;
    this.#ends.set(log, { initial: end, own: end, lone: end });
  }

  /**
   * What the drain waits for may itself be waiting for this broker to read on: a handler here for a
   * reply, or one elsewhere for room. So it does, until the work from before the drain is done.
   */
  unblock(): void {
    const held = [...this.#ends].filter(([log, ends]) => ends.lone < log.end || blocks(log, ends));
    if (held.length === 0 || !(this.#hasEarlierInHand() || this.#awaitsOthers())) return;
    for (const [log, ends] of held) {
      if (blocks(log, ends)) ends.own = Math.min(ends.own + STEP, log.end);
      ends.lone = log.end;
      log.wake();
    }
  }

  #awaitsOthers(): boolean {
    return (this.#mirror.topics() as SharedTopic[]).some((topic) =>
      topic.standbys.some((one) => one.subscriber.watched && one.position < one.end)
    );
  }

  #hasEarlierInHand(): boolean {
    return [...this.#mirror.inHand()].some(([{ topic }, entries]) =>
      entries.some(({ partition, offset }) => {
        const log = (topic as SharedTopic).partition(partition);
        return offset < (log?.drainEnds?.initial ?? Infinity);
      })
    );
  }
}

/** Whether publishers have no room, while a reader here has stopped short of the end. */
function blocks(log: SharedPartition, { own }: DrainEnds): boolean {
  return own < log.end && log.full &&
    log.cursors().some((cursor) => cursor instanceof SharedCursor && cursor.position >= own);
}
