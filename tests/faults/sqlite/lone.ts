// The part of the ledger that says what a lone subscription is owed. It ends with its broker, so each
// life of the client is another subscription.

import { checkLosses } from "../checks.ts";
import { byPayload, ofType } from "../records.ts";

/** Returns the least and the greatest offset that a life began, by life and partition. */
function spansOf(records) {
  const spans = new Map();
  for (const { role, life, partition, offset } of ofType(records, "began")) {
    if (role !== "lone") continue;
    const { first = offset, last = offset } = spans.get(`${life} ${partition}`) ?? {};
    spans.set(`${life} ${partition}`, {
      first: Math.min(first, offset),
      last: Math.max(last, offset),
    });
  }
  return spans;
}

/**
 * It is owed what was sent once it was ready, and all that follows its first message. That goes up
 * to its last message if it was killed, and includes what was accepted before it began to close.
 */
export function checkLoneLosses(records, lives) {
  const sent = byPayload(ofType(records, "sent"));
  const accepted = byPayload(ofType(records, "accepted"));
  const spans = spansOf(records);

  function owed(name, { payload, partition, offset }) {
    const { ready, closing, killed } = lives.get(name);
    const { first = Infinity, last = -1 } = spans.get(`${name} ${partition}`) ?? {};
    if (offset < first && !(sent.get(payload)?.time > ready)) return false;
    if (offset < last) return true;
    if (killed < Infinity) return false;
    return closing === Infinity || accepted.get(payload)?.time < closing;
  }

  const lone = [...lives.values()].filter(({ role }) => role === "lone");
  return checkLosses(records, lone.map(({ name }) => name), owed);
}
