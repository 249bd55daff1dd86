import type { Parts } from "./parts.ts";
import { assignmentsOf, type TopicHandle } from "./topics.ts";
import type { BrokerStats, TopicStats } from "./types.ts";

/** Opens the stored topics, as far as `maxTopics` allows, since only an open one has figures. */
export async function collectStats({ store, topics, context }: Parts): Promise<BrokerStats> {
  if (store.shared) await store.shared.refresh();
  for (const name of store.topicNames(">")) {
    if (!topics.full && !topics.find(name)) topics.open([topics.get(name, "read stats")]);
  }
  const [deadLetters, ...described] = await Promise.all([
    context.deadLetters.count(),
    ...topics.all().map(describe),
  ]);
  return { deadLetters, topics: described };
}

/** On an engine that answers at once, every figure is of the moment of the call. */
async function describe(handle: TopicHandle): Promise<TopicStats> {
  const { topic } = handle;
  const state = topic.describe();
  const { held, partitions, elsewhere = [] } = state instanceof Promise ? await state : state;
  const idle = { inFlight: 0, acknowledged: 0, retried: 0, deadLettered: 0, skipped: 0 };
  return {
    name: topic.name,
    published: topic.published,
    held,
    waitingPublishers: topic.waiting,
    partitions,
    subscriptions: [
      ...assignmentsOf(handle).map(({ stats }) => stats),
      ...elsewhere.map(({ name, lag }) => ({ name, members: 0, lag, ...idle })),
    ],
  };
}
