import { checkOptions, type Rules } from "../base/check.ts";
import { limit, TEXT } from "../base/rules.ts";
import type { Assignment } from "../delivery/assignment.ts";
import type { Context } from "../delivery/context.ts";
import { Message } from "../delivery/message.ts";
import { dataOf, type Entry, type Stub, UNDECODABLE, type Unsettled } from "../storage/entry.ts";
import type { Parts } from "./parts.ts";
import { assignmentsOf } from "./topics.ts";
import type { PendingMessage, PendingOptions } from "./types.ts";

const OPTIONS: Rules = { topic: TEXT, subscription: TEXT, limit: limit(0) };

/** The entries that members have in hand, or whose dead letters are not stored yet. */
export function entriesInHand(context: Context): Map<Assignment, Entry[]> {
  const inHand = new Map<Assignment, Entry[]>();
  const add = (assignment: Assignment, entry: Entry) => {
    if (!inHand.has(assignment)) inHand.set(assignment, []);
    inHand.get(assignment)!.push(entry);
  };
  for (const message of [...context.members].flatMap(({ open }) => open)) {
    const { assignment } = Message.laneOf(message)!;
    for (const entry of Message.entriesOf(message)) add(assignment, entry);
  }
  for (const { assignment, letter: { entry, attempts, error } } of context.deadLetters.unstored) {
    add(assignment, { ...entry, spent: attempts, error });
  }
  return inHand;
}

export async function listPending(
  { context, store, topics }: Parts,
  options: PendingOptions | undefined,
): Promise<PendingMessage[]> {
  checkOptions(options, OPTIONS, "list pending messages");
  const { topic, subscription, limit = Infinity } = options ?? {};
  store.peers?.catchUp();
  // A group may be asked for by the name of a member.
  const group = subscription && context.find(subscription)?.name;
  const stored = store.server &&
    await store.server.pending({ topic, subscription: group ?? subscription }, limit);
  const inHand = entriesInHand(context);
  const found = new Map<string, Unsettled>();
  for (const unsettled of stored ?? []) {
    const label = context.find(unsettled.subscription)?.label ?? unsettled.subscription;
    found.set(`${label}\n${unsettled.entry.id}`, { ...unsettled, subscription: label });
  }
  // What this broker knows is newer than what is stored.
  for (const assignment of topics.all().flatMap(assignmentsOf)) {
    if (topic !== undefined && topic !== assignment.topic.name) continue;
    if (subscription !== undefined && group !== assignment.consumer.name) continue;
    const { name } = assignment;
    const add = (entry: Entry, retryAt: number | null) =>
      found.set(`${name}\n${entry.id}`, { entry, subscription: name, retryAt });
    for (const entry of oldestFailures(assignment, limit)) {
      add(entry, Math.round(Date.now() + (entry.backoff?.left ?? 0)));
    }
    for (const entry of inHand.get(assignment) ?? []) add(entry, null);
  }
  return [...found.values()]
    .sort(({ entry: a }, { entry: b }) => a.timestamp - b.timestamp || a.offset - b.offset)
    .slice(0, limit)
    .map(({ entry, subscription, retryAt }) => ({
      message: dataOf(store.renew(entry)),
      subscription,
      attempts: entry.spent === UNDECODABLE ? 0 : entry.spent ?? 0,
      error: entry.error,
      retryAt,
    }));
}

/** Reads no more than `limit` from each partition, since they may not all fit in memory. */
function oldestFailures({ failures }: Assignment, limit: number): Entry[] {
  const load = (failed: Entry | Stub) => "load" in failed ? failed.load() ?? [] : failed;
  return failures.flatMap((some) =>
    [...some].sort((a, b) => a.offset - b.offset).slice(0, limit).flatMap(load)
  );
}
