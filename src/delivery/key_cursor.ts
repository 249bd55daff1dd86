// With `order: "key"` a cursor hands nothing over itself. When it is claimed it sorts entries
// into a lane per key, until one opens a new lane. Each entry is sorted once, so choosing
// the next message never scans the backlog.
//
// Invariants:
// - A key has a lane exactly while it has unsettled entries that were read.
// - The position is the oldest of all those entries.

import { nextTurn } from "../base/pace.ts";
import { type Place, Queue } from "../base/queue.ts";
import type { Entry } from "../storage/entry.ts";
import { Cursor } from "./cursor.ts";
import { Lane } from "./lane.ts";

const KEPT_PER_KEY = 16;

/** An entry that is sorted into a lane and not yet settled. */
interface Slot {
  readonly offset: number;
  /** Left out far down a lane, if the feed can read it again. */
  readonly entry: Entry | undefined;
  readonly lane: KeyLane;
  /** Its places in the cursor's queues. */
  unsettled?: Place<Slot>;
  unread?: Place<Slot>;
}

export class KeyCursor extends Cursor {
  readonly lanes: Map<string | undefined, KeyLane> = new Map();
  readonly #unsettled = new Queue<Slot>();
  /** Kept only by a cursor that skips, which may have to drop these. */
  readonly #unread = new Queue<Slot>();

  override get position(): number {
    return this.#unsettled.first?.value.offset ?? this.feed.position;
  }

  protected override get firstUnread(): number {
    return this.#unread.first?.value.offset ?? this.feed.position;
  }

  protected override pull(): undefined {
    for (let entry; (entry = this.feed.next(this.limit));) {
      const known = this.lanes.get(entry.key);
      const lane = known ?? new KeyLane(this, entry.key);
      // A message without a key gets a lane to itself.
      if (known === undefined && entry.key !== undefined) this.lanes.set(entry.key, lane);
      const kept = this.feed.reread === undefined || lane.waiting.size < KEPT_PER_KEY;
      const slot: Slot = { offset: entry.offset, entry: kept ? entry : undefined, lane };
      slot.unsettled = this.#unsettled.push(slot);
      if (this.tap.skips) slot.unread = this.#unread.push(slot);
      lane.waiting.push(slot);
      this.tap.open++;
      if (known === undefined) {
        lane.offer();
        if (this.feed.pending()) this.offer();
        return;
      }
      if (this.pause()) return;
    }
  }

  override skip(count: number, hold: number): void {
    for (let slot; (slot = this.#unread.first?.value) && slot.offset < hold; count++) {
      // The oldest unread entry of all is also the first in its lane.
      slot.lane.waiting.shift();
      slot.unread!.cancel();
      slot.unsettled!.cancel();
      this.tap.open--;
    }
    super.skip(count, hold);
  }
}

class KeyLane extends Lane {
  readonly waiting: Queue<Slot> = new Queue();
  readonly #cursor: KeyCursor;
  readonly #key: string | undefined;
  #current: Slot | undefined;

  constructor(cursor: KeyCursor, key: string | undefined) {
    super(cursor.tap, cursor.ledger);
    this.#cursor = cursor;
    this.#key = key;
  }

  protected pull(): Entry | undefined {
    const slot = this.waiting.first?.value;
    if (slot === undefined) return void this.#cursor.lanes.delete(this.#key); // All were skipped.
    const entry = slot.entry ?? this.#cursor.feed.reread!(slot.offset);
    // The members are about to fail, and a later one tries again.
    if (entry === undefined) return void nextTurn().then(() => this.offer());
    this.#current = this.waiting.shift();
    if (slot.unread === undefined) return entry;
    slot.unread.cancel();
    const counted = this.#cursor.withSkips(entry);
    this.#cursor.report();
    return counted;
  }

  protected advance(): boolean {
    if (this.entries.length > 0) return true;
    this.#current!.unsettled!.cancel();
    const more = this.waiting.size > 0;
    if (!more) this.#cursor.lanes.delete(this.#key);
    this.#cursor.report();
    return more;
  }
}
