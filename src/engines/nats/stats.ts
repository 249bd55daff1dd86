import type { Subscriber, TopicState } from "../../storage/engine.ts";
import type { OwnConsumer } from "./consumers.ts";
import type { StreamState, TopicStream } from "./stream.ts";

/** Returns a topic's figures for `stats`. */
export async function statsOf(
  stream: TopicStream,
  state: StreamState,
  consumers: readonly OwnConsumer[],
  subscribers: Iterable<Subscriber>,
): Promise<TopicState> {
  const partitions = Array.from({ length: state.limits.partitions }, async (_, index) => {
    // Partitions share the stream's offsets, so an empty one goes on from its end or later.
    const end = await stream.endOf(state, index) ?? state.end;
    return { start: await stream.startOf(state, index) ?? end, end };
  });
  const localGroups = new Set([...subscribers].map(({ group }) => group?.name));
  const lags = new Map<string, number>();
  for (const { kind, name, lag } of consumers) {
    if (kind === "g" && !localGroups.has(name)) lags.set(name, (lags.get(name) ?? 0) + lag);
  }
  return {
    held: state.info.state.messages,
    partitions: await Promise.all(partitions),
    elsewhere: [...lags].map(([name, lag]) => ({ name, lag })),
  };
}
