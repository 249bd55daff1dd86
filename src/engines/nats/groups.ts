// What the members of a group have agreed on, wherever they run.

import { cannot } from "../../base/check.ts";
import { show } from "../../base/show.ts";
import type { GroupSpec } from "../../storage/engine.ts";
import { tokenOf } from "./format.ts";
import { listHolders } from "./purger.ts";
import type { Shared } from "./shared.ts";
import { TopicStream } from "./stream.ts";
import { deleteConsumer } from "./streams.ts";

const keyOf = (name: string): string => `group.${tokenOf(name)}`;

export async function topicsOfGroup(
  { records }: Shared,
  name: string,
): Promise<string[] | undefined> {
  return (await records.getJson<{ topics: string[] }>(keyOf(name)))?.topics;
}

/** Records a new group, or throws if it is recorded with other topics. */
export async function registerGroup(shared: Shared, { name, topics }: GroupSpec): Promise<void> {
  const onlyIfNew = { "Nats-Expected-Last-Subject-Sequence": "0" };
  let agreed;
  while (!(agreed = await topicsOfGroup(shared, name))) {
    if (await shared.records.put(keyOf(name), JSON.stringify({ name, topics }), onlyIfNew)) return;
  }
  if (JSON.stringify(agreed) === JSON.stringify(topics)) return;
  throw new TypeError(
    `${cannot("join", name)}: members of a group must agree on topics, ` +
      `and it reads ${show(agreed.join())}`,
  );
}

export async function deleteGroup(shared: Shared, name: string): Promise<void> {
  for (const topic of await topicsOfGroup(shared, name) ?? []) {
    const stream = new TopicStream(shared, topic);
    const own = (await listHolders(shared, stream.name)).filter((holder) =>
      holder.kind === "g" && holder.name === name
    );
    await Promise.all(own.map(({ info }) => deleteConsumer(shared.api, stream.name, info.name)));
  }
  await shared.records.remove(`attempts.*.${tokenOf(name)}.*`);
  await shared.records.remove(keyOf(name));
}

/** Forgets the groups that read nothing but `stream`, which is about to be deleted. */
export async function dropGroupsOf(shared: Shared, stream: TopicStream): Promise<void> {
  const groups = (await listHolders(shared, stream.name)).filter(({ kind }) => kind === "g");
  for (const name of new Set(groups.map(({ name }) => name))) {
    if ((await topicsOfGroup(shared, name))?.length === 1) await shared.records.remove(keyOf(name));
  }
  await shared.records.remove(`attempts.${stream.token}.>`);
}
