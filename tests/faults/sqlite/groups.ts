// The part of the ledger that checks how the brokers of a group pass its partitions on.

import { lateAttempts } from "../order.ts";
import { ofType, oldestFirst } from "../records.ts";
import { GROUPS } from "./lives.ts";

function attemptRecords(records) {
  const own = ofType(records, "began", "failed", "handled");
  return oldestFirst(own.filter(({ role }) => GROUPS.includes(role)));
}

/** Returns the attempts, each with its `end`. One without an outcome lasts as long as its broker. */
function attemptsOf(records, lives) {
  const attempts = [];
  const open = new Map();
  for (const record of attemptRecords(records)) {
    const delivery = `${record.life} ${record.payload}`;
    if (record.type === "began") {
      const { killed, last } = lives.get(record.life);
      attempts.push({ ...record, end: killed < Infinity ? last : Infinity });
      open.set(delivery, attempts.at(-1));
    } else if (open.has(delivery)) open.get(delivery).end = record.time;
  }
  return attempts;
}

/** Nothing excuses this: a frozen broker keeps what it has. */
export function* checkOverlaps(records, lives) {
  const attempts = attemptsOf(records, lives);
  for (const same of Map.groupBy(attempts, (one) => `${one.role} ${one.partition}`).values()) {
    let inHand = [];
    for (const attempt of same) {
      inHand = inHand.filter(({ end }) => end > attempt.time);
      // Within a millisecond, the clock cannot tell which came first.
      const other = inHand.find(({ life, time }) => life !== attempt.life && time < attempt.end);
      if (other) {
        yield `overlap: ${attempt.life} began ${attempt.id} at ${attempt.time}, while ` +
          `${other.life} had ${other.id} in hand`;
      }
      inHand.push(attempt);
    }
  }
}

/** Only a kill loses acknowledgements. A leave does not, nor does giving up a partition. */
export function* checkRepeats(records, lives) {
  const successes = new Map();
  for (const record of attemptRecords(records)) {
    const delivery = `${record.role} ${record.payload}`;
    const success = successes.get(delivery);
    if (record.type === "handled") successes.set(delivery, record);
    if (record.type !== "began" || !success) continue;
    if (success.life !== record.life && lives.get(success.life).killed <= record.time) continue;
    yield `repeat: ${record.life} was given ${record.id} at ${record.time}, which ` +
      `${success.life} had handled without being killed`;
  }
}

/** A group goes back only over the work of brokers that have been killed. */
export function* checkLateAttempts(records, lives) {
  const followsKill = (attempt, earlier) =>
    earlier.every(({ offset, life }) =>
      offset <= attempt.offset || (life !== attempt.life && lives.get(life).killed <= attempt.time)
    );
  for (const { excused, description } of lateAttempts(records, followsKill)) {
    if (!excused) yield description;
  }
}
