// Judges a run on NATS by its logs alone.
//
//   records   see records.ts
//   faults    `{ target, effect, start, end }`, where the target is a client or "cluster"
//   servers   the text of each server's log

import { checkLosses, judgeAnyEngine, publishersHaveFinished } from "./checks.ts";
import { gapsOf } from "./gaps.ts";
import { lateAttempts, wasOnItsWay } from "./order.ts";
import { byPayload, ofType, subscriptionOf } from "./records.ts";

const GROUPS = ["ordered", "unordered"];

function* checkAllLosses(records, faults) {
  const sent = byPayload(ofType(records, "sent"));
  const gaps = gapsOf(records, faults).filter(({ allowed }) => allowed);
  const owed = (_, message) =>
    !gaps.some((gap) => gap.covers(message, sent.get(message.payload)?.time));
  // It is never killed, so it has one life.
  const lone = records.find(({ role }) => role === "lone");
  yield* checkLosses(records, GROUPS);
  yield* checkLosses(records, [lone ? subscriptionOf(lone) : "lone"], owed);
}

function* checkHealth(records, faults, servers) {
  for (const [index, log] of servers.entries()) {
    const line = log.match(/^.*(critical write error|panic).*$/im)?.[0];
    if (line) yield `server: n${index} logged ${line}`;
  }
  for (const { allowed, time } of gapsOf(records, faults)) {
    if (!allowed) yield `missed: the lone subscription failed at ${time}, after no long fault`;
  }
}

/** Whether the publishers have finished, and all that they stored is handled. */
export function isDrained({ records, faults }) {
  return publishersHaveFinished(records) && checkAllLosses(records, faults).next().done;
}

export function judge({ records, faults, servers }) {
  const late = lateAttempts(records, (attempt, earlier) => wasOnItsWay(attempt, earlier, faults));
  const verdict = judgeAnyEngine(records, [...GROUPS, "lone"]);
  return {
    ...verdict,
    violations: [
      ...checkHealth(records, faults, servers),
      ...late.filter(({ excused }) => !excused).map(({ description }) => description),
      ...checkAllLosses(records, faults),
      ...verdict.violations,
    ],
    figures: [`${late.length} late`, `${ofType(records, "missed").length} gaps`],
  };
}
