// A group on the server: a record of its topics, on which its members in all brokers have to agree,
// and a consumer for each of their partitions.

import { cannot } from "../../base/check.ts";
import { show } from "../../base/show.ts";
import type { GroupSpec } from "../../storage/engine.ts";
import { backlogLeftOut } from "../../storage/errors.ts";
import { isSame, namesOf } from "../../storage/selector.ts";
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

interface GroupRecord {
  name: string;
  topics: readonly string[];
  /** Topics that were taken out, and may still have consumers of the group. */
  leaving?: readonly string[];
}

const keyOf = (name: string): string => `group.${tokenOf(name)}`;

export async function topicsOfGroup(
  { records }: NatsContext,
  name: string,
): Promise<readonly string[] | undefined> {
  return (await records.getJson<GroupRecord>(keyOf(name)))?.topics;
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

/** Records a new group, or throws if it is recorded with other topics. */
export async function registerGroup(context: NatsContext, spec: GroupSpec): Promise<void> {
  const { name } = spec;
  const topics = namesOf(spec.topics);
  await context.records.update<GroupRecord>(keyOf(name), (record) => {
    if (record === undefined) return { name, topics };
    if (isSame(record.topics, topics)) return undefined;
    throw new TypeError(
      `${cannot("join", name)}: members of a group must agree on topics, ` +
        `and it reads ${show(record.topics.join())}. To change that, call createGroup`,
    );
  });
}

/** Records a group with these topics, and takes it off any others. Those must have no backlog. */
export async function setTopicsOfGroup(context: NatsContext, spec: GroupSpec): Promise<void> {
  const { name } = spec;
  const topics = namesOf(spec.topics);
  const isLeftOut = (topic: string) => !topics.includes(topic);
  let leaving: string[] = [];
  await context.records.update<GroupRecord>(keyOf(name), async (record) => {
    const leftOut = record?.topics.filter(isLeftOut) ?? [];
    for (const topic of leftOut) await checkNoBacklog(context, name, topic);
    leaving = [...leftOut, ...record?.leaving?.filter(isLeftOut) ?? []];
    if (record !== undefined && isSame(record.topics, topics)) return undefined;
    return { name, topics, leaving };
  });
  if (leaving.length === 0) return;
  for (const topic of leaving) await leaveTopic(context, name, topic);
  await context.records.update<GroupRecord>(keyOf(name), (record) => {
    return record &&
      { ...record, leaving: record.leaving?.filter((t) => !leaving.includes(t)) ?? [] };
  });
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
export async function leaveTopic(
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
  const { topics = [], leaving = [] } = await context.records.getJson<GroupRecord>(keyOf(name)) ??
    {};
  for (const topic of [...topics, ...leaving]) await leaveTopic(context, name, topic);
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
