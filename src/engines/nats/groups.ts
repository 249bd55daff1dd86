// The record of which topics a group reads, on which its members in all brokers have to agree.

import { cannot } from "../../base/check.ts";
import { show } from "../../base/show.ts";
import type { GroupSpec } from "../../storage/engine.ts";
import type { NatsContext } from "./context.ts";
import { listOwnConsumers, tokenOf } from "./format.ts";
import { deleteConsumer } from "./jetstream.ts";
import { TopicStream } from "./stream.ts";

const keyOf = (name: string): string => `group.${tokenOf(name)}`;

async function topicsOfGroup(
  { records }: NatsContext,
  name: string,
): Promise<string[] | undefined> {
  return (await records.getJson<{ topics: string[] }>(keyOf(name)))?.topics;
}

/** Records a new group, or throws if it is recorded with other topics. */
export async function registerGroup(
  context: NatsContext,
  { name, topics }: GroupSpec,
): Promise<void> {
  const onlyIfNew = { "Nats-Expected-Last-Subject-Sequence": "0" };
  let agreed = await topicsOfGroup(context, name);
  while (!agreed) {
    if (await context.records.put(keyOf(name), JSON.stringify({ name, topics }), onlyIfNew)) return;
    agreed = await topicsOfGroup(context, name); // Another broker was first.
  }
  if (JSON.stringify(agreed) === JSON.stringify(topics)) return;
  throw new TypeError(
    `${cannot("join", name)}: members of a group must agree on topics, ` +
      `and it reads ${show(agreed.join())}`,
  );
}

export async function deleteGroup(context: NatsContext, name: string): Promise<void> {
  for (const topic of await topicsOfGroup(context, name) ?? []) {
    const stream = new TopicStream(context, topic);
    const consumers = await listOwnConsumers(context.api, stream.name);
    const own = consumers.filter((consumer) => consumer.kind === "g" && consumer.name === name);
    await Promise.all(own.map(({ info }) => deleteConsumer(context.api, stream.name, info.name)));
  }
  await context.records.remove(`attempts.*.${tokenOf(name)}.*`);
  await context.records.remove(keyOf(name));
}

/** Forgets the groups that read nothing but `stream`, which is about to be deleted. */
export async function dropGroupsOf(context: NatsContext, stream: TopicStream): Promise<void> {
  const consumers = await listOwnConsumers(context.api, stream.name);
  const groups = consumers.filter(({ kind }) => kind === "g").map(({ name }) => name);
  for (const name of new Set(groups)) {
    const topics = await topicsOfGroup(context, name);
    if (topics?.length === 1) await context.records.remove(keyOf(name));
  }
  await context.records.remove(`attempts.${stream.token}.>`);
}
