// The part of the ledger that checks schedules and idempotency keys. A call that threw, or whose
// process was killed, may or may not have taken effect. Nothing excuses a duplicate.

import { ofType } from "./records.ts";

/** A replacement that resolves this long before a message is due has surely replaced it. */
const WELL_BEFORE_MS = 250;

const distinct = (records, field) => [...new Set(records.map((record) => record[field]))];

/** Returns the calls of those types, each with its `resolved` record if it has one, and `arrivals`. */
function callsOf(records, ...types) {
  const resolved = new Map(ofType(records, "resolved").map((one) => [one.call, one]));
  const arrivals = Map.groupBy(ofType(records, "arrived"), ({ call }) => call);
  return ofType(records, ...types).map((one) => (
    { ...one, resolved: resolved.get(one.call), arrivals: arrivals.get(one.call) ?? [] }
  ));
}

/** Whether `first` surely took effect before `second`. One broker's calls do so in their order. */
const precedes = ({ client, time, resolved }, second) =>
  resolved !== undefined && (client === second.client ? time : resolved.time) < second.time;

/** `others` are the other calls with its id. An id that is unscheduled has only one message. */
function fateOf(message, others) {
  const cancels = ofType(others, "unschedule");
  if (cancels.some(({ resolved }) => resolved?.result)) return "cancelled";
  const rivals = ofType(others, "schedule")
    .filter((other) => other.time <= message.at && !precedes(other, message));
  const replaces = (other) =>
    precedes(message, other) && other.resolved?.time <= message.at - WELL_BEFORE_MS;
  if (rivals.some(replaces)) return "replaced";
  const sure = rivals.length === 0 && [message, ...cancels].every(({ resolved }) => resolved);
  return sure ? "owed" : "open";
}

function scheduledOf(records) {
  const byId = Map.groupBy(callsOf(records, "schedule", "unschedule"), ({ id }) => id);
  return [...byId.values()].flatMap((calls) =>
    ofType(calls, "schedule").map((message) => (
      { ...message, fate: fateOf(message, calls.filter((other) => other !== message)) }
    ))
  );
}

function* checkSchedules(records) {
  for (const { call, id, fate, arrivals } of scheduledOf(records)) {
    const ids = distinct(arrivals, "id");
    const what = `${id} (${call})`;
    if (ids.length > 1) yield `due twice: ${what} was published as ${ids.join(" and ")}`;
    if (ids.length === 0 && fate === "owed") yield `never due: ${what} did not arrive`;
    if (ids.length > 0 && (fate === "cancelled" || fate === "replaced")) {
      yield `${fate}: ${what} was published all the same, as ${ids[0]}`;
    }
  }
  for (const { call, at, arrivals } of callsOf(records, "schedule", "schedule once")) {
    const first = Math.min(...arrivals.flatMap(({ time, timestamp }) => [time, timestamp]));
    if (first < at) yield `early: ${call} was published ${at - first} ms before its time`;
  }
}

function* checkKeys(records) {
  const byKey = Map.groupBy(callsOf(records, "once", "schedule once"), ({ key }) => key);
  for (const [key, calls] of byKey) {
    const arrivals = calls.flatMap(({ arrivals }) => arrivals);
    const ids = distinct(arrivals, "id");
    if (ids.length === 0 && calls.some(({ resolved }) => resolved)) {
      yield `key lost: ${key} was accepted and did not arrive`;
    }
    if (ids.length > 1) {
      yield `key twice: ${key} was published as ${ids.join(" and ")}`;
      continue;
    }
    const accepted = ofType(calls, "once").filter(({ resolved }) => resolved);
    const places = new Set(
      [...arrivals, ...accepted.map(({ resolved }) => resolved.result)]
        .map(({ id, partition, offset, timestamp }) => [id, partition, offset, timestamp].join()),
    );
    if (places.size > 1) yield `receipts: ${key} has ${[...places].join(" and ")}`;
    for (const { call, resolved, arrivals: own } of accepted) {
      if (resolved.result.duplicate || own.length > 0 || ids.length === 0) continue;
      yield `receipts: ${call} was not called a duplicate, and ${key} has another's message`;
    }
  }
}

/** Counts what the checks had to go by. */
function countLater(records) {
  const scheduled = scheduledOf(records);
  const count = (fate) => scheduled.filter((one) => one.fate === fate).length;
  const accepted = callsOf(records, "once").filter(({ resolved }) => resolved);
  return {
    due: scheduled.filter(({ arrivals }) => arrivals.length > 0).length,
    cancelled: count("cancelled"),
    replaced: count("replaced"),
    keys: distinct(accepted, "key").length,
    duplicates: accepted.filter(({ resolved }) => resolved.result.duplicate).length,
  };
}

/** Whether every process that schedules has logged `type`. */
export function allSchedulersHave(records, type) {
  const clients = distinct(ofType(records, "schedule"), "client");
  const done = distinct(ofType(records, type), "client");
  return clients.every((client) => done.includes(client));
}

export function judgeLater(records) {
  const counts = countLater(records);
  const delays = callsOf(records, "schedule")
    .flatMap(({ time, at, arrivals }) => arrivals.map((one) => one.timestamp - Math.max(time, at)));
  const violations = [...checkSchedules(records), ...checkKeys(records)];
  if (!allSchedulersHave(records, "emptied")) violations.push("stuck: the schedule did not empty");
  for (const [name, count] of Object.entries(counts)) {
    if (count === 0) violations.push(`idle: the run has 0 ${name}`);
  }
  return { violations, counts, longestDelay: delays.reduce((a, b) => Math.max(a, b), 0) };
}
