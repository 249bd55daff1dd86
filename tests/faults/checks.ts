// The part of the ledger that is the same on every engine.

import { judgeLater } from "./later.ts";
import { checkLoneRepeats, checkPublishOrder, checkSuccessOrder } from "./order.ts";
import { byPayload, ofType, payloadsOf, subscriptionOf } from "./records.ts";

const mayBeStored = ({ message }) => /may still have been stored/.test(message);

/** A message that any subscription has seen was stored, whatever its publisher was told. */
export const storedOf = (records) => byPayload(ofType(records, "accepted", "began"));

/** Each of those subscriptions has to handle every stored message that it is `owed`. */
export function* checkLosses(records, subscriptions, owed = (_subscription, _message) => true) {
  const stored = storedOf(records);
  const successes = Map.groupBy(ofType(records, "handled"), subscriptionOf);
  for (const subscription of subscriptions) {
    const handled = payloadsOf(successes.get(subscription) ?? []);
    for (const [payload, message] of stored) {
      if (handled.has(payload) || !owed(subscription, message)) continue;
      yield `lost: ${subscription} never handled ${payload} (${message.id})`;
    }
  }
}

function* checkPhantoms(records) {
  const sent = payloadsOf(ofType(records, "sent"));
  const refused = byPayload(ofType(records, "rejected").filter((one) => !mayBeStored(one)));
  for (const payload of payloadsOf(ofType(records, "began"))) {
    if (!sent.has(payload)) yield `phantom: ${payload} was delivered and never sent`;
    const refusal = refused.get(payload);
    if (refusal) yield `phantom: ${payload} was delivered after "${refusal.message}"`;
  }
}

function* checkIds(records) {
  const sightings = ofType(records, "accepted", "began");
  for (const [one, other] of [["payload", "id"], ["id", "payload"]]) {
    for (const [value, same] of Map.groupBy(sightings, (record) => record[one])) {
      const others = new Set(same.map((record) => record[other]));
      if (others.size > 1) yield `id: ${value} has the ${other}s ${[...others].join(" and ")}`;
    }
  }
}

function* checkResumption(records) {
  if (ofType(records, "drained").length === 0) yield "stuck: the backlog did not drain in time";
  for (const client of new Set(ofType(records, "sent").map(({ client }) => client))) {
    const own = records.filter((record) => record.client === client);
    const fresh = own.findIndex(({ type }) => type === "fresh");
    if (ofType(own, "finished").length === 0) yield `stuck: a publish of ${client} never settled`;
    for (const { payload, message } of fresh < 0 ? [] : ofType(own.slice(fresh), "rejected")) {
      yield `stuck: ${payload} was sent after the faults, and rejected with "${message}"`;
    }
  }
}

function* checkFailures(records) {
  for (const record of ofType(records, "broken", "crashed", "ended", "dead-letter")) {
    yield `${record.type}: ${record.client ?? "the run"}: ${record.message}`;
  }
}

/** Counts the attempts that neither are a message's first nor follow one that was meant to fail. */
function countRepeats(records, role) {
  const own = records.filter((record) => record.role === role);
  let repeats = 0;
  for (const same of Map.groupBy(own, (one) => `${subscriptionOf(one)} ${one.payload}`).values()) {
    repeats += Math.max(0, ofType(same, "began").length - ofType(same, "failed").length - 1);
  }
  return repeats;
}

export function publishersHaveFinished(records) {
  const publishers = new Set(ofType(records, "sent").map(({ client }) => client));
  return publishers.size > 0 && ofType(records, "finished").length === publishers.size;
}

/** Returns the verdict that an engine's own ledger adds to. */
export function judgeAnyEngine(records, roles) {
  const { violations, ...later } = judgeLater(records);
  return {
    violations: [
      ...checkFailures(records),
      ...checkPhantoms(records),
      ...checkIds(records),
      ...checkPublishOrder(records),
      ...checkSuccessOrder(records),
      ...checkLoneRepeats(records),
      ...checkResumption(records),
      ...violations,
    ],
    later,
    accepted: ofType(records, "accepted").length,
    repeats: Object.fromEntries(roles.map((role) => [role, countRepeats(records, role)])),
    rejections: ofType(records, "rejected", "threw").map(({ message }) => message),
    errors: ofType(records, "error").map(({ message }) => message),
  };
}
