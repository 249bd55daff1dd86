// Made-up records, and ways to change them, for the tests of the ledgers.

import { assertEquals } from "@std/assert";

export const message = (n) => ({
  payload: `m${n}`,
  id: `id${n}`,
  partition: 0,
  offset: n,
  key: "k",
});

export const published = (n, time, outcome = { type: "accepted", ...message(n) }) => [
  { time, client: "p", type: "sent", payload: `m${n}`, key: "k" },
  { time, client: "p", payload: `m${n}`, ...outcome },
];

export const attempt = (role, n, time, fields = {}, outcome = "handled") =>
  ["began", outcome].map((type) => (
    { time, client: role, life: role, role, type, ...message(n), attempt: 1, ...fields }
  ));

/** A call that resolves 10 ms after it began. */
export const called = (type, call, time, fields, result?) => [
  { time, client: "s", type, call, ...fields },
  { time: time + 10, client: "s", type: "resolved", call, result },
];

export const place = (n) => ({ id: `later${n}`, partition: 0, offset: n, timestamp: 5000 });
export const arrived = (call, n) => ({
  time: 5100,
  client: "s",
  type: "arrived",
  call,
  ...place(n),
});

/** One message falls due, one is cancelled, one is replaced, and a key is repeated. */
export const laterRecords = () => [
  ...called("schedule", "plain", 0, { id: "a", at: 5000 }),
  arrived("plain", 0),
  ...called("schedule", "unwanted", 0, { id: "b", at: 5000 }),
  ...called("unschedule", "cancel", 1000, { id: "b" }, true),
  ...called("schedule", "old", 0, { id: "c", at: 5000 }),
  ...called("schedule", "new", 1000, { id: "c", at: 5000 }),
  arrived("new", 1),
  ...called("once", "first", 5000, { key: "k" }, place(2)),
  ...called("once", "repeat", 6000, { key: "k" }, { ...place(2), duplicate: true }),
  arrived("first", 2),
  { client: "s", type: "emptied" },
];

const matches = (pattern) => (record) =>
  Object.keys(pattern).every((k) => record[k] === pattern[k]);

// Ways to change the logs.
export const add = (...records) => (logs) => logs.records.push(...records.flat());
export const addFirst = (...records) => (logs) => logs.records.unshift(...records.flat());
export const drop = (pattern) => (logs) =>
  logs.records = logs.records.filter((r) => !matches(pattern)(r));
export const alter = (pattern, fields) => (logs) =>
  logs.records.filter(matches(pattern)).forEach((record) => Object.assign(record, fields));

/** Returns a way to declare a test, which checks the kinds of violation that changes lead to. */
export const tester = (prefix, judge, cleanLogs) => (name, kinds, ...changes) =>
  Deno.test(`${prefix}: ${name}`, () => {
    const logs = cleanLogs();
    for (const change of changes) change(logs);
    assertEquals([...new Set(judge(logs).violations.map((text) => text.split(":")[0]))], kinds);
  });
