// A loop that reads on through one partition, with nothing else going on in its group, need not go
// round the ready channel for each message: it would get the same lane back, unobserved. So it
// only moves its feed, and the books are brought up to date when the streak ends.
//
// Invariant: whatever looks at a group's cursors or counters, or gives it other work, calls
// `interrupt` first.

import type { Feed } from "../storage/follower.ts";
import type { Attempt } from "./attempt.ts";
import { Cursor } from "./cursor.ts";
import { Message } from "./message.ts";

export class Streak {
  readonly #attempt: Attempt;
  readonly #feed: Feed;
  #over = false;

  /** A streak that goes on from `attempt`, which its loop is about to acknowledge, if one may. */
  static from(attempt: Attempt): Streak | undefined {
    const { lane } = attempt;
    lane.tap.group.interrupt();
    return lane instanceof Cursor && attempt.plain && lane.free
      ? new Streak(attempt, lane)
      : undefined;
  }

  private constructor(attempt: Attempt, cursor: Cursor) {
    this.#attempt = attempt;
    this.#feed = cursor.feed;
    cursor.tap.group.streak = this;
  }

  next(): Message | undefined {
    const entry = this.#over ? undefined : this.#feed.slide!();
    return entry && new Message(this.#attempt, entry, 1);
  }

  end(): void {
    this.#over = true;
    if ((this.#attempt.lane as Cursor).catchUp()) this.#attempt.renew();
  }
}
