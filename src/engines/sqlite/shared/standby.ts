import { LocalCursor } from "../../../log/cursor.ts";
import type { Blocker, Subscriber } from "../../../storage/engine.ts";
import type { Entry, Stub } from "../../../storage/entry.ts";
import type { StoredConsumer } from "../consumers.ts";
import { entryOf, stubOf } from "../cursor.ts";
import { loadError, loadFailures, loadGaps } from "../place.ts";
import type { SharedPartition } from "./partition.ts";

/**
 * A place that is read by another broker, or by none. It delivers nothing, and follows the file, so
 * that room, retention, stats and drains take it into account like any cursor.
 */
export class Standby extends LocalCursor<SharedPartition> {
  /** Unset if it stands for another broker's lone subscriptions. */
  readonly group: StoredConsumer | undefined;
  #hold: number;
  #progress: number;
  /** The oldest unsettled offset, once that has been asked for. */
  #oldest: number | undefined;

  constructor(
    log: SharedPartition,
    subscriber: Subscriber,
    group: StoredConsumer | undefined,
    place: StandbyPlace,
  ) {
    super(log, subscriber, 0);
    this.group = group;
    [this.#hold, this.#progress] = within(log, place);
  }

  follow(place: StandbyPlace): void {
    this.#moveTo(...within(this.log, place));
  }

  override skipTo(progress: number): void {
    this.#moveTo(Math.max(this.#hold, progress), progress);
  }

  #moveTo(hold: number, progress: number): void {
    const before = [this.#hold, this.#progress] as const;
    this.#oldest = undefined;
    if (hold === before[0] && progress === before[1]) return;
    this.#hold = hold;
    this.#progress = progress;
    this.log.moved(this, ...before);
  }

  /** Only a drain, or a member that ends at a barrier, has anything to learn. */
  override wake(): void {
    if (this.group && this.subscriber.watched) this.listener.wake();
  }

  override get hold(): number {
    return this.#hold;
  }

  override get progress(): number {
    return this.#progress;
  }

  override get position(): number {
    return this.#oldest ??= Math.min(this.#gaps(1)[0] ?? Infinity, this.#hold);
  }

  override get end(): number {
    return this.log.drainEnds?.initial ?? this.log.end;
  }

  override get unread(): number {
    return this.log.end - this.#progress;
  }

  override get gaps(): number[] {
    return this.#gaps();
  }

  #gaps(limit?: number): number[] {
    const { group, log } = this;
    if (group === undefined || this.#progress === this.#hold) return [];
    return log.topic.store.db.read(() => loadGaps(log, group.id, limit));
  }

  override get oldestAt(): number | undefined {
    const { log, position } = this;
    return position < log.end && log.timestampAt(position) || undefined;
  }

  override get failures(): Stub[] {
    const { group, log } = this;
    if (group === undefined || !log.stored) return [];
    return log.topic.store.db.read(() => loadFailures(log, group.id)).map((row) =>
      stubOf(this, row)
    );
  }

  /** The oldest unsettled message that has not failed, unless it has to wait for one that has. */
  firstInLine(): { offset: number; timestamp: number } | undefined {
    const failed = new Set(this.failures.map(({ offset }) => offset));
    if (failed.size > 0 && this.subscriber.order === "partition") return undefined;
    let offset = this.#gaps(failed.size + 1).find((gap) => !failed.has(gap)) ?? this.#hold;
    while (failed.has(offset)) offset++;
    return offset < this.log.end ? { offset, timestamp: this.log.timestampAt(offset) } : undefined;
  }

  load(stub: Stub): Entry | undefined {
    const { group, log } = this;
    try {
      return entryOf(log, stub, () => loadError(log, group!.id, stub.offset));
    } catch {
      return undefined; // Its owner has settled it since.
    }
  }

  override pending(): boolean {
    return false;
  }

  protected read(): undefined {}
  protected gapOpened(): undefined {}
  override release(): void {}
}

export interface StandbyPlace {
  readonly frontier: number;
  readonly progress: number;
}

/** Has the log hold a place for something in another broker, which no subscriber here reads. */
export function standIn(
  log: SharedPartition,
  name: string,
  skips: boolean,
  place: StandbyPlace,
): Standby {
  // This is all that a log asks of a subscriber.
  const subscriber = { name, topic: log.topic, skips, diagnose: () => "it is in another broker" };
  const standby = new Standby(log, subscriber as Blocker as Subscriber, undefined, place);
  log.add(standby);
  return standby;
}

/** A row may be newer than what this broker knows of the log, or behind what was skipped. */
function within({ storedStart, end }: SharedPartition, place: StandbyPlace): [number, number] {
  const hold = Math.min(Math.max(place.frontier, storedStart), end);
  return [hold, hold - (place.frontier - place.progress)];
}
