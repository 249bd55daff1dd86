// `pause`, `resume` and `seek`.

import type { StartPosition } from "../../storage/engine.ts";
import { noSuchGroup, notInGroup, notPaused } from "../../storage/errors.ts";
import { randomToken } from "../../storage/ids.ts";
import { checkSeek } from "../../storage/start.ts";
import { countBrokers, tellBrokers } from "./brokers.ts";
import { mapFew } from "./consumers.ts";
import type { NatsContext } from "./context.ts";
import { changeGroup } from "./groups.ts";
import { startsOf } from "./subscribe.ts";
import { NatsTopic } from "./topic.ts";

export async function setPaused(
  context: NatsContext,
  group: string,
  paused: boolean,
): Promise<void> {
  await changeGroup(context, group, ({ topics }) => {
    if (topics.length === 0) throw noSuchGroup(paused ? "pause group" : "resume group", group);
    return { paused };
  });
  await tellBrokers(context, group);
}

export async function seek(
  context: NatsContext,
  group: string,
  from: StartPosition,
  only: string | undefined,
): Promise<void> {
  const action = "seek group";
  await changeGroup(context, group, async ({ topics: names, paused, seeks }) => {
    if (names.length === 0) throw noSuchGroup(action, group);
    if (only !== undefined && !names.includes(only)) throw notInGroup(group, only);
    if (!paused && await countBrokers(context, group) > 0) throw notPaused(group);
    const topics = await storedTopics(context, only === undefined ? names : [only]);
    checkSeek(group, topics, from);
    const moving = await mapFew(topics, async (topic) => {
      const { offsets } = await startsOf(topic, from, false);
      return { topic: topic.name, epoch: topic.state!.epoch, offsets };
    });
    const token = randomToken();
    return {
      moving,
      seeks: [...new Map([...seeks, ...topics.map(({ name }) => [name, token] as const)])],
    };
  });
  await context.memberships.get(group)?.attach();
}

/** Handles on those of the topics that have a stream. It makes none, and applies no options. */
export async function storedTopics(
  context: NatsContext,
  names: readonly string[],
): Promise<NatsTopic[]> {
  const open = new Map([...context.topics].map((topic) => [topic.name, topic]));
  const topics = await mapFew(names, async (name) => {
    const topic = open.get(name) ?? new NatsTopic(context, name, { defaults: {}, own: {} });
    if (!open.has(name)) topic.purger.stop(); // It sweeps only when asked to.
    return await topic.refresh() ? [topic] : [];
  });
  return topics.flat();
}
