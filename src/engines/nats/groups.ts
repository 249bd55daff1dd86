// A group on the server: a record of its topics, on which its members in all brokers have to agree,
// and a consumer for each of their partitions.
//
// While the record lists a topic as `leaving`, its consumers are being deleted, and no other change
// begins until that is over. A broker that has made consumers looks at the record again, since a
// change may have missed them.

import { cannot } from "../../base/check.ts";
import { show } from "../../base/show.ts";
import type { GroupSpec, MaybePromise } from "../../storage/engine.ts";
import { backlogLeftOut } from "../../storage/errors.ts";
import { isSame, namesOf } from "../../storage/selector.ts";
import { realNow } from "./clock.ts";
import type { NatsContext } from "./context.ts";
import { consumerName, listOwnConsumers, tokenOf } from "./format.ts";
import {
  type ConsumerInfo,
  createConsumer,
  deleteConsumer,
  lagOf,
  NANOS_PER_MS,
} from "./jetstream.ts";
import type { Partition } from "./partition.ts";
import { TopicStream } from "./stream.ts";
import type { NatsTopic } from "./topic.ts";

/** How long after a member falls silent its message goes to another. */
export const ACK_WAIT_MS = 10_000;

/** How long a broker may take over the topics that are leaving, before another finishes the job. */
const LEAVING_MS = 10_000;
const POLL_MS = 50;

interface GroupRecord {
  name: string;
  topics: readonly string[];
  /** Topics that are being taken out. A group that is being deleted has no others. */
  leaving?: readonly string[];
}

const keyOf = (name: string): string => `group.${tokenOf(name)}`;

export async function topicsOfGroup(
  { records }: NatsContext,
  name: string,
): Promise<readonly string[] | undefined> {
  const record = await records.getJson<GroupRecord>(keyOf(name));
  return record?.topics.length ? record.topics : undefined;
}

/** It includes the epoch, so that a cursor never pulls from a later topic of the same name. */
export function groupConsumerName(group: string, { epoch, index }: Partition): string {
  return consumerName("g", `${tokenOf(group)}_${epoch.slice(0, 8)}`, index);
}

export function createGroupConsumer(
  { context, stream }: NatsTopic,
  group: string,
  partition: Partition,
  start: number,
): Promise<ConsumerInfo> {
  return createConsumer(context.api, stream.name, groupConsumerName(group, partition), {
    description: JSON.stringify(group),
    filter_subject: partition.subject,
    deliver_policy: "by_start_sequence",
    opt_start_seq: start + 1,
    ack_policy: "explicit",
    ack_wait: ACK_WAIT_MS * NANOS_PER_MS,
    max_ack_pending: 1,
  });
}

/**
 * Gives a group the topics that `change` returns, and takes it off any others. Returns whether that
 * is a change. A group with no topics does not exist.
 */
async function changeGroup(
  context: NatsContext,
  name: string,
  change: (topics: readonly string[]) => MaybePromise<readonly string[]>,
): Promise<boolean> {
  let awaited = { version: 0, until: 0 };
  while (true) {
    const [record, version] = await context.records.getVersion<GroupRecord>(keyOf(name));
    if (record?.leaving?.length) {
      if (version !== awaited.version) awaited = { version, until: realNow() + LEAVING_MS };
      if (realNow() < awaited.until) await context.api.sleep(POLL_MS);
      else await finishLeaving(context, record);
      continue;
    }
    const before = record?.topics ?? [];
    const topics = await change(before);
    if (isSame(topics, before)) return false;
    const changed = { name, topics, leaving: before.filter((topic) => !topics.includes(topic)) };
    if (!await context.records.replace(keyOf(name), changed, version)) continue;
    if (changed.leaving.length > 0) await finishLeaving(context, changed);
    return true;
  }
}

async function finishLeaving(context: NatsContext, record: GroupRecord): Promise<void> {
  const { records } = context;
  const { name, topics, leaving } = record;
  for (const topic of leaving!) await leaveTopic(context, name, topic);
  const [current, version] = await records.getVersion<GroupRecord>(keyOf(name));
  if (JSON.stringify(current) !== JSON.stringify(record)) return; // Another broker has finished it.
  if (topics.length === 0) await records.remove(keyOf(name), version);
  else await records.replace(keyOf(name), { name, topics }, version);
}

/** Records a new group, or throws if it is recorded with other topics. Returns if it is new. */
export function registerGroup(context: NatsContext, spec: GroupSpec): Promise<boolean> {
  const topics = namesOf(spec.topics);
  return changeGroup(context, spec.name, (agreed) => {
    if (agreed.length === 0 || isSame(agreed, topics)) return topics;
    throw new TypeError(
      `${cannot("join", spec.name)}: members of a group must agree on topics, ` +
        `and it reads ${show(agreed.join())}. To change that, call createGroup`,
    );
  });
}

/** Records a group with these topics. Others must have no backlog. Returns if that is new. */
export function setTopicsOfGroup(context: NatsContext, spec: GroupSpec): Promise<boolean> {
  const topics = namesOf(spec.topics);
  return changeGroup(context, spec.name, async (before) => {
    for (const topic of before) {
      if (!topics.includes(topic)) await checkNoBacklog(context, spec.name, topic);
    }
    return topics;
  });
}

/** Deletes consumers that were just made on `topic`, if the group has lost it meanwhile. */
export async function checkStillReads(
  context: NatsContext,
  group: string,
  topic: string,
): Promise<void> {
  if (!(await topicsOfGroup(context, group))?.includes(topic)) {
    await leaveTopic(context, group, topic);
  }
}

async function consumersOf(
  context: NatsContext,
  group: string,
  stream: TopicStream,
): Promise<ConsumerInfo[]> {
  const consumers = await listOwnConsumers(context.api, stream.name);
  return consumers.filter(({ kind, name }) => kind === "g" && name === group).map(({ info }) =>
    info
  );
}

async function checkNoBacklog(context: NatsContext, group: string, topic: string): Promise<void> {
  // The server has to have this broker's acks first.
  for (const open of [...context.topics].filter(({ name }) => name === topic)) {
    await open.purger.sweep();
  }
  const consumers = await consumersOf(context, group, new TopicStream(context, topic));
  const count = consumers.reduce((sum, info) => sum + lagOf(info), 0);
  if (count > 0) throw backlogLeftOut(group, topic, count);
}

/** Deletes the group's consumers on `topic`. */
async function leaveTopic(
  context: NatsContext,
  group: string,
  topic: string,
): Promise<void> {
  const stream = new TopicStream(context, topic);
  const consumers = await consumersOf(context, group, stream);
  await Promise.all(consumers.map(({ name }) => deleteConsumer(context.api, stream.name, name)));
  await context.records.remove(`attempts.${stream.token}.${tokenOf(group)}.*`);
}

export async function deleteGroup(context: NatsContext, name: string): Promise<void> {
  await changeGroup(context, name, () => []);
}

/** Forgets the groups that read nothing but `stream`, which is about to be deleted. */
export async function dropGroupsOf(context: NatsContext, stream: TopicStream): Promise<void> {
  const consumers = await listOwnConsumers(context.api, stream.name);
  const groups = consumers.filter(({ kind }) => kind === "g").map(({ name }) => name);
  for (const name of new Set(groups)) {
    const topics = await topicsOfGroup(context, name);
    if (topics?.length === 1 && tokenOf(topics[0]!) === stream.token) {
      await context.records.remove(keyOf(name));
    }
  }
  await context.records.remove(`attempts.${stream.token}.>`);
}
