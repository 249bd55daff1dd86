// The cost of a delivery when there is ten times as much of something.

import { Broker, type HandlerOptions, type TopicOptions } from "@sluice/broker";
import type { Payload, Row } from "../row.ts";
import { atMostTimes, expect, type Job, rate, times } from "../row.ts";

const DELIVERIES = 1_000_000;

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
  const [topicNames, keyNames] = [times(topics, (n) => `t${n}`), times(keys, String)];
  const keyOf = (n: number): number => shape.hot ? n % 2 && n % keys : n % keys;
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

function row(work: string, size: number, shape: (size: number) => Shape): Row {
  const trial = (size: number) => [`${size.toLocaleString("en")}:`, () => nanoseconds(shape(size))];
  const ours = Object.fromEntries([trial(size * 10), trial(size)]);
  return { work, unit: "ns", ours, goal: atMostTimes(2), rounds: 3 };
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
];
