// The part of the ledger that checks order.

import { ofType, oldestFirst, subscriptionOf } from "./records.ts";

/** How long after a fault a delivery that it held up may take to reach its handler. */
const ARRIVAL_MS = 2000;

/** Returns the records of one type, oldest first, in a list for each run of messages in order. */
function byLane(records, roles, type) {
  const own = oldestFirst(ofType(records, type).filter(({ role }) => roles.includes(role)));
  const laneOf = (one) =>
    `${subscriptionOf(one)} ${one.role === "keyed" ? one.key : one.partition}`;
  return Map.groupBy(own, laneOf).values();
}

/** Of two records in that order. The clock cannot tell two clients apart within a millisecond. */
const surelyBefore = (a, b) => a.time < b.time || a.client === b.client;

export function* checkPublishOrder(records) {
  const accepted = records.filter(({ type }) => type === "accepted");
  const offsets = new Map(accepted.map(({ payload, offset }) => [payload, offset]));
  const sent = records.filter(({ type, payload }) => type === "sent" && offsets.has(payload));
  for (const same of Map.groupBy(sent, ({ client, key }) => `${client} ${key}`).values()) {
    for (let i = 1; i < same.length; i++) {
      const [earlier, later] = [same[i - 1].payload, same[i].payload];
      if (offsets.get(later) > offsets.get(earlier)) continue;
      yield `publish order: ${later} was not stored after ${earlier}, which has the same key`;
    }
  }
}

export function* checkSuccessOrder(records) {
  for (const role of ["ordered", "keyed", "lone"]) {
    for (const successes of byLane(records, [role], "handled")) {
      const seen = new Set();
      let newest = successes[0];
      for (const success of successes) {
        if (seen.has(success.offset)) continue;
        seen.add(success.offset);
        if (success.offset >= newest.offset) newest = success;
        else if (surelyBefore(newest, success)) {
          yield `success order: ${role} first handled ${success.id} after ${newest.id}`;
        }
      }
    }
  }
}

/**
 * A member cannot know that a delivery which a fault held up has gone to another meanwhile. That
 * excuses one attempt, as the fault ends. It does not excuse a retry, which the member chose to
 * begin. A frozen node cuts off whoever is connected to it.
 */
export function wasOnItsWay(attempt, earlier, faults) {
  const overtaking = earlier.find(({ offset }) => offset > attempt.offset);
  const previous = earlier.findLast(({ client }) => client === attempt.client);
  if (previous && (previous.offset >= attempt.offset || previous.time > overtaking.time)) {
    return false;
  }
  return faults.some(({ target, effect, start, end }) =>
    (target === attempt.client || target === "cluster") && effect === "cut off" &&
    start <= overtaking.time && attempt.time <= end + ARRIVAL_MS
  );
}

/**
 * Returns the groups' attempts that began after one on a newer message had. `excuses` is given such
 * an attempt, and the earlier ones of its partition or key.
 */
export function lateAttempts(records, excuses) {
  const late = [];
  for (const attempts of byLane(records, ["ordered", "keyed"], "began")) {
    let newest = attempts[0];
    for (const [index, attempt] of attempts.entries()) {
      if (attempt.offset >= newest.offset) newest = attempt;
      else if (surelyBefore(newest, attempt)) {
        late.push({
          excused: excuses(attempt, attempts.slice(0, index)),
          description: `late attempt: ${attempt.client} began attempt ${attempt.attempt} of ` +
            `${attempt.id} at ${attempt.time}, after ${newest.client} began ${newest.id}`,
        });
      }
    }
  }
  return late;
}

/** A lone subscription is given a message again only as the retry of a failed attempt. */
export function* checkLoneRepeats(records) {
  const latest = new Map();
  for (const record of ofType(records, "began", "failed", "handled")) {
    if (record.role !== "lone") continue;
    const delivery = `${record.life} ${record.payload}`;
    const previous = latest.get(delivery);
    latest.set(delivery, record);
    if (record.type !== "began" || previous === undefined) continue;
    if (previous.type === "failed" && record.attempt === previous.attempt + 1) continue;
    yield `repeat: lone was given ${record.id} again at ${record.time}`;
  }
}
