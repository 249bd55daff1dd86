import { cannot, check, checkOptions } from "../base/check.ts";
import { NAME } from "../base/rules.ts";
import { Consumer } from "../delivery/consumer.ts";
import { GROUP_OPTIONS } from "../delivery/policy.ts";
import type { GroupSpec, StartPosition, TopicState } from "../storage/engine.ts";
import { backlogLeftOut, orderInUse } from "../storage/errors.ts";
import { isSame, namesOf, selectorOf, selects } from "../storage/selector.ts";
import { isExact, notSingle } from "../storage/start.ts";
import { exclusively } from "./mirror.ts";
import type { Parts } from "./parts.ts";
import type { TopicHandle } from "./topics.ts";
import type { GroupOptions } from "./types.ts";

const ACTION = "create group";

/** On an engine that answers at once, it has taken effect when this returns. */
export async function createGroup(
  parts: Parts,
  name: string,
  selection: unknown,
  options: GroupOptions,
): Promise<void> {
  const { context, topics, store: { server } } = parts;
  check(name, NAME, "a group name", "create a group");
  checkOptions(options, GROUP_OPTIONS, ACTION, name);
  const selector = selectorOf(selection, "create a group");
  const { from = "latest" } = options;
  const specFor = (group: Consumer | undefined) => (
    { name, topics: selector, order: options.order ?? group?.order ?? "partition" }
  );
  const handles = () => namesOf(selector).map((name) => topics.get(name, "create a group"));
  if (server === undefined) {
    return exclusively(parts, ACTION, name, () => {
      checkName(parts, name);
      const group = parts.consumers.startedGroup(name);
      const spec = specFor(group);
      if (group === undefined) return create(parts, spec, handles(), from);
      checkChange(group, spec);
      change(parts, group, spec, handles(), from);
    });
  }
  checkName(parts, name);
  const group = context.findGroup(name);
  const spec = specFor(group);
  const wanted = { ...spec, order: options.order };
  server.admit(wanted, true);
  if (group) checkOrder(group, spec.order);
  const named = handles();
  topics.open(named);
  spec.order = await server.defineGroup(wanted, named.map(({ topic }) => topic), from);
  // The storage holds the group's messages, so this broker has to act only if it has been reading.
  if (group === undefined || context.find(name) !== group || context.closed) return;
  if (spec.order === group.order) change(parts, group, spec, handles(), "latest");
  else group.end();
}

/** Throws if a subscription, or a member of another group, goes by `name`. */
function checkName({ context }: Parts, name: string): void {
  if (context.find(name) === context.findGroup(name)) return;
  throw new TypeError(`${cannot(ACTION, name)}: the name is in use`);
}

/** Opens the topics that a group is about to start reading at `from`. */
function open({ topics }: Parts, spec: GroupSpec, added: TopicHandle[], from: StartPosition): void {
  const partitions = added.reduce((sum, { topic }) => sum + topic.config.partitions, 0);
  if (isExact(from) && ("match" in spec.topics || partitions > 1)) {
    throw notSingle(spec.name, ACTION);
  }
  for (const { topic } of added) topic.verify();
  topics.open(added);
}

function create(parts: Parts, spec: GroupSpec, named: TopicHandle[], from: StartPosition): void {
  open(parts, spec, named, from);
  const group = parts.consumers.takeReserved(spec) ?? new Consumer(parts.context, spec, "group");
  try {
    parts.consumers.start(group, named, from);
  } catch (error) {
    group.end({ error });
    throw error;
  }
}

function checkOrder(group: Consumer, order: GroupSpec["order"]): void {
  if (order === group.order) return;
  if (!group.unused || group.context.store.peers?.readElsewhere(group.name)) {
    throw orderInUse(group.name, order);
  }
}

function checkChange(group: Consumer, { name, topics, order }: GroupSpec): void {
  checkOrder(group, order);
  for (const { topic, lag, readers } of group.assignments) {
    if (selects(topics, topic.name)) continue;
    // Publishes that were made before this call count, though they are not accepted yet. A cursor's
    // own `end` will not do for that, since a drain may hold it back.
    const { partitions } = topic.describe() as TopicState;
    const coming = readers.map(({ cursor }) => cursor.due - partitions[cursor.partition]!.end);
    const count = coming.reduce((sum, more) => sum + more, lag);
    if (count > 0) throw backlogLeftOut(name, topic.name, count);
  }
}

function change(
  parts: Parts,
  group: Consumer,
  spec: GroupSpec,
  named: TopicHandle[],
  from: StartPosition,
): void {
  const { topics, consumers } = parts;
  if (isSame(spec.topics, group.topics) && spec.order === group.order) return;
  const isNew = (name: string) => !selects(group.topics, name);
  const added = named.filter(({ topic }) => isNew(topic.name));
  open(parts, spec, added, from);
  // A topic that stays may have been evicted or deleted. Opening it assigns it again.
  for (const { topic } of named) topics.openPastLimit(topic.name);
  if ("match" in spec.topics) {
    const matching = [...topics.matching(spec.topics.match)].filter(isNew);
    added.push(...matching.map((name) => topics.openPastLimit(name)));
  }
  consumers.change(group, spec, added.map(({ topic }) => topic), from);
}
