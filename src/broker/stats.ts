import type { Parts } from "./parts.ts";
import type { Slot } from "./topics.ts";
import type { BrokerStats, TopicStats } from "./types.ts";

export async function collectStats({ store, topics, context }: Parts): Promise<BrokerStats> {
  if (store.refresh) await store.refresh();
  for (const name of store.topicNames?.() ?? []) {
    if (!topics.full && !topics.find(name)) topics.open([topics.get(name, "read stats")]);
  }
  const [deadLetters, ...described] = await Promise.all([
    context.office.count(),
    ...topics.all().map(describe),
  ]);
  return { deadLetters, topics: described };
}

/** On an engine that answers at once, every figure is of the moment of the call. */
async function describe(slot: Slot): Promise<TopicStats> {
  const { topic } = slot;
  const shape = topic.describe();
  const { held, partitions, elsewhere = [] } = shape instanceof Promise ? await shape : shape;
  const idle = { inFlight: 0, acknowledged: 0, retried: 0, deadLettered: 0, skipped: 0 };
  return {
    name: topic.name,
    published: topic.published,
    held,
    waitingPublishers: topic.waiting,
    partitions,
    subscriptions: [
      ...slot.taps.map((tap) => {
        tap.group.interrupt();
        const { name, lag, inFlight, acknowledged, retried, deadLettered, skipped } = tap;
        const members = tap.group.members.size;
        return { name, members, lag, inFlight, acknowledged, retried, deadLettered, skipped };
      }),
      ...elsewhere.map(({ name, lag }) => ({ name, members: 0, lag, ...idle })),
    ],
  };
}
