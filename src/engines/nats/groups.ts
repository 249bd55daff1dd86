// What the members of a group have agreed on, wherever they run.

import { cannot } from "../../base/check.ts";
import { show } from "../../base/show.ts";
import type { GroupSpec } from "../../storage/engine.ts";
import type { Context } from "./context.ts";
import { tokenOf } from "./format.ts";
import { deleteConsumer } from "./jetstream.ts";
import { listOwnConsumers } from "./purger.ts";
import { TopicStream } from "./stream.ts";

const keyOf = (name: string): string => `group.${tokenOf(name)}`;

export async function topicsOfGroup(
  { records }: Context,
  name: string,
): Promise<string[] | undefined> {
  return (await records.getJson<{ topics: string[] }>(keyOf(name)))?.topics;
}

/** Records a new group, or throws if it is recorded with other topics. */
export async function registerGroup(context: Context, { name, topics }: GroupSpec): Promise<void> {
  const onlyIfNew = { "Nats-Expected-Last-Subject-Sequence": "0" };
  let agreed;
  while (!(agreed = await topicsOfGroup(context, name))) {
    if (await context.records.put(keyOf(name), JSON.stringify({ name, topics }), onlyIfNew)) return;
  }
  if (JSON.stringify(agreed) === JSON.stringify(topics)) return;
  throw new TypeError(
    `${cannot("join", name)}: members of a group must agree on topics, ` +
      `and it reads ${show(agreed.join())}`,
  );
}

export async function deleteGroup(context: Context, name: string): Promise<void> {
  for (const topic of await topicsOfGroup(context, name) ?? []) {
    const stream = new TopicStream(context, topic);
    const own = (await listOwnConsumers(context, stream.name)).filter((consumer) =>
      consumer.kind === "g" && consumer.name === name
    );
    await Promise.all(own.map(({ info }) => deleteConsumer(context.api, stream.name, info.name)));
  }
  await context.records.remove(`attempts.*.${tokenOf(name)}.*`);
  await context.records.remove(keyOf(name));
}

/** Forgets the groups that read nothing but `stream`, which is about to be deleted. */
export async function dropGroupsOf(context: Context, stream: TopicStream): Promise<void> {
  const groups = (await listOwnConsumers(context, stream.name)).filter(({ kind }) => kind === "g");
  for (const name of new Set(groups.map(({ name }) => name))) {
    if ((await topicsOfGroup(context, name))?.length === 1) {
      await context.records.remove(keyOf(name));
    }
  }
  await context.records.remove(`attempts.${stream.token}.>`);
}
