// A drain has to end though other brokers keep publishing, so while one is under way, cursors take
// each log to end where it did when the drain began.

import type { Cancel } from "../../../base/queue.ts";
import type { Topic } from "../../../storage/engine.ts";
import type { Mirror } from "../../../storage/peers.ts";
import { realNow } from "../../clock/clock.ts";
import { SharedCursor } from "./cursor.ts";
import type { SharedPartition } from "./partition.ts";
import type { SharedTopic } from "./topic.ts";

/** How far a group reads on at a time, since the drain then has to wait for that too. */
const STEP = 32;
/** Publishes are stuck once they have waited for room for this long, and none has got any. */
const STUCK_MS = 1000;
/** For how long the broker then makes room for others, since the next would get stuck as well. */
const RELIEF_MS = 4000;

/** Where cursors take a log to end. */
export interface DrainEnds {
  /** For a standby. The partition's owner may be draining too, and so would never read more. */
  readonly initial: number;
  /** For a cursor that reads here. It moves past this broker's own publishes. */
  own: number;
  /** For a cursor outside a group, if it is further than `own`. */
  lone: number;
  /** Messages before this count as work from before the drain. */
  earlier: number;
}

export class Drains {
  readonly #mirror: Mirror;
  /** Of the partitions that have grown since the latest drain began. */
  readonly #ends = new Map<SharedPartition, DrainEnds>();
  /** For each topic on which publishes wait: how many it has published, and since when no more. */
  #waits = new Map<Topic, { published: number; since: number }>();
  #stuckAt = -Infinity;
  #count = 0;

  constructor(mirror: Mirror) {
    this.#mirror = mirror;
  }

  begin(): Cancel {
    this.#count++;
    this.#reset();
    return { cancel: () => --this.#count === 0 && this.#reset() };
  }

  /** Lets cursors see all that there is now. */
  #reset(): void {
    const logs = [...this.#ends.keys()];
    this.#ends.clear();
    this.#waits.clear();
    for (const log of logs) log.wake();
  }

  endsOf(log: SharedPartition): DrainEnds | undefined {
    const ends = this.#ends.get(log);
    // A publish of this broker that waits for room will come after all that there is.
    if (ends !== undefined && log.queue.size > 0) ends.own = log.end;
    return ends;
  }

  /** `log` grows, from `end` on. */
  growing(log: SharedPartition, end: number): void {
    if (this.#count === 0 || this.#ends.has(log)) return;
    this.#ends.set(log, { initial: end, own: end, lone: end, earlier: end });
  }

  /**
   * What the drain waits for may itself be waiting for this broker to read on: a handler here for a
   * reply, or one elsewhere for room. So it does, until the work from before the drain is done.
   * Later work gets only room, and only once a publish is stuck, or a steady flow would never end.
   */
  unblock(): void {
    const held = [...this.#ends].filter(([log, ends]) => ends.lone < log.end || stopped(log, ends));
    if (held.length === 0) return;
    const inHand = this.#mirror.inHand();
    const earlier = hasEarlier(inHand) || this.#hasEarlierElsewhere();
    if (!earlier && !this.#wasStuckLately()) return;
    for (const [log, ends] of held) {
      if (stopped(log, ends)) {
        if (log.full) ends.own = Math.min(ends.own + STEP, log.end);
        // This broker is idle, and a handler elsewhere may be waiting for one of its groups to reply.
        else if (earlier && inHand.size === 0) ends.earlier = ++ends.own;
      }
      if (earlier) ends.lone = log.end;
      log.wake();
    }
  }

  #wasStuckLately(): boolean {
    const now = realNow();
    const before = this.#waits;
    this.#waits = new Map();
    for (const topic of this.#mirror.topics()) {
      if (topic.waiting === 0) continue;
      const { published } = topic;
      const last = before.get(topic);
      const wait = last?.published === published ? last : { published, since: now };
      this.#waits.set(topic, wait);
      if (now - wait.since > STUCK_MS) this.#stuckAt = now;
    }
    return now - this.#stuckAt < RELIEF_MS;
  }

  #hasEarlierElsewhere(): boolean {
    return (this.#mirror.topics() as SharedTopic[]).some((topic) =>
      topic.standbys.some((one) => one.subscriber.watched && one.position < one.end)
    );
  }
}

function hasEarlier(inHand: ReturnType<Mirror["inHand"]>): boolean {
  return [...inHand].some(([{ topic }, entries]) =>
    entries.some(({ partition, offset }) => {
      const log = (topic as SharedTopic).partition(partition);
      return offset < (log?.drainEnds?.earlier ?? Infinity);
    })
  );
}

/** Whether a reader here has stopped short of the end. */
function stopped(log: SharedPartition, { own }: DrainEnds): boolean {
  return own < log.end &&
    log.cursors().some((cursor) => cursor instanceof SharedCursor && cursor.position >= own);
}
