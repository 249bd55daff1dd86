// A stream refuses messages once a partition is full, and never discards any by itself. So every
// broker that uses a topic sweeps it: it purges what all consumers have settled and retention does
// not keep, and learns how much room there is.
//
// A purge stops at the end that was read before the consumers were listed, so it cannot take
// anything that was published after a new subscription became ready.

import type { Cancel } from "../../base/queue.ts";
import type { Blocker } from "../../storage/engine.ts";
import { startRealTimer } from "./clock.ts";
import { listOwnConsumers, type OwnConsumer } from "./format.ts";
import { floorOf, lagOf } from "./jetstream.ts";
import type { Partition } from "./partition.ts";
import type { StreamState } from "./stream.ts";
import type { NatsTopic } from "./topic.ts";

/** While publishers wait, the delay between sweeps doubles, within these bounds. */
const MIN_BACKOFF_MS = 2;
const MAX_BACKOFF_MS = 200;
/** The delay from a publish or an ack to the next sweep, if no publisher waits. */
const ROUTINE_DELAY_MS = 1000;

export class Purger {
  readonly #topic: NatsTopic;
  /** The sweep that began last, and the one that waits for it to end. */
  #current: Promise<unknown> | undefined;
  #next: Promise<OwnConsumer[]> | undefined;
  #timer: Cancel | undefined;
  #scheduled = false;
  #backoff = MIN_BACKOFF_MS;
  #stopped = false;

  constructor(topic: NatsTopic) {
    this.#topic = topic;
  }

  /** Resolves after a sweep that begins after this call, with the consumers that it found. */
  sweep(): Promise<OwnConsumer[]> {
    this.#next ??= Promise.resolve(this.#current).then(() => {
      this.#next = undefined;
      this.#timer?.cancel();
      this.#scheduled = false;
      const sweep = this.#sweep();
      this.#current = sweep.then(() => this.#succeeded(), (error) => this.#failed(error));
      return sweep;
    });
    return this.#next;
  }

  /** Sweeps as soon as it can, because room is wanted or may have been made. */
  sweepNow(): void {
    this.resetBackoff();
    if (!this.#stopped && !this.#next) this.#sweepInBackground();
  }

  /** Makes sure that a sweep follows, because a message was published or settled. */
  sweepLater(): void {
    if (!this.#scheduled) this.#schedule(ROUTINE_DELAY_MS);
  }

  /** Publishers are getting through, so the next sweep should come quickly. */
  resetBackoff(): void {
    this.#backoff = MIN_BACKOFF_MS;
  }

  /** Starts no more sweeps by itself. */
  stop(): void {
    this.#stopped = true;
    this.#timer?.cancel();
  }

  #sweepInBackground(): void {
    this.#topic.context.scheduler.run(this.sweep().catch(() => {}));
  }

  #schedule(delay: number): void {
    if (this.#stopped || this.#next) return;
    this.#timer?.cancel();
    this.#scheduled = true;
    this.#timer = startRealTimer(delay, () => this.#sweepInBackground());
  }

  #succeeded(): void {
    if (this.#topic.partitions.some(({ queue }) => queue.size > 0)) {
      this.#schedule(this.#backoff);
      this.#backoff = Math.min(this.#backoff * 2, MAX_BACKOFF_MS);
    }
    this.#topic.changed();
  }

  /** Only a sweep can find room for the publishes that wait, so they fail with it. */
  #failed(error: Error): void {
    for (const { queue } of this.#topic.partitions) queue.rejectAll(() => error);
    this.#topic.changed();
  }

  async #sweep(): Promise<OwnConsumer[]> {
    const { context, stream, partitions, producer } = this.#topic;
    const snapshots = partitions.map((partition) => partition.snapshot());
    // First the server has to learn of this broker's deleted consumers and acks.
    await Promise.all([
      context.scheduler.latest(`consumers ${stream.name}`),
      ...partitions.flatMap(({ cursors }) => [...cursors].map((cursor) => cursor.flushAcks())),
    ]);
    const state = await this.#topic.refresh();
    if (state === undefined || partitions !== this.#topic.partitions) return [];
    const all = await listOwnConsumers(context.api, stream.name);
    const byPartition = Map.groupBy(all, ({ partition }) => partition);
    const limit = state.limits.capacity + state.limits.retainMessages;
    await Promise.all(partitions.map(async (partition, index) => {
      const consumers = byPartition.get(index) ?? [];
      const cursors = new Map([...partition.cursors].map((cursor) => [cursor.consumer, cursor]));
      for (const { info } of consumers) cursors.get(info.name)?.update(info);
      const held = state.held(index) - await this.#purge(state, partition, consumers);
      partition.swept(snapshots[index]!, limit - held, consumers.length > 0);
      // A subscription that skips, of kind "k", holds no publisher back.
      const blockers = consumers
        .filter(({ kind, info }) => kind !== "k" && lagOf(info) >= limit)
        .map(({ name, info }) => cursors.get(info.name)?.subscriber ?? this.#remoteBlocker(name));
      if (blockers.length > 0) partition.block(snapshots[index]!, blockers);
      else producer.admit(partition);
    }));
    return all;
  }

  /** Returns how many messages it removed. */
  async #purge(
    state: StreamState,
    partition: Partition,
    consumers: OwnConsumer[],
  ): Promise<number> {
    const { stream } = this.#topic;
    // A consumer's lag would not do: on a replica that is behind, it is 0 with messages unread.
    const floor = consumers.reduce((floor, { info }) => Math.min(floor, floorOf(info)), state.end);
    if (state.held(partition.index) === 0 || floor <= partition.purgedUpTo) return 0;
    const offset = Math.min(floor, await stream.historyStart(state, partition.index));
    // This also rules out a purge up to sequence 1, which the server takes to mean everything.
    if (offset <= Math.max(partition.purgedUpTo, state.start)) return 0;
    const count = await stream.purge(partition.index, offset);
    partition.purged(offset);
    return count;
  }

  #remoteBlocker(name: string): Blocker {
    const diagnose = () => "it is in another broker, or is a group without members";
    return { name, topic: this.#topic, diagnose };
  }
}
