// A cursor that skips gets one turn of the event loop, its grace, to catch up before it is skipped.
// If it falls short it is stuck, and is skipped at once from then on, until it reads again.

import type { LocalCursor } from "./cursor.ts";

interface Standing {
  /** The cursor's hold at the end of its last grace, or since then by being skipped. */
  hold: number;
  stuck: boolean;
}

/** The cursors of one partition that skip. */
export class Skippers {
  readonly #standings = new Map<LocalCursor, Standing>();

  get size(): number {
    return this.#standings.size;
  }

  add(cursor: LocalCursor): void {
    this.#standings.set(cursor, { hold: -1, stuck: false });
  }

  delete(cursor: LocalCursor): void {
    this.#standings.delete(cursor);
  }

  isStuck(cursor: LocalCursor): boolean {
    const standing = this.#standings.get(cursor)!;
    return standing.stuck && standing.hold === cursor.hold;
  }

  /** Skips all that hold anything before `offset`. */
  skipTo(offset: number): void {
    for (const [cursor, standing] of this.#standings) {
      if (cursor.hold >= offset) continue;
      const stuck = this.isStuck(cursor);
      cursor.skipTo(offset);
      if (stuck) standing.hold = cursor.hold; // It has moved, but not by reading.
    }
  }

  /**
   * A grace is over. A reader that does no I/O has reached `offset` by now, unless delivery was
   * `paused` to let the event loop turn. Then it is stuck only if it has not moved at all.
   */
  endGrace(offset: number, paused: boolean): void {
    for (const [{ hold }, standing] of this.#standings) {
      if (hold >= offset) continue;
      standing.stuck = !paused || hold === standing.hold;
      standing.hold = hold;
    }
  }
}
