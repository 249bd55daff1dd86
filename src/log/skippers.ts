// A cursor that skips gets one turn of the event loop, its grace, to catch up before it is skipped.
// If it falls short it is stuck, and is skipped at once from then on, until it reads again.

import type { LocalCursor } from "./cursor.ts";

interface Standing {
  /** The cursor's progress at the end of its last grace, or since then by being skipped. */
  progress: number;
  stuck: boolean;
}

/** The cursors of one partition that skip. */
export class Skippers {
  readonly #standings = new Map<LocalCursor, Standing>();

  get size(): number {
    return this.#standings.size;
  }

  add(cursor: LocalCursor): void {
    this.#standings.set(cursor, { progress: -1, stuck: false });
  }

  delete(cursor: LocalCursor): void {
    this.#standings.delete(cursor);
  }

  isStuck(cursor: LocalCursor): boolean {
    const standing = this.#standings.get(cursor)!;
    return standing.stuck && standing.progress === cursor.progress;
  }

  /** Skips all that have not made `progress`. */
  skipTo(progress: number): void {
    for (const [cursor, standing] of this.#standings) {
      if (cursor.progress >= progress) continue;
      const stuck = this.isStuck(cursor);
      cursor.skipTo(progress);
      if (stuck) standing.progress = cursor.progress; // It has moved, but not by reading.
    }
  }

  /**
   * A grace is over. A reader that does no I/O has made the `needed` progress by now, or has read
   * up to `enough`, unless delivery was `paused` to let the event loop turn. Then it is stuck only
   * if it has not moved at all.
   */
  endGrace(needed: number, enough: number, paused: boolean): void {
    for (const [{ progress, position }, standing] of this.#standings) {
      if (progress >= needed || position >= enough) continue;
      standing.stuck = !paused || progress === standing.progress;
      standing.progress = progress;
    }
  }
}
