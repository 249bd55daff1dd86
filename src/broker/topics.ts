import { cannot, check } from "../base/check.ts";
import { Place, Queue } from "../base/queue.ts";
import { NAME } from "../base/rules.ts";
import type { Group } from "../delivery/group.ts";
import type { Tap } from "../delivery/tap.ts";
import type { Store } from "../storage/engine.ts";
import type { Topic } from "../storage/topic.ts";
import { defaultsOf, type Settings, settingsOf } from "./options.ts";
import type { BrokerOptions, TopicOptions } from "./types.ts";

/** A topic as the broker knows it. */
export class Slot {
  readonly topic: Topic;
  settings: Settings;
  /** Whether the broker has it. A draft is dropped if the call that needed it is refused. */
  open = false;
  /** Its place in the order of use. A topic that was configured has none, and is never forgotten. */
  recency: Place<Slot> | undefined;

  constructor(topic: Topic, settings: Settings, configured: boolean) {
    this.topic = topic;
    this.settings = settings;
    this.recency = configured ? undefined : new Place(this);
  }

  get taps(): Tap<Group>[] {
    return [...this.topic.followers] as Tap<Group>[];
  }
}

/** A broker's open topics, of which there are at most `maxTopics`. */
export class Topics {
  onOpen: (topic: Topic) => void = () => {};
  readonly #store: Store;
  readonly #max: number;
  readonly #defaults: Settings;
  readonly #configured = new Map<string, Settings>();
  readonly #open = new Map<string, Slot>();
  /** Topics that might be forgotten, least recently used first. */
  readonly #recent = new Queue<Slot>();
  #latest: Slot | undefined;

  constructor(store: Store, options: BrokerOptions) {
    this.#store = store;
    this.#max = options.maxTopics ?? 100_000;
    this.#defaults = defaultsOf(options.defaults);
    for (const [name, topic] of Object.entries(options.topics ?? {})) {
      this.#configured.set(name, settingsOf(this.#defaults, topic));
    }
  }

  get full(): boolean {
    return this.#open.size >= this.#max;
  }

  all(): Slot[] {
    return [...this.#open.values()];
  }

  find(name: string): Slot | undefined {
    return this.#open.get(name);
  }

  /** The open topic of that name, or else a draft of it. Counts as a use. */
  get(name: string, action: string): Slot {
    // Publishers tend to stay on one topic, and that one is touched already.
    const latest = this.#latest;
    return latest !== undefined && latest.topic.name === name ? latest : this.#look(name, action);
  }

  #look(name: string, action: string): Slot {
    const slot = this.#open.get(name);
    if (slot === undefined) return this.#draft(name, action);
    this.touch(slot);
    return slot;
  }

  touch(slot: Slot): void {
    const { recency } = this.#latest = slot;
    if (recency === undefined || this.#recent.last === recency) return;
    recency.cancel();
    this.#recent.append(recency);
  }

  #draft(name: string, action: string, options?: TopicOptions): Slot {
    check(name, NAME, "a topic name", action);
    const configured = this.#configured.get(name);
    const base = configured ?? this.#defaults;
    const settings = options ? settingsOf(base, options, true) : base;
    return new Slot(this.#store.topic(name, settings), settings, !!(configured ?? options));
  }

  /**
   * Opens the drafts among `slots`, forgetting other topics to make room. If there is not
   * enough, nothing changes. Those that are `owed` to a subscription open whatever the limit,
   * and displace nothing, since a stored group may have yet to claim it.
   */
  open(slots: readonly Slot[], owed = false): void {
    const drafts = slots.filter((slot) => !slot.open);
    if (drafts.length === 0) return;
    const excess = owed ? 0 : Math.min(drafts.length, this.#open.size + drafts.length - this.#max);
    const unused = excess > 0 ? this.#unused(excess, slots) : [];
    if (unused.length < excess) {
      throw new RangeError(
        `${cannot("create topic", drafts[0]!.topic.name)}: maxTopics (${this.#max}) is reached, ` +
          "and every topic is configured, subscribed to or has unsettled messages",
      );
    }
    for (const slot of unused) {
      this.#remove(slot);
      slot.topic.forget?.();
    }
    for (const slot of drafts) {
      slot.open = true;
      this.#open.set(slot.topic.name, slot);
      this.touch(slot);
      this.onOpen(slot.topic);
    }
  }

  #unused(count: number, keep: readonly Slot[]): Slot[] {
    const unused: Slot[] = [];
    for (let left = this.#recent.size; left > 0 && unused.length < count; left--) {
      const slot = this.#recent.shift()!;
      const { topic, taps } = slot;
      // A topic that is named is out of the running until a use or an unsubscribe touches it.
      if (taps.some((tap) => !("match" in tap.group.spec.topics))) continue;
      // One that is busy goes to the back, so that the next search does not pass it again.
      this.#recent.append(slot.recency!);
      if (keep.includes(slot) || topic.waiting > 0 || topic.settling()) continue;
      if (taps.every((tap) => tap.lag === 0)) unused.push(slot);
    }
    this.#latest = undefined;
    return unused;
  }

  async configure(name: string, options: TopicOptions): Promise<void> {
    const slot = this.#open.get(name) ?? this.#draft(name, "create a topic", options);
    const settings = settingsOf(slot.settings, options, true);
    if (!slot.open) slot.topic.verify?.();
    this.open([slot]);
    const pending = slot.topic.configure(settings);
    if (pending) await pending;
    slot.settings = settings;
    slot.recency?.cancel();
    slot.recency = undefined;
  }

  /** Drops a topic and its taps. Gives the taps. */
  drop(slot: Slot): Tap<Group>[] {
    // Publishers go first, or closing the taps would let them in.
    slot.topic.turnAway(() =>
      new Error(`${cannot("publish to", slot.topic.name)}: the topic was deleted`)
    );
    return this.#remove(slot);
  }

  #remove(slot: Slot): Tap<Group>[] {
    const { taps } = slot;
    this.#open.delete(slot.topic.name);
    this.#latest = undefined;
    slot.recency?.cancel();
    for (const tap of taps) tap.group.unfollow(tap);
    return taps;
  }
}
