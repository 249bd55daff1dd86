// A stream refuses messages once a partition is full, and never discards any by itself. So every
// broker that uses a topic purges what is both settled by all and past its retention, and learns
// by the same look how much room there is.
//
// A purge stops at the end that was read before the consumers were listed, so it cannot take
// anything that was published after a new subscription became ready.

import type { Cancel } from "../../base/queue.ts";
import type { Blocker } from "../../storage/engine.ts";
import { startRealTimer } from "./clock.ts";
import type { Context } from "./context.ts";
import { type ConsumerInfo, floorOf, lagOf, listConsumers } from "./jetstream.ts";
import type { Partition } from "./partition.ts";
import type { StreamState } from "./stream.ts";
import type { NatsTopic } from "./topic.ts";

/** How soon to look again while publishers wait: sooner at first. */
const [MIN_DELAY_MS, MAX_DELAY_MS] = [2, 200];
/** How soon to look after there was traffic. */
const TIDY_MS = 1000;

/** One of our consumers, as the server has listed it. */
export interface OwnConsumer {
  readonly kind: string;
  readonly partition: number;
  /** The name of its group or subscription. */
  readonly name: string;
  readonly info: ConsumerInfo;
}

export async function listOwnConsumers({ api }: Context, stream: string): Promise<OwnConsumer[]> {
  return (await listConsumers(api, stream)).flatMap((info) => {
    const [, kind, partition] = /^([gsk])_.+_(\d+)$/.exec(info.name) ?? [];
    const { description } = info.config;
    if (!kind || !description?.startsWith('"')) return [];
    return { kind, partition: Number(partition), name: JSON.parse(description), info };
  });
}

export class Purger {
  readonly #context: Context;
  readonly #topic: NatsTopic;
  #current: Promise<unknown> | undefined;
  #next: Promise<OwnConsumer[]> | undefined;
  #timer: Cancel | undefined;
  #planned = false;
  #delay = MIN_DELAY_MS;
  stopped = false;

  constructor(context: Context, topic: NatsTopic) {
    this.#context = context;
    this.#topic = topic;
  }

  /** A sweep that begins after this call. Returns the consumers that it found. */
  sweep(): Promise<OwnConsumer[]> {
    return this.#next ??= Promise.resolve(this.#current).then(() => {
      this.#next = undefined;
      this.#timer?.cancel();
      this.#planned = false;
      const sweep = this.#sweep();
      this.#current = sweep.then(() => this.#after(), (error) => this.#failed(error));
      return sweep;
    });
  }

  /** Room is wanted, or may have been made. */
  sweepNow(): void {
    this.#delay = MIN_DELAY_MS;
    if (!this.stopped && !this.#next) this.#context.scheduler.run(this.sweep().catch(() => {}));
  }

  /** Publishers are getting through, so the next look should not be long in coming. */
  resetBackoff(): void {
    this.#delay = MIN_DELAY_MS;
  }

  /** There has been traffic. */
  sweepLater(): void {
    if (!this.#planned) this.#plan(TIDY_MS);
  }

  stop(): void {
    this.stopped = true;
    this.#timer?.cancel();
  }

  #plan(delay: number): void {
    if (this.stopped || this.#next) return;
    this.#timer?.cancel();
    this.#planned = true;
    const sweep = () => this.#context.scheduler.run(this.sweep().catch(() => {}));
    this.#timer = startRealTimer(delay, sweep);
  }

  #after(): void {
    if (this.#topic.partitions.some(({ queue }) => queue.size > 0)) {
      this.#plan(this.#delay);
      this.#delay = Math.min(this.#delay * 2, MAX_DELAY_MS);
    }
    this.#topic.changed();
  }

  /** Publishers cannot be left to wait for room that no one is able to look for. */
  #failed(error: Error): void {
    for (const { queue } of this.#topic.partitions) queue.rejectAll(() => error);
    this.#topic.changed();
  }

  async #sweep(): Promise<OwnConsumer[]> {
    const { stream, partitions } = this.#topic;
    const before = partitions.map(({ finished, releases, impatient }) => ({
      finished,
      releases,
      asked: impatient.length,
    }));
    await Promise.all([
      this.#context.scheduler.latest(`leave ${stream.name}`),
      ...partitions.flatMap(({ cursors }) => [...cursors].map((cursor) => cursor.sync())),
    ]);
    const state = await this.#topic.refresh();
    if (state === undefined || partitions !== this.#topic.partitions) return [];
    const consumers = await listOwnConsumers(this.#context, stream.name);
    const byPartition = Map.groupBy(consumers, ({ partition }) => partition);
    const limit = state.limits.capacity + state.limits.retainMessages;
    await Promise.all(partitions.map(async (partition, index) => {
      const own = byPartition.get(index) ?? [];
      const cursors = new Map([...partition.cursors].map((cursor) => [cursor.consumer, cursor]));
      for (const { info } of own) cursors.get(info.name)?.observe(info);
      const held = state.held(index) - await this.#purge(state, partition, own);
      const { finished, releases, asked } = before[index]!;
      partition.room = limit - held - (partition.admitted - finished);
      partition.full = false;
      partition.followed = own.length > 0;
      partition.looks++;
      const blockers = own.filter(({ kind, info }) => kind !== "k" && lagOf(info) >= limit)
        .map(({ name, info }) => cursors.get(info.name)?.subscriber ?? this.#remoteBlocker(name));
      if (blockers.length > 0) partition.block(blockers, releases === partition.releases, asked);
      else this.#topic.producer.admit(partition);
    }));
    return consumers;
  }

  async #purge(
    state: StreamState,
    partition: Partition,
    consumers: OwnConsumer[],
  ): Promise<number> {
    const { stream } = this.#topic;
    // Never by a consumer's lag: on a replica that is behind, it is 0 with messages unread.
    const floor = consumers.reduce((floor, { info }) => Math.min(floor, floorOf(info)), state.end);
    if (state.held(partition.index) === 0 || floor <= partition.purged) return 0;
    const offset = Math.min(floor, await stream.historyStart(state, partition.index));
    // This also keeps out a limit of 1, which the server takes for none.
    if (offset <= Math.max(partition.purged, state.start)) return 0;
    const count = await stream.purge(partition.index, offset);
    partition.purged = offset;
    return count;
  }

  #remoteBlocker(name: string): Blocker {
    const diagnose = () => "it is in another broker, or is a group without members";
    return { name, topic: this.#topic, diagnose };
  }
}
