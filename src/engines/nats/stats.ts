import type { Backlog, GroupState, OwnLag, TopicState } from "../../storage/engine.ts";
import { countBrokers } from "./brokers.ts";
import { listOwnConsumers, mapFew, type OwnConsumer } from "./consumers.ts";
import { metadataOf } from "./format.ts";
import { readGroup } from "./groups.ts";
import { floorOf, lagOf } from "./jetstream.ts";
import type { StreamState } from "./stream.ts";
import type { NatsTopic } from "./topic.ts";

/** Returns a topic's figures for `stats`. */
export async function statsOf(
  topic: NatsTopic,
  state: StreamState,
  consumers: readonly OwnConsumer[],
): Promise<TopicState> {
  const { stream } = topic;
  const spans = Array.from({ length: state.limits.partitions }, async (_, index) => {
    // Partitions share the stream's offsets, so an empty one goes on from its end or later.
    const end = await stream.endOf(state, index) ?? state.end;
    return { start: await stream.startOf(state, index) ?? end, end };
  });
  const [partitions, scheduled, groups] = await Promise.all([
    Promise.all(spans),
    topic.context.scheduled.timers.count(stream.token),
    mapFew(byGroup(consumers), ([name, consumers]) => groupStateOf(topic, name, consumers)),
  ]);
  return { held: state.info.state.messages, scheduled, partitions, groups };
}

/** Unlike `stats`, it only reads, and waits for no call on the topic. */
export async function backlogsOf(topic: NatsTopic): Promise<(Backlog | OwnLag)[]> {
  if (topic.provisional) return [];
  const all = await listOwnConsumers(topic.context.api, topic.stream);
  const lags = new Map(all.map(({ info, lag }) => [info.name, lag]));
  const cursors = topic.partitions.flatMap(({ cursors }) => [...cursors]);
  const own = [...Map.groupBy(cursors, ({ subscriber }) => subscriber)]
    .filter(([{ group }]) => !group)
    .map(([subscriber, cursors]) => {
      const lag = cursors.reduce((sum, { consumer }) => sum + (lags.get(consumer) ?? 0), 0);
      return { subscriber, lag };
    });
  const groups = await mapFew(byGroup(all), async ([subscription, consumers]) => {
    return { topic: topic.name, subscription, ...await figuresOf(topic, consumers) };
  });
  return [...own, ...groups];
}

function byGroup(consumers: readonly OwnConsumer[]): [string, OwnConsumer[]][] {
  return [...Map.groupBy(consumers.filter(({ kind }) => kind === "g"), ({ name }) => name)];
}

async function figuresOf(
  topic: NatsTopic,
  consumers: OwnConsumer[],
): Promise<Pick<GroupState, "lag" | "oldestAt">> {
  const oldest = Math.min(...await mapFew(consumers, (consumer) => oldestAtOf(topic, consumer)));
  const lag = consumers.reduce((sum, { lag }) => sum + lag, 0);
  return { lag, oldestAt: oldest === Infinity ? null : oldest };
}

async function groupStateOf(
  topic: NatsTopic,
  name: string,
  consumers: OwnConsumer[],
): Promise<GroupState> {
  const { context } = topic;
  const [record, answered, figures] = await Promise.all([
    readGroup(context, name),
    countBrokers(context, name).catch(() => 0), // This user may not be allowed to ask.
    figuresOf(topic, consumers),
  ]);
  // An older release does not make itself known, but its pulls show.
  const pulled = !context.memberships.has(name) &&
    consumers.some(({ info }) => info.num_waiting > 0);
  const paused = record?.paused ?? false;
  return { name, ...figures, paused, brokers: answered || Number(pulled) };
}

async function oldestAtOf(
  { stream, partitions }: NatsTopic,
  { name, partition, info, waiting }: OwnConsumer,
): Promise<number> {
  const messages = lagOf(info) > 0 ? [await stream.read(floorOf(info), partition)] : [];
  if (waiting > 0) {
    const root = stream.waiting.rootOf(name, partitions[partition]!);
    const { offsets: [oldest] } = await stream.waiting.offsets(root);
    if (oldest !== undefined) messages.push(await stream.waiting.read(root, oldest));
  }
  return Math.min(...messages.map((m) => m ? metadataOf(m, m).timestamp : Infinity));
}
