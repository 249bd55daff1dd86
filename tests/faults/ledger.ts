// Judges a run by its logs alone.
//
//   records   `{ time, client, type, … }`, with each client's in the order in which it wrote them
//   faults    `{ target, effect, start, end }`, where the target is a client or "cluster"
//   servers   the text of each server's log

import { gapsOf } from "./gaps.ts";
import { judgeLater } from "./later.ts";
import { checkLoneRepeats, checkPublishOrder, checkSuccessOrder, lateAttempts } from "./order.ts";

const ROLES = ["ordered", "unordered", "lone"];

const ofType = (records, ...types) => records.filter(({ type }) => types.includes(type));
const payloadsOf = (records) => new Set(records.map(({ payload }) => payload));
const byPayload = (records) => new Map(records.map((record) => [record.payload, record]));
const mayBeStored = ({ message }) => /may still have been stored/.test(message);

/** A message that any subscription has seen was stored, whatever its publisher was told. */
function* checkLosses(records, faults) {
  const sent = byPayload(ofType(records, "sent"));
  const stored = byPayload(ofType(records, "accepted", "began"));
  const gaps = gapsOf(records, faults).filter(({ allowed }) => allowed);
  for (const role of ROLES) {
    const handled = payloadsOf(ofType(records, "handled").filter((one) => one.role === role));
    for (const [payload, message] of stored) {
      if (handled.has(payload)) continue;
      const sentAt = sent.get(payload)?.time;
      if (role === "lone" && gaps.some((gap) => gap.covers(message, sentAt))) continue;
      yield `lost: ${role} never handled ${payload} (${message.id})`;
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

function* checkHealth(records, faults, servers) {
  for (const [index, log] of servers.entries()) {
    const line = log.match(/^.*(critical write error|panic).*$/im)?.[0];
    if (line) yield `server: n${index} logged ${line}`;
  }
  for (const record of ofType(records, "broken", "crashed", "ended", "dead-letter")) {
    yield `${record.type}: ${record.client ?? "the run"}: ${record.message}`;
  }
  for (const { allowed, time } of gapsOf(records, faults)) {
    if (!allowed) yield `missed: the lone subscription failed at ${time}, after no long fault`;
  }
}

/** Counts the attempts that neither are a message's first nor follow one that was meant to fail. */
function countRepeats(records, role) {
  const own = records.filter((record) => record.role === role);
  let repeats = 0;
  for (const same of Map.groupBy(own, ({ payload }) => payload).values()) {
    repeats += Math.max(0, ofType(same, "began").length - ofType(same, "failed").length - 1);
  }
  return repeats;
}

/** Whether the publishers have finished, and all that they stored is handled. */
export function isDrained({ records, faults }) {
  const publishers = new Set(ofType(records, "sent").map(({ client }) => client));
  const finished = publishers.size > 0 && ofType(records, "finished").length === publishers.size;
  return finished && checkLosses(records, faults).next().done;
}

export function judge({ records, faults, servers }) {
  const late = lateAttempts(records, faults);
  const { violations, ...later } = judgeLater(records);
  return {
    violations: [
      ...checkHealth(records, faults, servers),
      ...checkPhantoms(records),
      ...checkIds(records),
      ...checkPublishOrder(records),
      ...checkSuccessOrder(records),
      ...late.filter(({ excused }) => !excused).map(({ description }) => description),
      ...checkLoneRepeats(records),
      ...checkResumption(records),
      ...checkLosses(records, faults),
      ...violations,
    ],
    later,
    accepted: ofType(records, "accepted").length,
    repeats: Object.fromEntries(ROLES.map((role) => [role, countRepeats(records, role)])),
    late: late.length,
    gaps: ofType(records, "missed").length,
    rejections: ofType(records, "rejected", "threw").map(({ message }) => message),
    errors: ofType(records, "error").map(({ message }) => message),
  };
}
