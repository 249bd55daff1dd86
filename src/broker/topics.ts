import { cannot, check } from "../base/check.ts";
import { Place, Queue } from "../base/queue.ts";
import { NAME } from "../base/rules.ts";
import type { Assignment } from "../delivery/assignment.ts";
import { changesOf } from "../storage/config.ts";
import type { AgingTopic, Store, Topic } from "../storage/engine.ts";
import { topicDeleted } from "../storage/errors.ts";
import { NameIndex } from "./name_index.ts";
import { defaultsOf, overlaid, type Settings, settingsOf } from "./options.ts";
import { selects } from "../storage/selector.ts";
import type { Timetable } from "./timetable.ts";
import type { BrokerOptions, TopicOptions } from "./types.ts";

/** What the broker keeps about a topic. Only `OpenTopics` changes it. */
interface MutableHandle {
  readonly topic: Topic;
  settings: Settings;
  /** A handle starts as a draft, which is dropped if the call that needed it is refused. */
  open: boolean;
  /** Whether this broker has published, scheduled or subscribed there, and so runs its schedule. */
  used: boolean;
  /** Its place in the order of use. A topic that was configured has none, and is never evicted. */
  recency: Place<TopicHandle> | undefined;
  /** Its name as a list, once that has been asked for. */
  selector: readonly string[] | undefined;
}

export type TopicHandle = Readonly<MutableHandle>;

/** Assignments are the only subscribers that the broker gives an engine. */
export function assignmentsOf({ topic }: TopicHandle): Assignment[] {
  return [...topic.subscribers] as Assignment[];
}

/** A broker's open topics, of which there are at most `maxTopics`. */
export class OpenTopics {
  readonly #store: Store;
  readonly #timetable: Timetable;
  readonly #onOpen: (topic: Topic) => void;
  readonly #max: number;
  readonly #defaults: Settings;
  readonly #configured = new Map<string, Settings>();
  readonly #open = new Map<string, MutableHandle>();
  /** The open topics again. Only a broker that has seen a pattern pays for it. */
  #index: NameIndex<TopicHandle> | undefined;
  /** Topics that might be evicted, least recently used first. */
  readonly #recent = new Queue<TopicHandle>();
  #latest: TopicHandle | undefined;

  constructor(
    store: Store,
    timetable: Timetable,
    options: BrokerOptions,
    onOpen: (topic: Topic) => void,
  ) {
    this.#store = store;
    this.#timetable = timetable;
    this.#onOpen = onOpen;
    this.#max = options.maxTopics ?? 100_000;
    this.#defaults = defaultsOf(options.defaults);
    for (const [name, topic] of Object.entries(options.topics ?? {})) {
      this.#configured.set(name, settingsOf(this.#defaults, topic));
    }
  }

  get full(): boolean {
    return this.#open.size >= this.#max;
  }

  all(): TopicHandle[] {
    return [...this.#open.values()];
  }

  find(name: string): TopicHandle | undefined {
    return this.#open.get(name);
  }

  /** The longer of a topic's stored age and the one that the options would give it. */
  ageOf(stored: AgingTopic, age: "retainAge" | "idempotencyAge" = "retainAge"): number {
    const settings = this.#configured.get(stored.name) ?? this.#defaults;
    return Math.max(stored[age], changesOf(settings, stored)[age] ?? 0);
  }

  /** Has a topic that is not open let go of what is too old. No other option applies to it. */
  expireStored(stored: AgingTopic): void {
    const own = {
      retainAge: this.ageOf(stored),
      retainMessages: Infinity,
      idempotencyAge: this.ageOf(stored, "idempotencyAge"),
      idempotencyKeys: Infinity,
    };
    this.#store.topic(stored.name, { defaults: {}, own }).expire();
  }

  clones(name: string): boolean {
    const settings = this.#open.get(name)?.settings ?? this.#configured.get(name) ?? this.#defaults;
    return changesOf(settings).clone === true;
  }

  /** The names of the topics, open or stored, that a pattern matches. */
  matching(match: string): Set<string> {
    if (this.#index === undefined) {
      this.#index = new NameIndex();
      for (const [name, handle] of this.#open) this.#index.addTopic(name, handle);
    }
    const open = this.#index.topicsFor(match).map(({ topic }) => topic.name);
    const candidates = [...open, ...this.#store.topicNames(match)];
    return new Set(candidates.filter((name) => selects({ match }, name)));
  }

  /** The open topic of that name, or else a draft of it. Counts as a use. */
  get(name: string, action: string): TopicHandle {
    // Publishers tend to stay on one topic, and that one is the most recently used already.
    const latest = this.#latest;
    if (latest !== undefined && latest.topic.name === name) return latest;
    const handle = this.#open.get(name);
    if (handle === undefined) return this.#draft(name, action);
    this.touch(handle);
    return handle;
  }

  /** One list for all that subscribe to the topic alone, which saves each the memory of its own. */
  sharedSelector(handle: MutableHandle): readonly string[] {
    return handle.selector ??= [handle.topic.name];
  }

  touch(handle: TopicHandle): void {
    const { recency } = handle;
    this.#latest = handle;
    if (recency === undefined || this.#recent.last === recency) return;
    recency.cancel();
    this.#recent.append(recency);
  }

  #draft(name: string, action: string, options?: TopicOptions): MutableHandle {
    check(name, NAME, "a topic name", action);
    const configured = this.#configured.get(name);
    const base = configured ?? this.#defaults;
    const settings = options ? settingsOf(base, options, true) : base;
    const topic = this.#store.topic(name, settings);
    const handle: MutableHandle = {
      topic,
      settings,
      open: false,
      used: false,
      recency: undefined,
      selector: undefined,
    };
    if (!configured && !options) handle.recency = new Place(handle);
    return handle;
  }

  /**
   * Opens the drafts among `handles`, evicting other topics to make room. If there is not enough,
   * it throws and nothing changes.
   */
  open(handles: readonly TopicHandle[]): void {
    const drafts = handles.filter((handle) => !handle.open);
    const excess = Math.min(drafts.length, this.#open.size + drafts.length - this.#max);
    const unused = excess > 0 ? this.#unused(excess, handles) : [];
    if (unused.length < excess) {
      throw new RangeError(
        `${cannot("create topic", drafts[0]!.topic.name)}: maxTopics (${this.#max}) is reached, ` +
          "and every topic is configured, subscribed to or holds messages or idempotency keys",
      );
    }
    for (const handle of unused) this.#evict(handle);
    for (const draft of drafts) this.#add(draft);
  }

  /** Makes room for one more topic, if that is needed and can be done. */
  evictOne(): void {
    if (this.full) this.#unused(1, []).forEach((handle) => this.#evict(handle));
  }

  #evict(handle: TopicHandle): void {
    this.#remove(handle);
    handle.topic.forget();
  }

  /** Opens a topic if need be, and takes up its schedule. */
  use(handle: MutableHandle): void {
    if (handle.used) return;
    if (!handle.open) this.open([handle]);
    handle.used = true;
    if (this.#store.durable) handle.topic.schedule.takeUp();
  }

  /**
   * Opens a topic that a subscription is owed, whatever the limit. It evicts nothing, since a
   * stored group may have yet to claim what would go.
   */
  openPastLimit(name: string): TopicHandle {
    const handle = this.get(name, "subscribe");
    if (!handle.open) this.#add(handle);
    return handle;
  }

  #add(handle: MutableHandle): void {
    const { name } = handle.topic;
    handle.open = true;
    this.#open.set(name, handle);
    this.#index?.addTopic(name, handle);
    this.touch(handle);
    this.#onOpen(handle.topic);
  }

  #unused(count: number, keep: readonly TopicHandle[]): TopicHandle[] {
    const unused: TopicHandle[] = [];
    for (let left = this.#recent.size; left > 0 && unused.length < count; left--) {
      const handle = this.#recent.shift()!;
      const { topic } = handle;
      const assignments = assignmentsOf(handle);
      // One that a subscription names stays out of the queue until it is used or unsubscribed from.
      if (assignments.some(({ consumer }) => !("match" in consumer.topics))) continue;
      // One that is busy goes to the back, so that the next search does not pass it again.
      this.#recent.append(handle.recency!);
      if (keep.includes(handle) || topic.waiting > 0 || topic.flushing()) continue;
      if (topic.losesDataIfForgotten || this.#timetable.has(topic)) continue;
      if (assignments.every(({ lag }) => lag === 0)) unused.push(handle);
    }
    this.#latest = undefined;
    return unused;
  }

  async configure(name: string, options: TopicOptions): Promise<void> {
    this.#store.peers?.catchUp(); // The open topic of that name may have been deleted.
    const handle = this.#open.get(name) ?? this.#draft(name, "create a topic", options);
    const given = settingsOf(defaultsOf(), options, true);
    // An earlier call may yet change the settings that these are laid over.
    const settings = () => overlaid(handle.settings, given);
    if (!handle.open) handle.topic.verify();
    this.open([handle]);
    const pending = handle.topic.configure(settings);
    if (pending) await pending;
    handle.settings = settings();
    handle.recency?.cancel();
    handle.recency = undefined;
  }

  /** Lets go of a topic that is deleted, and returns the assignments that it had. */
  drop(handle: TopicHandle): Assignment[] {
    const { topic } = handle;
    // Publishers go first, or closing the assignments would let them in.
    topic.rejectPending(() => topicDeleted("publish to", topic.name));
    return this.#remove(handle);
  }

  #remove(handle: TopicHandle): Assignment[] {
    const { name } = handle.topic;
    const assignments = assignmentsOf(handle);
    this.#open.delete(name);
    this.#index?.delete(name, handle);
    this.#latest = undefined;
    handle.recency?.cancel();
    for (const assignment of assignments) assignment.consumer.unassign(assignment);
    return assignments;
  }
}
