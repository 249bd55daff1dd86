// A stream refuses messages once a partition is full, and never discards any by itself. So every
// broker that uses a topic sweeps it: it purges what all consumers have settled and retention does
// not keep, and learns how much room there is.
//
// A purge stops at the end that was read before the consumers were listed, so it cannot take
// anything that was published after a new subscription became ready.
//
// Unless room is wanted or someone is looking, a message stays for a while after it is settled. A
// server that restarts knows the ids only of the messages that it still has, and needs them to tell
// that a publish is a repeat.

import type { Cancel } from "../../base/queue.ts";
import type { Blocker } from "../../storage/engine.ts";
import { PAUSED } from "../../storage/errors.ts";
import { realNow, startBackgroundTimer, startRealTimer } from "../clock/clock.ts";
import { type OwnConsumer, toOwnConsumers } from "./consumers.ts";
import { RETRY_FOR_MS, Unanswered } from "./errors.ts";
import { attemptsKey } from "./format.ts";
import { readGroup } from "./groups.ts";
import type { PartitionRecord } from "./lease.ts";
import { floorOf, lagOf, listConsumers } from "./jetstream.ts";
import type { Partition } from "./partition.ts";
import { Leftovers } from "./schedule/leftovers.ts";
import { deliversUnreplicated, type StreamState } from "./stream.ts";
import type { NatsTopic } from "./topic.ts";

/** While publishers wait, the delay between sweeps doubles, within these bounds. */
const MIN_BACKOFF_MS = 2;
const MAX_BACKOFF_MS = 200;
/** The delay from a publish or an ack to the next sweep, if no publisher waits. */
const ROUTINE_DELAY_MS = 1000;
/** How long such a sweep leaves a message that is settled, in a stream of up to this size. */
const GRACE_MS = 40_000;
const GRACE_BYTES = 2 ** 18;

/** A consumer's lag would not do: on a replica that is behind, it is 0 with messages unread. */
function floorOfAll(consumers: OwnConsumer[] | undefined, end: number): number {
  return consumers?.reduce((floor, { info }) => Math.min(floor, floorOf(info)), end) ?? end;
}

export class Purger {
  readonly #topic: NatsTopic;
  readonly #leftovers: Leftovers;
  /** The sweep that began last, and the one that waits for it to end. */
  #current: Promise<unknown> | undefined;
  #next: Promise<OwnConsumer[]> | undefined;
  #timer: Cancel | undefined;
  #scheduled = false;
  #sweeping = false;
  #backoff = MIN_BACKOFF_MS;
  #stopped = false;
  /** Whether the next sweep purges all that it can. */
  #thorough = false;
  /** For each partition, the offset before which all has been settled for `GRACE_MS`. */
  #pastGrace: readonly number[] = [];
  #graceTimer: Cancel | undefined;
  /** Since when every list of consumers has been too short. */
  #shortSince: number | undefined;
  /** For each consumer and floor that seems stuck, when to mend it. */
  #mendAt = new Map<string, number>();
  /** The groups that were paused when they last held publishers back. */
  readonly #paused = new Set<string>();

  constructor(topic: NatsTopic) {
    this.#topic = topic;
    this.#leftovers = new Leftovers(topic);
  }

  /** Resolves after a sweep that begins after this call, with the consumers that it found. */
  sweep(thorough = true): Promise<OwnConsumer[]> {
    this.#thorough ||= thorough;
    this.#next ??= Promise.resolve(this.#current).then(() => {
      this.#next = undefined;
      this.#timer?.cancel();
      this.#scheduled = false;
      this.#sweeping = true;
      const sweep = this.#sweep(this.#thorough);
      this.#thorough = false;
      this.#current = sweep.then(() => this.#succeeded(), (error) => this.#failed(error));
      return sweep;
    });
    return this.#next;
  }

  /** Sweeps as soon as it can, because room is wanted or may have been made. */
  sweepNow(): void {
    this.resetBackoff();
    if (this.#next) this.#thorough = true;
    else if (!this.#stopped) this.#sweepInBackground(true);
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
    this.#graceTimer?.cancel();
  }

  /** Stops after the sweep that it owes, since no broker may ever use the topic again. */
  finish(): void {
    if (this.#scheduled || this.#graceTimer || this.#sweeping || this.#next) this.sweepNow();
    this.stop();
  }

  get #wantsRoom(): boolean {
    return this.#topic.partitions.some(({ queue }) => queue.size > 0);
  }

  /** An outage is left for the calls that it fails to report. */
  #sweepInBackground(thorough: boolean): void {
    const sweep = this.sweep(thorough).catch((error) => {
      if (!(error instanceof Unanswered)) throw error;
    });
    this.#topic.context.scheduler.run(sweep);
  }

  #schedule(delay: number): void {
    if (this.#stopped || this.#next) return;
    this.#timer?.cancel();
    this.#scheduled = true;
    this.#timer = startRealTimer(delay, () => this.#sweepInBackground(this.#wantsRoom));
  }

  #succeeded(): void {
    this.#sweeping = false;
    if (this.#wantsRoom) {
      this.#schedule(this.#backoff);
      this.#backoff = Math.min(this.#backoff * 2, MAX_BACKOFF_MS);
    }
    this.#topic.changed();
  }

  /** Only a sweep can find room for the publishes that wait, so they fail with it. */
  #failed(error: Error): void {
    this.#sweeping = false;
    this.#shortSince = undefined;
    if (this.#wantsRoom) this.#topic.calls.giveUp(error);
    for (const { queue } of this.#topic.partitions) queue.rejectAll(() => error);
    this.#topic.changed();
  }

  async #sweep(thorough: boolean): Promise<OwnConsumer[]> {
    const { context, stream, partitions, producer } = this.#topic;
    const snapshots = partitions.map((partition) => partition.snapshot());
    // First the server has to learn of this broker's deleted consumers and acks.
    await Promise.all([
      context.scheduler.latest(`consumers ${stream.name}`),
      ...partitions.flatMap(({ cursors }) => [...cursors].map((cursor) => cursor.flushAcks())),
      // A publish that may not wait is not refused if it is a repeat.
      snapshots.some(({ impatient }) => impatient > 0) && this.#topic.keys.flushing(),
    ]);
    const state = await this.#topic.refresh();
    if (state === undefined || partitions !== this.#topic.partitions) return [];
    const listed = await listConsumers(context.api, stream.name);
    const all = await toOwnConsumers(context.api, stream, listed);
    this.#topic.answered();
    const end = this.#isComplete(listed.length, state) ? state.end : 0;
    thorough ||= state.info.state.bytes > GRACE_BYTES;
    const byPartition = Map.groupBy(all, ({ partition }) => partition);
    const { capacity, retainMessages } = state.limits;
    const limit = capacity + retainMessages;
    const floors = partitions.map(({ index }) => floorOfAll(byPartition.get(index), end));
    // Asked for at most once, and only if there is something to purge.
    let claimed: Promise<number> | undefined;
    const unclaimed = () => claimed ??= this.#leftovers.purgeLimit();
    await Promise.all(partitions.map(async (partition, index) => {
      const consumers = byPartition.get(index) ?? [];
      const cursors = new Map([...partition.cursors].map((cursor) => [cursor.consumer, cursor]));
      for (const { info, waiting } of consumers) cursors.get(info.name)?.update(info, waiting);
      const floor = floors[index]!;
      let held = state.held(index);
      const purgeable = thorough || held > limit - capacity / 2
        ? floor
        : this.#pastGrace[index] ?? 0;
      if (purgeable < floor && held > 0 && floor > partition.purgedUpTo) this.#startGrace(floors);
      held -= await this.#purge(state, partition, Math.min(floor, purgeable), consumers, unclaimed);
      // A job that has left the stream to wait still takes a place.
      const taken = consumers.reduce((most, c) => Math.max(most, c.waiting ? c.lag : 0), held);
      partition.swept(snapshots[index]!, limit - taken, consumers.length > 0);
      // A subscription that skips, of kind "k", holds no publisher back. A group without order may
      // do so with little lag, if it has lost the member that had its oldest message.
      const blockers = consumers
        .filter(({ kind, info, lag, unordered }) =>
          kind !== "k" && (lag >= limit || (unordered && held >= limit && floorOf(info) === floor))
        )
        .map(({ name, info }) => cursors.get(info.name)?.subscriber ?? this.#remoteBlocker(name));
      if (blockers.length > 0) partition.block(snapshots[index]!, blockers);
      else producer.admit(partition);
    }));
    if (deliversUnreplicated(state)) await this.#mendFloors(all);
    return all;
  }

  /**
   * After an election on an older cluster, a consumer's stored state can miss an ack that its leader
   * has taken. The floor then stays there, and the partition fills up for good. Any purge mends that,
   * but a sweep purges only when the floor has moved. A floor that is behind for just a moment is
   * waiting for its replicas, so the first mend is delayed. Further ones are far apart, since each
   * purge holds up a message that is waiting to be delivered again.
   */
  async #mendFloors(consumers: OwnConsumer[]): Promise<void> {
    const now = realNow();
    const before = this.#mendAt;
    this.#mendAt = new Map();
    for (const { info, partition } of consumers) {
      if (lagOf(info) > 0 || floorOf(info) >= info.delivered.stream_seq) continue;
      const key = `${info.name} ${floorOf(info)}`;
      const due = before.get(key) ?? now + ROUTINE_DELAY_MS;
      this.#mendAt.set(key, now < due ? due : now + RETRY_FOR_MS);
      if (now >= due) await this.#topic.stream.purgeNothing(partition);
      this.sweepLater();
    }
  }

  /**
   * Whether a list of `count` consumers is safe to purge from. A node that has lost the lead of a
   * cluster may leave out a new one. If lists stay short, it is the stream's own count that is stale.
   */
  #isComplete(count: number, { info }: StreamState): boolean {
    const short = info.cluster?.name !== undefined && count < info.state.consumer_count;
    this.#shortSince = short ? this.#shortSince ?? realNow() : undefined;
    if (!short || realNow() - this.#shortSince! > RETRY_FOR_MS) return true;
    this.sweepLater();
    return false;
  }

  #startGrace(floors: readonly number[]): void {
    if (this.#stopped) return;
    this.#graceTimer ??= startBackgroundTimer(GRACE_MS, () => {
      this.#pastGrace = floors;
      this.#graceTimer = undefined;
      this.sweepLater();
    });
  }

  /** Removes what comes before `floor` and is not history. Returns how many messages that was. */
  async #purge(
    state: StreamState,
    partition: Partition,
    floor: number,
    consumers: OwnConsumer[],
    unclaimed: () => Promise<number>,
  ): Promise<number> {
    const { stream } = this.#topic;
    if (state.held(partition.index) === 0 || floor <= partition.purgedUpTo) return 0;
    const start = Math.max(partition.purgedUpTo, state.start);
    const wanted = Math.min(floor, await stream.historyStart(state, partition.index));
    if (wanted <= start) return 0;
    const offset = Math.min(wanted, await unclaimed());
    if (offset < wanted) this.sweepLater();
    if (offset <= start) return 0;
    // A purge makes the server forget that a message is to be delivered again, until its ack wait
    // is over. So while one waits for a member, only a publisher in need is reason to purge.
    if (partition.queue.size === 0 && await this.#hasHandedBack(consumers)) return 0;
    const count = await stream.purge(partition.index, offset);
    partition.purged(offset);
    return count;
  }

  async #hasHandedBack(consumers: OwnConsumer[]): Promise<boolean> {
    const { context: { records }, stream } = this.#topic;
    const handedBack = consumers.map(async ({ kind, unordered, name, partition, info }) => {
      if (kind !== "g" || unordered || info.num_ack_pending === 0 || info.num_waiting > 0) return;
      const key = attemptsKey(stream.token, name, partition);
      const record = await records.getJson<PartitionRecord>(key);
      return record?.handedBack === info.delivered.consumer_seq;
    });
    return (await Promise.all(handedBack)).includes(true);
  }

  #remoteBlocker(name: string): Blocker {
    const { context } = this.#topic;
    // The answer comes long before a stall does.
    if (this.#wantsRoom) {
      readGroup(context, name).then((group) => {
        if (group?.paused) this.#paused.add(name);
        else this.#paused.delete(name);
      }, () => {});
    }
    const diagnose = () =>
      this.#paused.has(name) ? PAUSED : "it is in another broker, or is a group without members";
    return { name, topic: this.#topic, diagnose };
  }
}
