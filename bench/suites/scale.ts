// What it costs to have ten times as much of something: for each delivery, or in total.

import { Broker, type HandlerOptions, type TopicOptions } from "@sluice/broker";
import { scaled } from "../flags.ts";
import type { Payload, Row } from "../row.ts";
import { atMostTimes, expect, type Job, rate, times } from "../row.ts";

const DELIVERIES = scaled(1_000_000);

interface Shape {
  subscribers?: number;
  topics?: number;
  keys?: number;
  /** Publishes that are made without awaiting, before any is delivered. */
  burst?: number;
  /** Whether half of all messages have one key. */
  hot?: boolean;
  topic?: TopicOptions;
  options?: HandlerOptions;
}

async function nanoseconds(shape: Shape): Promise<number> {
  const { subscribers = 1, topics = 1, keys = 1, burst = 1, options = {} } = shape;
  const copies = options.group ? 1 : subscribers;
  const topicNames = times(topics, (n) => `t${n}`);
  const keyNames = times(keys, String);
  const keyOf = (n: number): number => shape.hot && n % 2 === 0 ? 0 : n % keys;
  const job: Job = (count) => {
    const broker = new Broker<Record<string, Payload>>({
      defaults: { capacity: 1024, ...shape.topic },
    });
    let inOrder = 0;
    for (const topic of topicNames) {
      const newest = times(copies, () => new Int32Array(keys).fill(-1));
      for (let i = 0; i < subscribers; i++) {
        const last = newest[i % copies]!;
        broker.subscribe(topic, ({ payload: { n } }) => {
          if (n > last[keyOf(n)]!) inOrder++;
          last[keyOf(n)] = n;
        }, options);
      }
    }
    return async () => {
      for (let n = 0; n < count; n++) {
        const sent = broker.publish(topicNames[n % topics]!, { n }, { key: keyNames[keyOf(n)] });
        if ((n + 1) % burst !== 0) continue;
        await sent;
        if (burst > 1) await broker.drain();
      }
      await broker.close();
      expect(inOrder, count * copies);
    };
  };
  return 1e9 / copies / await rate(DELIVERIES / copies, job);
}

/** Work whose size is that of the broker, from its creation to its close. */
type Task = (size: number) => Promise<void>;

function patterns(first: "patterns" | "topics", start = "user"): Task {
  return async (size) => {
    const broker = new Broker<Record<string, Payload>>();
    const received = times(size, (): number[] => []);
    const createTopics = async (): Promise<void> => {
      for (let n = 0; n < size; n++) await broker.createTopic(`user.${n}.inbox`, {});
    };
    if (first === "topics") await createTopics();
    for (let n = 0; n < size; n++) {
      broker.subscribe({ match: `${start}.${n}.*` }, ({ payload }) => {
        received[n]!.push(payload.n);
      });
    }
    if (first === "patterns") await createTopics();
    for (let n = 0; n < size; n++) await broker.publish(`user.${n}.inbox`, { n });
    await broker.close();
    received.forEach((numbers, n) => expect(numbers.join(), String(n)));
  };
}

const namedMembers: Task = async (size) => {
  const broker = new Broker<{ t: Payload }>();
  let seen = 0;
  let inOrder = 0;
  const handle = ({ payload }: { payload: Payload }): void => {
    if (payload.n === seen) inOrder++;
    seen++;
  };
  const members = times(size, (n) => broker.subscribe("t", handle, { group: "g", name: `m${n}` }));
  for (let n = 0; n < size; n++) await broker.publish("t", { n });
  await broker.drain();
  for (const member of members) member.unsubscribe();
  await Promise.all(members.map((member) => member.finished));
  await broker.close();
  expect(seen, size);
  expect(inOrder, size);
};

const eviction: Task = async (maxTopics) => {
  const broker = new Broker<Record<string, Payload>>({ maxTopics });
  const count = 3 * maxTopics;
  // Each topic has one message, and there is no order between topics.
  const deliveries = new Uint8Array(count);
  broker.subscribe({ match: "user.*" }, ({ payload }) => {
    deliveries[payload.n]!++;
  });
  for (let n = 0; n < count; n++) await broker.publish(`user.${n}`, { n });
  await broker.close();
  expect(deliveries.every((delivered) => delivered === 1), true);
};

/**
 * Returns the mean time of a task. The small size runs ten times, so that both sizes are timed
 * over as many items, and each pays its share of the collections.
 */
async function milliseconds(task: Task, size: number, small: number): Promise<number> {
  for (let n = 0; n < 5; n++) await task(small);
  const repeats = 10 * small / size;
  const start = performance.now();
  for (let n = 0; n < repeats; n++) await task(size);
  return (performance.now() - start) / repeats;
}

function bothSizes(small: number, trial: (size: number) => Promise<number>): Row["ours"] {
  const sizes = [small * 10, small];
  return Object.fromEntries(
    sizes.map((size) => [`${size.toLocaleString("en")}:`, () => trial(size)]),
  );
}

function row(work: string, small: number, shape: (size: number) => Shape): Row {
  const ours = bothSizes(small, (size) => nanoseconds(shape(size)));
  return { work, unit: "ns", ours, goal: atMostTimes(2), rounds: 3 };
}

function inTotal(work: string, small: number, task: Task): Row {
  const ours = bothSizes(small, (size) => milliseconds(task, size, small));
  return { work, unit: "ms in total", ours, goal: atMostTimes(20) };
}

const UNBOUNDED = { capacity: Infinity };
const BY_KEY = { order: "key" } as const;

export const rows: Row[] = [
  row("Subscribers", 100, (subscribers) => ({ subscribers })),
  row("Topics", 100, (topics) => ({ topics })),
  row("Partitions", 100, (partitions) => ({ keys: 10_000, topic: { partitions } })),
  row("Keys", 1000, (keys) => ({ keys, burst: 10_000, topic: UNBOUNDED, options: BY_KEY })),
  row("Members", 100, (subscribers) => ({
    subscribers,
    keys: 1000,
    options: { group: "g", ...BY_KEY },
  })),
  row("Backlog", 10_000, (burst) => ({ burst, topic: UNBOUNDED })),
  row("Backlog by key, half on one key", 10_000, (burst) => ({
    burst,
    keys: 1000,
    hot: true,
    topic: UNBOUNDED,
    options: BY_KEY,
  })),
  row("Waiting publishers", 10_000, (burst) => ({ burst })),
  inTotal("Patterns, then a topic for each", 300, patterns("patterns")),
  inTotal("Topics, then a pattern for each", 300, patterns("topics")),
  inTotal("The same with a leading wildcard", 300, patterns("topics", "*")),
  inTotal("Named members join and leave", 2000, namedMembers),
  inTotal("Eviction at `maxTopics` under a pattern", 2000, eviction),
];
