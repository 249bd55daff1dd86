import { Heap } from "../base/heap.ts";
import type { Cancel } from "../base/queue.ts";
import type { Lane } from "./lane.ts";

/** The lanes of one consumer that back off. One timer serves them all, since there can be many. */
export class Backoffs {
  readonly #lanes = new Heap<Lane>();
  #timer: Cancel | undefined;
  #running: boolean;

  constructor(running: boolean) {
    this.#running = running;
  }

  get size(): number {
    return this.#lanes.size;
  }

  /** Has `lane` woken once its backoff is over. */
  add(lane: Lane): Cancel {
    const place = this.#lanes.push(lane, lane.backoff!.end);
    if (this.#lanes.first === lane) this.#setTimer();
    return place;
  }

  /** No timer runs while the consumer has no members, so that the process can exit. */
  run(running: boolean): void {
    this.#running = running;
    this.#review();
  }

  /** Wakes the lanes that are due, and waits for the next. */
  #review(): void {
    while (this.#lanes.first?.backoff?.left === 0) this.#lanes.shift()!.endSleep();
    this.#setTimer();
  }

  #setTimer(): void {
    this.#timer?.cancel();
    const lane = this.#running ? this.#lanes.first : undefined;
    this.#timer = lane?.backoff?.onEnd(() => this.#review());
  }

  /** Wakes every lane, due or not. */
  wakeAll(): void {
    const lanes = Array.from({ length: this.size }, () => this.#lanes.shift()!);
    this.#setTimer();
    for (const lane of lanes) lane.endSleep();
  }
}
