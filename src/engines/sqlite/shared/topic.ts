import { OVERTAKEN } from "../../../log/schedule.ts";
import type { StatedConfig } from "../../../storage/config.ts";
import type {
  MaybePromise,
  StartPosition,
  Subscriber,
  TopicState,
} from "../../../storage/engine.ts";
import type { Receipt } from "../../../storage/entry.ts";
import { topicDeleted } from "../../../storage/errors.ts";
import type { PendingPublish } from "../../../storage/publish_queue.ts";
import type { PartitionRow } from "../partition.ts";
import { isDue } from "../schedule.ts";
import { resolve, SqliteTopic } from "../topic.ts";
import { SharedPartition } from "./partition.ts";
import { Standby } from "./standby.ts";
import { readersElsewhere } from "./stats.ts";
import type { SharedStore } from "./store.ts";

/** A topic that other brokers may make, configure, publish to and delete too. */
export class SharedTopic extends SqliteTopic {
  declare readonly store: SharedStore;
  declare protected readonly logs: SharedPartition[];
  /** The options that this broker has yet to store. */
  #stated: StatedConfig;
  #evicted = false;
  #deletedElsewhere = false;

  constructor(store: SharedStore, name: string, stated: StatedConfig) {
    super(store, name, stated);
    this.#stated = stated;
    if (this.upToDate) this.saved();
  }

  /** Only a topic that is open hears of what others do. */
  get open(): boolean {
    return this.host.mirror.topic(this.name) === this;
  }

  get evicted(): boolean {
    return this.#evicted;
  }

  /** Whether anything in this broker reads it, or waits for it to be read. */
  get wanted(): boolean {
    for (const { hasMembers, watched } of this.subscribers) if (hasMembers || watched) return true;
    return false;
  }

  get standbys(): Standby[] {
    return this.logs.flatMap((log) => log.cursors().filter((cursor) => cursor instanceof Standby));
  }

  protected override createPartition(index: number): SharedPartition {
    return new SharedPartition(this, index);
  }

  partition(index: number): SharedPartition | undefined {
    return this.logs[index];
  }

  // Following the file.

  /** Another broker has made, configured or deleted it. */
  refresh(): void {
    const { name, config, epoch, deleted } = this;
    if (deleted) return;
    const resolved = resolve(this.store, name, this.#stated);
    if (this.stored && resolved.epoch !== epoch) return this.#giveWay();
    if (resolved.epoch === undefined) return;
    // If two brokers start on a topic at once, the first to commit has made it.
    const change = resolved.config.partitions - config.partitions;
    const rerouted = change !== 0 || resolved.conflict ? this.#takePublishes() : [];
    this.adopt(resolved);
    if (resolved.saved) this.saved();
    if (epoch !== this.epoch) this.logs.forEach((log) => log.renewIds());
    if (change !== 0) this.host.mirror.topicResized(this, change);
    this.refreshPartitions();
    this.#resubmit(rerouted);
  }

  /** Reads the partitions of these numbers again, or all. */
  refreshPartitions(numbers?: Iterable<number>): void {
    const { store: { db }, exact, deleted } = this;
    if (deleted) return; // Any rows are of a new topic with its name.
    const sql = "SELECT * FROM partitions WHERE topic = ?";
    const rows = numbers === undefined
      ? db.all<PartitionRow>(sql, exact)
      : [...numbers].flatMap((n) => db.all<PartitionRow>(`${sql} AND number = ?`, exact, n));
    for (const row of rows) (this.logs[row.number] ?? this.openPartition(row.number)).refresh(row);
  }

  /** What is staged goes on to a new topic, since it may have come after the deletion. */
  #giveWay(): void {
    const { scheduled, writer } = this.store;
    const { due = [], staged = [] } = Object.groupBy(
      this.logs.flatMap((log) => log.takeStaged()),
      ({ entry }) => isDue(entry) ? "due" : "staged",
    );
    this.#deletedElsewhere = true;
    this.markDeleted();
    this.host.mirror.topicDeleted(this.name);
    // A due message is either deleted with this topic, or in the new one's schedule, which publishes it.
    for (const publish of due) publish.reject(OVERTAKEN);
    if (staged.length > 0) this.#successor("publish to").#resubmit(staged);
    if (this.host.mirror.closed || !scheduled.insertsFor(this)) return;
    const successor = this.#successor("schedule for");
    scheduled.redirect(this, successor);
    if (!successor.upToDate) writer.add(successor);
  }

  /** Returns the topic that takes over a call that this one was deleted under, or throws. */
  #successor(action: string): SharedTopic {
    if (!this.#deletedElsewhere || this.open) throw topicDeleted(action, this.name);
    return this.host.mirror.open(this.name) as SharedTopic;
  }

  #takePublishes(): PendingPublish[] {
    return this.logs.flatMap((log) => {
      const publishes = log.takeStaged();
      for (let next; (next = log.queue.shift());) publishes.push(next);
      return publishes;
    });
  }

  /** Routes publishes anew, in the order of their calls. */
  #resubmit(publishes: readonly PendingPublish[]): void {
    for (const publish of publishes.toSorted((one, other) => one.serial - other.serial)) {
      try {
        this.prepare(publish.entry);
        const index = this.route(publish.entry.key);
        (this.logs[index] ?? this.openPartition(index)).resubmit(publish);
      } catch (error) {
        publish.reject(error);
      }
    }
  }

  protected override openPartition(index: number): SharedPartition {
    return super.openPartition(index) as SharedPartition;
  }

  /** Another broker has moved a group that was being read here. */
  reconnect(subscriber: Subscriber): void {
    if (this.host.mirror.closed || !this.subscribers.has(subscriber)) return;
    subscriber.moved((successor) => void this.subscribe(successor, "latest", false));
  }

  // What the broker calls.

  /** Until it is stored its epoch is a guess. The commit asks again. */
  override recall(key: string): Receipt | undefined {
    return this.stored ? super.recall(key) : undefined;
  }

  override countWaiting(change: number): void {
    super.countWaiting(change);
    this.store.countWaiting(change);
  }

  protected override connect(subscriber: Subscriber, from: StartPosition, named: boolean): void {
    const { writer, evictions } = this.store;
    if (writer.inCommand) {
      // Others have to get the same partitions, and a deletion has to show.
      if (!this.stored) writer.add(this);
      return super.connect(subscriber, from, named);
    }
    const earlier = evictions.get(this.name);
    const settled = earlier?.epoch === this.epoch ? earlier : undefined;
    this.logs.forEach((log) => log.rejoin(subscriber, settled?.partition(log.index)?.end ?? 0));
  }

  override configure(stated: () => StatedConfig): MaybePromise<void> {
    return this.store.exclusively(() => {
      if (this.deleted) return void this.#successor("create topic").#configure(stated);
      this.#configure(stated);
    });
  }

  #configure(stated: () => StatedConfig): void {
    this.store.feed.tell("topic", this.name);
    super.configure(stated);
  }

  override describe(): TopicState {
    return { ...super.describe(), groups: readersElsewhere(this, this.logs) };
  }

  override forget(): void {
    if (this.deleted) return;
    const { brokers, evictions, writer } = this.store;
    this.#evicted = true;
    evictions.set(this.name, this);
    // Another broker may have it open, and would take this for a deletion.
    const save = () => {
      const unused = brokers.alone && !this.host.mirror.topic(this.name);
      if (!unused || evictions.get(this.name) !== this || !this.#dispensableStill) return;
      this.markDeleted();
      this.deleteRows();
    };
    writer.later(save);
  }

  /** It is read again, since it has heard nothing since it was evicted. */
  get #dispensableStill(): boolean {
    const now = this.store.topic(this.name, { defaults: {}, own: {} });
    return now.epoch === this.epoch && now.dispensable &&
      now.logs.every(({ index, end }) => end === this.logs[index]?.end);
  }

  /** If it fails it is not tried again, since by then others may have put the name to use. */
  override delete(): void {
    this.markDeleted();
    try {
      this.store.writer.commit(() => this.deleteRows());
    } catch (error) {
      this.host.mirror.offer(this.name);
      throw error;
    }
  }

  // Saving.

  override save(): void {
    // One that is no longer open has not heard whether another broker has stored it since.
    if (!this.open) return;
    this.store.feed.tell("topic", this.name);
    super.save();
  }

  override saved(): void {
    super.saved();
    this.#stated = { defaults: {}, own: { clone: this.config.clone } };
  }

  protected override deleteRows(): void {
    this.store.feed.tell("topic", this.name);
    super.deleteRows();
  }
}
