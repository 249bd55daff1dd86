// Only the topic can tell whether a lost broker has published a message that it had claimed. So before
// a purge takes that evidence away, what such brokers have left half done is finished.

import { realNow } from "../../clock/clock.ts";
import { ACK_WAIT_MS, mapFew } from "../consumers.ts";
import type { NatsTopic } from "../topic.ts";
import { type Claim, msgIdOf } from "./messages.ts";

/** A claim younger than this is taken to be in work. The purge stops short of it, which is cheaper. */
const FRESH_MS = 500;

export class Leftovers {
  readonly #topic: NatsTopic;
  /** When each claim was first seen, by its sequence number. */
  #seenAt = new Map<number, number>();

  constructor(topic: NatsTopic) {
    this.#topic = topic;
  }

  /** Returns the offset up to which the messages that were stored before this call may be purged. */
  async purgeLimit(): Promise<number> {
    const { context: { scheduled }, stream } = this.#topic;
    if (!scheduled.timers.exists) return Infinity;
    const before = this.#seenAt;
    const left: [Claim, number][] = [];
    let oldestEnd = Infinity;
    this.#seenAt = new Map();
    for await (const [claim, seq] of scheduled.claims(stream.token)) {
      const seenAt = before.get(claim.seq) ?? realNow();
      const age = realNow() - seenAt;
      this.#seenAt.set(claim.seq, seenAt);
      if (claim.by && oldestEnd === Infinity && age < FRESH_MS) return claim.end!;
      oldestEnd = Math.min(oldestEnd, claim.end ?? Infinity);
      if (claim.by || age > ACK_WAIT_MS) left.push([claim, seq]);
    }
    const ids = oldestEnd === Infinity ? new Map() : await stream.idsFrom(oldestEnd);
    await mapFew(left, ([claim, seq]) => this.#finish(claim, seq, ids));
    return Infinity;
  }

  /** Removes the message at `seq` if `claim` stands, and it is cancelled or among the topic's `ids`. */
  async #finish(claim: Claim, seq: number, ids: ReadonlyMap<string, unknown>): Promise<void> {
    const { context: { scheduled }, stream: { token } } = this.#topic;
    const first = await scheduled.firstClaim(token, { seq });
    const message = await scheduled.read({ seq });
    if (message === undefined) {
      // A cancel that has lost stays, or a slow canceller would take it for one that has won.
      if (claim.by) await scheduled.removeStrayClaim(claim);
    } else if (first?.seq === claim.seq && (!claim.by || ids.has(msgIdOf(message)))) {
      await scheduled.remove(token, message, claim);
    }
  }
}
