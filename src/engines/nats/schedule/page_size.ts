import { ACK_WAIT_MS } from "../consumers.ts";
import type { Timer } from "./timers.ts";

const MIN_BYTES = 2 ** 16;
const MAX_BYTES = 4 * 2 ** 20;
const QUICK_MS = ACK_WAIT_MS / 8;

/** How many bytes of due messages to publish at once, so that the link carries them in time. */
export class PageSize {
  #bytes = MIN_BYTES;

  /** How many of the first `timers` make a page: at least one. */
  lengthOf(timers: readonly Timer[]): number {
    let bytes = 0;
    for (const [index, { size }] of timers.entries()) {
      bytes += size;
      if (bytes > this.#bytes) return Math.max(1, index);
    }
    return timers.length;
  }

  /** A page has taken `ms`, and was `cutShort` if more was due. */
  adapt(ms: number, cutShort: boolean): void {
    if (ms > 2 * QUICK_MS) this.#bytes = Math.max(MIN_BYTES, this.#bytes / 4);
    else if (ms < QUICK_MS && cutShort) this.#bytes = Math.min(MAX_BYTES, this.#bytes * 2);
  }
}
