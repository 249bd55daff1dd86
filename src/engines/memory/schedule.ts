import { Heap } from "../../base/heap.ts";
import type { Cancel } from "../../base/queue.ts";
import { itemsOf, type SmallSet, withItem, withoutItem } from "../../base/small_set.ts";
import { LocalSchedule } from "../../log/schedule.ts";
import type { LocalTopic } from "../../log/topic.ts";
import type { Scheduled } from "../../storage/entry.ts";
import { tooManyScheduled } from "../../storage/errors.ts";

/** How many messages all of a broker's topics have scheduled. */
export interface Total {
  scheduled: number;
}

interface Item extends Scheduled {
  place: Cancel | undefined;
}

export class MemorySchedule extends LocalSchedule<Item> {
  readonly #total: Total;
  readonly #byTime = new Heap<Item>();
  /** The newest of each id, which alone may not be due, and the older ones that are. */
  readonly #newest = new Map<string, Item>();
  readonly #older = new Map<string, SmallSet<Item>>();

  constructor(topic: LocalTopic, total: Total) {
    super(topic);
    this.#total = total;
  }

  get size(): number {
    return this.#byTime.size;
  }

  add({ id, at, entry }: Scheduled): void {
    const { name, host: { maxScheduled } } = this.topic;
    const earlier = this.#newest.get(id);
    if (earlier && earlier.at > this.dueBy) this.#delete(earlier);
    else if (this.#total.scheduled >= maxScheduled) throw tooManyScheduled(name, maxScheduled);
    else if (earlier) this.#older.set(id, withItem(this.#older.get(id), earlier));
    const item: Item = { id, at, entry, place: undefined };
    item.place = this.#byTime.push(item, at);
    this.#newest.set(id, item);
    this.#total.scheduled++;
    this.plan();
  }

  protected nextAt(): number {
    return this.#byTime.first?.at ?? Infinity;
  }

  /** Each has been published by the time that the next is asked for. */
  protected *due(now: number): Iterable<Item> {
    while (this.nextAt() <= now) yield this.#byTime.first!;
  }

  protected published(item: Item): void {
    this.#delete(item);
  }

  protected remove(id: string): boolean {
    const items = [...itemsOf(this.#newest.get(id)), ...itemsOf(this.#older.get(id))];
    for (const item of items) this.#delete(item);
    this.plan();
    return items.length > 0;
  }

  #delete(item: Item): void {
    const { id } = item;
    item.place!.cancel();
    this.#total.scheduled--;
    if (this.#newest.get(id) === item) return void this.#newest.delete(id);
    if (withoutItem(this.#older.get(id), item) === undefined) this.#older.delete(id);
  }
}
