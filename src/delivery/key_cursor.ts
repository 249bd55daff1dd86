// With `order: "key"` a cursor hands nothing over itself. When it is claimed it sorts entries
// into a lane per key, until one opens a new lane. Each entry is sorted once, so choosing
// the next message never scans the backlog.
//
// Invariants:
// - A key has a lane exactly while it has unsettled entries that were read.
// - The position is the oldest of all those entries.

import { type Place, Queue } from "../base/queue.ts";
import type { Entry } from "../engine/entry.ts";
import { Cursor } from "./cursor.ts";
import { Lane } from "./lane.ts";

/** An entry that is sorted into a lane and not yet settled. */
interface Slot {
  readonly entry: Entry;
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
    return this.#unsettled.first?.value.entry.offset ?? this.feed.position;
  }

  protected override get firstUnread(): number {
    return this.#unread.first?.value.entry.offset ?? this.feed.position;
  }

  protected override pull(): undefined {
    for (let entry; (entry = this.feed.next(this.limit));) {
      const known = this.lanes.get(entry.key);
      const lane = known ?? new KeyLane(this, entry.key);
      // A message without a key gets a lane to itself.
      if (known === undefined && entry.key !== undefined) this.lanes.set(entry.key, lane);
      const slot: Slot = { entry, lane };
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
    for (let slot; (slot = this.#unread.first?.value) && slot.entry.offset < hold; count++) {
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
    const slot = this.#current = this.waiting.shift();
    if (slot === undefined) return void this.#cursor.lanes.delete(this.#key); // All were skipped.
    if (slot.unread === undefined) return slot.entry;
    slot.unread.cancel();
    const entry = this.#cursor.withSkips(slot.entry);
    this.#cursor.report();
    return entry;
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
