// The part of the ledger that times takeovers as a user would: from a kill until another broker
// begins a message of the partition.

import { byPayload, ofType, oldestFirst, payloadsOf } from "../records.ts";
import { GROUPS } from "./lives.ts";

export const TAKEOVER_MS = 1000;

/**
 * Returns the longest part of a wait in which a member was there to end it. The clock stops while
 * anyone is frozen. It starts anew after that, and when another member is killed, since the
 * partition may have gone to that one.
 */
function longestStretch(from, to, members, freezes) {
  const kills = members.map(({ killed }) => ({ start: killed, end: killed }));
  const breaks = [...freezes, ...kills].filter(({ start, end }) => start < to && end > from);
  breaks.sort((a, b) => a.start - b.start);
  let longest = 0;
  for (const { start, end } of [...breaks, { start: to, end: to }]) {
    for (const { ready, closing, killed } of members) {
      longest = Math.max(longest, Math.min(start, closing, killed) - Math.max(from, ready));
    }
    from = Math.max(from, end);
  }
  return longest;
}

/** Returns when each message was accepted and first handled. One that fails may be in a backoff. */
function waitsOf(own, accepted) {
  const failed = payloadsOf(ofType(own, "failed"));
  const firstSuccesses = byPayload(ofType(own, "handled").reverse());
  return [...firstSuccesses.values()]
    .filter(({ payload }) => accepted.has(payload) && !failed.has(payload))
    .map(({ payload, time }) => ({ from: accepted.get(payload).time, to: time }));
}

/** `own` are a group's records of one partition, oldest first. */
function* takeoversIn(own, accepted, members, freezes) {
  const attempts = ofType(own, "began");
  const waits = waitsOf(own, accepted);
  for (const [index, next] of attempts.entries()) {
    const previous = attempts[index - 1];
    if (!previous || previous.life === next.life) continue;
    const { killed } = members.find(({ name }) => name === previous.life);
    if (killed > next.time) continue;
    // Nothing is held back until there is a message to hand over.
    const needed = waits.reduce(
      (first, { from, to }) => to >= next.time ? Math.min(first, from) : first,
      next.time,
    );
    const ms = longestStretch(Math.max(killed, needed), next.time, members, freezes);
    if (ms > 0) yield { ms, killed, dead: previous.life, next };
  }
}

export function judgeTakeovers(records, faults, lives) {
  const accepted = byPayload(ofType(records, "accepted"));
  const freezes = faults.filter(({ effect }) => effect === "frozen");
  const attempts = oldestFirst(ofType(records, "began", "failed", "handled"));
  const takeovers = GROUPS.flatMap((group) => {
    const members = [...lives.values()].filter(({ role }) => role === group);
    const own = attempts.filter(({ role }) => role === group);
    return [...Map.groupBy(own, ({ partition }) => partition).values()]
      .flatMap((same) => [...takeoversIn(same, accepted, members, freezes)]);
  });
  return {
    times: takeovers.map(({ ms }) => ms).sort((a, b) => a - b),
    violations: takeovers.filter(({ ms }) => ms > TAKEOVER_MS).map(({ ms, killed, dead, next }) =>
      `takeover: partition ${next.partition} waited ${ms} ms for ${next.life}, after ${dead} ` +
      `was killed at ${killed}`
    ),
  };
}
