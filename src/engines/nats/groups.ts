// A group on the server: a record of its topics, on which its members in all brokers have to agree,
// and a consumer for each of their partitions.
//
// While the record lists a topic as `leaving` or `moving`, its consumers are being deleted or replaced,
// and no other change begins until that is over. A broker that has made consumers looks at the record
// again, since a change may have missed them.

import { cannot } from "../../base/check.ts";
import { show } from "../../base/show.ts";
import type { GroupSpec, MaybePromise, WantedGroup } from "../../storage/engine.ts";
import { backlogLeftOut, orderInUse } from "../../storage/errors.ts";
import { randomToken } from "../../storage/ids.ts";
import { isSame, namesOf } from "../../storage/selector.ts";
import { realNow } from "../clock/clock.ts";
import { listOwnConsumers, mapFew, type OwnConsumer } from "./consumers.ts";
import type { NatsContext } from "./context.ts";
import { attemptsKey, tokenOf } from "./format.ts";
import { deleteConsumer } from "./jetstream.ts";
import { type Move, moveConsumers } from "./move.ts";
import { findSubscription } from "./redrives.ts";
import { TopicStream } from "./stream.ts";

/** How long a broker that is changing a group may be silent, before another finishes the job. */
const CHANGE_MS = 10_000;
const POLL_MS = 50;

/** What members agree on. A group with no topics does not exist. */
interface Agreement {
  readonly topics: readonly string[];
  readonly order: GroupSpec["order"];
}

interface GroupSettings extends Agreement {
  readonly paused: boolean;
  /** For each topic that the group has been moved on, a token that is new with every seek. */
  readonly seeks: readonly (readonly [topic: string, token: string])[];
  readonly moving: readonly Move[];
}

/** What has its default is left out. */
export interface GroupRecord extends Partial<GroupSettings> {
  readonly name: string;
  readonly topics: readonly string[];
  /** Topics that are being taken out. A group that is being deleted has no others. */
  readonly leaving?: readonly string[];
  /** Who is at work on the topics that are leaving or moving. */
  readonly by?: string;
}

const DEFAULTS: GroupSettings = {
  topics: [],
  order: "partition",
  paused: false,
  seeks: [],
  moving: [],
};

function recordOf(name: string, state: GroupSettings): GroupRecord {
  const { topics, order, paused, moving } = state;
  const seeks = state.seeks.filter(([topic]) => topics.includes(topic));
  return {
    name,
    topics,
    ...order !== "partition" && { order },
    ...paused && { paused },
    ...seeks.length > 0 && { seeks },
    ...moving.length > 0 && { moving },
  };
}

const keyOf = (name: string): string => `group.${tokenOf(name)}`;

export async function readGroup(
  { records }: NatsContext,
  name: string,
): Promise<GroupRecord | undefined> {
  const record = await records.getJson<GroupRecord>(keyOf(name));
  return record?.topics.length ? record : undefined;
}

export async function topicsOfGroup(
  context: NatsContext,
  name: string,
): Promise<readonly string[] | undefined> {
  return (await readGroup(context, name))?.topics;
}

/** Records what `change` returns, and does to the consumers what follows. Returns what it replaced. */
export async function changeGroup(
  context: NatsContext,
  name: string,
  change: (before: GroupSettings) => MaybePromise<Partial<GroupSettings>>,
): Promise<Agreement> {
  let awaited = { version: 0, until: 0 };
  while (true) {
    const [record, version] = await context.records.getVersion<GroupRecord>(keyOf(name));
    if (record?.leaving?.length || record?.moving) {
      if (version !== awaited.version) awaited = { version, until: realNow() + CHANGE_MS };
      if (realNow() < awaited.until) await context.link.sleep(POLL_MS);
      else await takeOver(context, { ...record, by: randomToken() }, version);
      continue;
    }
    const before = { ...DEFAULTS, ...record };
    const after = recordOf(name, { ...before, ...await change(before) });
    if (JSON.stringify(after) === JSON.stringify(recordOf(name, before))) return before;
    const leaving = before.topics.filter((topic) => !after.topics.includes(topic));
    const unfinished = leaving.length > 0 || after.moving !== undefined;
    const changed = unfinished ? { ...after, leaving, by: randomToken() } : after;
    if (!await context.records.replace(keyOf(name), changed, version)) continue;
    if (unfinished) await finishChange(context, changed);
    return before;
  }
}

/** Of several brokers that have waited for long enough, only one gets to sign the record. */
async function takeOver(context: NatsContext, record: GroupRecord, version: number): Promise<void> {
  if (await context.records.replace(keyOf(record.name), record, version)) {
    await finishChange(context, record);
  }
}

async function finishChange(context: NatsContext, record: GroupRecord): Promise<void> {
  const { records, link } = context;
  const { leaving = [], moving, by, ...settled } = record;
  const { name, topics, order = "partition" } = settled;
  /** Returns 0 if another broker has taken over. */
  const ownVersion = async () => {
    const [current, version] = await records.getVersion<GroupRecord>(keyOf(name));
    return current?.by === by ? version : 0;
  };
  const work = async () => {
    for (const topic of leaving) await leaveTopic(context, name, topic);
    return moving && await moveConsumers(context, { name, order }, moving, ownVersion);
  };
  const working = work();
  let done = false;
  const ended = working.catch(() => {}).then(() => done = true);
  // Each new version has the others start their wait again.
  while (true) {
    await link.sleep(CHANGE_MS / 4, ended);
    const version = done ? 0 : await ownVersion();
    if (version === 0) break;
    await records.replace(keyOf(name), record, version);
  }
  const refusal = await working;
  const version = await ownVersion();
  if (version && topics.length === 0) await records.remove(keyOf(name), version);
  else if (version) await records.replace(keyOf(name), settled, version);
  if (refusal) throw refusal;
}

export function disagreement(name: string, what: string): TypeError {
  return new TypeError(
    `${cannot("join", name)}: members of a group must agree on topics and order, ` +
      `and it reads ${what}. To change that, call createGroup`,
  );
}

/** Records a new group, or throws if it is recorded otherwise. Returns whether it is new. */
export async function registerGroup(context: NatsContext, spec: GroupSpec): Promise<boolean> {
  const wanted = { topics: namesOf(spec.topics), order: spec.order };
  const before = await changeGroup(context, spec.name, ({ topics, order }) => {
    if (topics.length === 0 || (isSame(topics, wanted.topics) && order === spec.order)) {
      return wanted;
    }
    throw disagreement(spec.name, `${show(topics.join())} with order: "${order}"`);
  });
  return before.topics.length === 0;
}

/** Records a group by the rules of `createGroup`. Returns what it replaced. */
export async function redefineGroup(context: NatsContext, spec: WantedGroup): Promise<Agreement> {
  const topics = namesOf(spec.topics);
  const before = await changeGroup(context, spec.name, async (before) => {
    const { order = before.order } = spec;
    for (const topic of before.topics) {
      if (order !== before.order) await checkUnused(context, spec.name, topic, order);
      if (topics.includes(topic)) continue;
      const consumers = await settledConsumersOf(context, spec.name, topic);
      const count = consumers.reduce((sum, { lag }) => sum + lag, 0);
      if (count > 0) throw backlogLeftOut(spec.name, topic, count);
    }
    return { topics, order };
  });
  if (before.order !== "none" || spec.order !== "partition") return before;
  // A member may have joined since the check, and its jobs would be left in the waiting stream.
  const kept = before.topics.filter((topic) => topics.includes(topic));
  try {
    for (const topic of kept) await checkUnused(context, spec.name, topic, spec.order);
  } catch (error) {
    await revertGroup(context, spec.name, before);
    throw error;
  }
  return before;
}

/** Undoes what it can of a change that has failed. Topics that were taken out stay out. */
export async function revertGroup(
  context: NatsContext,
  name: string,
  before: Agreement,
): Promise<void> {
  await changeGroup(context, name, ({ topics }) => ({
    topics: topics.filter((topic) => before.topics.includes(topic)),
    order: before.order,
  }));
}

/** Throws unless a group's reading of `topic` can be given another `order`. */
async function checkUnused(
  context: NatsContext,
  group: string,
  topic: string,
  order: GroupSpec["order"],
): Promise<void> {
  if (await findSubscription(context, group, topic)) throw orderInUse(group, order);
  const begun = (await settledConsumersOf(context, group, topic))
    .filter(({ unordered }) => unordered)
    .reduce((sum, { info, waiting }) => sum + info.num_ack_pending + waiting, 0);
  if (begun === 0) return;
  throw new Error(
    `${cannot("change group", group)} to order: "${order}": ${begun} of its messages on ` +
      `${show(topic)} are begun and not settled, and NATS cannot put them back in order. ` +
      "Let it drain first",
  );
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
  { api }: NatsContext,
  group: string,
  stream: TopicStream,
): Promise<OwnConsumer[]> {
  return (await listOwnConsumers(api, stream)).filter((c) => c.kind === "g" && c.name === group);
}

/** Like `consumersOf`, once the server has this broker's acks. */
async function settledConsumersOf(
  context: NatsContext,
  group: string,
  topic: string,
): Promise<OwnConsumer[]> {
  for (const open of [...context.topics].filter(({ name }) => name === topic)) {
    await open.purger.sweep();
  }
  return await consumersOf(context, group, new TopicStream(context, topic));
}

/** Deletes the group's consumers on `topic`. */
async function leaveTopic(context: NatsContext, group: string, topic: string): Promise<void> {
  const { api, records, scheduler } = context;
  const stream = new TopicStream(context, topic);
  await scheduler.latest(`consumers ${stream.name}`); // Members may be handing jobs back.
  await stream.waiting.removeGroup(group);
  const consumers = await consumersOf(context, group, stream);
  await mapFew(consumers, ({ info }) => deleteConsumer(api, stream.name, info.name));
  await records.remove(attemptsKey(stream.token, group, "*"));
}

export async function deleteGroup(context: NatsContext, name: string): Promise<void> {
  await changeGroup(context, name, () => ({ topics: [] }));
}

/** Forgets the groups that read nothing but `stream`, which is about to be deleted. */
export async function dropGroupsOf(context: NatsContext, stream: TopicStream): Promise<void> {
  const consumers = await listOwnConsumers(context.api, stream);
  const groups = consumers.filter(({ kind }) => kind === "g").map(({ name }) => name);
  for (const name of new Set(groups)) {
    const topics = await topicsOfGroup(context, name);
    if (topics?.length === 1 && tokenOf(topics[0]!) === stream.token) {
      await context.records.remove(keyOf(name));
    }
  }
  await context.records.remove(`attempts.${stream.token}.>`);
}
