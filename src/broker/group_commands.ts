// `pause`, `resume` and `seek`. On an engine that answers at once, each has taken effect when it
// returns.

import { cannot, check, checkOptions, type Rules } from "../base/check.ts";
import { NAME } from "../base/rules.ts";
import { explain } from "../base/show.ts";
import type { Consumer } from "../delivery/consumer.ts";
import { GROUP_OPTIONS } from "../delivery/policy.ts";
import type { StartPosition } from "../storage/engine.ts";
import { noSuchGroup, notInGroup, notPaused } from "../storage/errors.ts";
import { selects } from "../storage/selector.ts";
import { checkSeek } from "../storage/start.ts";
import { exclusively } from "./mirror.ts";
import type { Parts } from "./parts.ts";
import type { SeekOptions } from "./types.ts";

const SEEK = "seek group";
const SEEK_OPTIONS: Rules = { topic: NAME };

function groupNamed({ consumers }: Parts, name: string, action: string): Consumer {
  const group = consumers.startedGroup(name);
  if (group) return group;
  throw noSuchGroup(action, name);
}

export async function setPaused(parts: Parts, name: string, paused: boolean): Promise<void> {
  const { store } = parts;
  const verb = paused ? "pause" : "resume";
  check(name, NAME, "a group name", `${verb} a group`);
  if (store.server) return await store.server.setPaused(name, paused);
  const action = `${verb} group`;
  await exclusively(parts, action, name, () => {
    const group = groupNamed(parts, name, action);
    store.saveGroup({ name, topics: group.topics, order: group.order, paused });
    group.setPaused(paused);
  });
  if (paused) await store.peers?.confirmed(name);
}

export async function seek(
  parts: Parts,
  name: string,
  from: StartPosition,
  options: SeekOptions | undefined,
): Promise<void> {
  const { store } = parts;
  check(name, NAME, "a group name", "seek a group");
  check(from, GROUP_OPTIONS.from!, "from", SEEK, name);
  checkOptions(options, SEEK_OPTIONS, SEEK, name);
  const only = options?.topic;
  if (store.server) return await store.server.seek(name, from, only);
  await exclusively(parts, SEEK, name, () => move(parts, name, from, only));
  await store.peers?.confirmed(name);
}

function move(parts: Parts, name: string, from: StartPosition, only: string | undefined): void {
  const { store } = parts;
  const group = groupNamed(parts, name, SEEK);
  if (!group.paused && store.peers?.readElsewhere(name)) throw notPaused(name);
  if (only !== undefined && !selects(group.topics, only)) throw notInGroup(name, only);
  if ("match" in group.topics) {
    // Some of its topics may have been evicted. Opening them assigns them again.
    for (const topic of parts.topics.matching(only ?? group.topics.match)) {
      parts.topics.openPastLimit(topic);
    }
  }
  const assignments = group.assignments.filter(({ topic }) => topic.name === (only ?? topic.name));
  const topics = assignments.map(({ topic }) => topic);
  checkSeek(name, topics, from);
  const moves = topics.map((topic) => topic.planSeek!(from));
  assignments.forEach((assignment, index) => assignment.moved(moves[index]!));
  try {
    store.saveGroup(group);
  } catch (cause) {
    const reason = `it has moved, but that is not stored until a commit succeeds: ${
      explain(cause)
    }`;
    throw new Error(`${cannot(SEEK, name)}: ${reason}`, { cause });
  }
}
