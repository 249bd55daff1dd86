// The rules of `from`, which are the same on every engine.

import { cannot } from "../base/check.ts";
import { isDate } from "../base/rules.ts";
import { show } from "../base/show.ts";
import type { StartPosition, Topic } from "./engine.ts";
import { OffsetOutOfRangeError } from "./errors.ts";
import type { Ids } from "./ids.ts";

/** `from` as it applies to `topic`. One without history is refused if it was `named`. */
export function startOn(topic: Topic, from: StartPosition, named: boolean): StartPosition {
  if (from === "latest" || topic.config.retainMessages > 0) return from;
  if (!named) return "latest";
  throw new Error(
    `${cannot("replay", topic.name)}: it keeps no history. ` +
      'Give the topic a "retention", or leave "from" out',
  );
}

/** Throws unless a group can be moved to `from` on `topics`, as far as their options tell. */
export function checkSeek(group: string, topics: readonly Topic[], from: StartPosition): void {
  const partitions = topics.reduce((sum, { config }) => sum + config.partitions, 0);
  if (isExact(from) && partitions !== 1) throw notSingle(group, "seek group");
  // An exact place needs no history: it may lie in the group's own backlog.
  const without = topics.find(({ config }) => config.retainMessages === 0);
  if (without === undefined || from === "latest" || isExact(from)) return;
  throw new Error(
    `${cannot("seek group", group)}: ${show(without.name)} keeps no history. ` +
      'Give the topic a "retention", or seek to "latest" or an offset',
  );
}

export function notSingle(topics: string, action = "subscribe to"): TypeError {
  return new TypeError(
    `${cannot(action, topics)}: from can be an offset or { after } only on a single ` +
      'partition; use "earliest" or a Date',
  );
}

/** Whether `from` names one place in one partition. */
export function isExact(from: StartPosition | undefined): from is number | { after: string } {
  return typeof from === "number" || (typeof from === "object" && !isDate(from));
}

/**
 * The offset that an exact position names on a single partition, and how many messages
 * a subscription that `skips` has missed by starting there.
 */
export function locate(
  topic: string,
  from: number | { after: string },
  { ids, start, end }: { ids: Ids; start: number; end: number },
  skips: boolean,
): { offset: number; missed: number } {
  const offset = typeof from === "number" ? from : ids.offsetOf(from.after) + 1;
  if (offset >= start && offset <= end) return { offset, missed: 0 };
  // One that skips never fails. A place past the end is from an earlier life of the topic.
  if (skips) return { offset: start, missed: offset < start ? start - offset : 0 };
  const place = typeof from === "number" ? `from offset ${from}` : `after ${show(from.after)}`;
  throw new OffsetOutOfRangeError(
    `${cannot("read", topic)} ${place}: that place is not in the log, ` +
      `which runs from ${start} to ${end}`,
    { topic, partition: 0, start, end },
  );
}
