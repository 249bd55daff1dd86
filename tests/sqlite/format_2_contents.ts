// What the fixtures of format 2 have in common, on SQLite and on NATS: `fill` stored it, and
// `CHECKS` find it again. The fixtures are frozen, so what `fill` stores must not change.
//
// `Date.now` stood still while a fixture was made, and stands still during a check, at a set time
// after that. So today's date plays no part.

import { Buffer } from "node:buffer";
import { TopicFullError } from "@sluice/broker";
import { assert, assertEquals, assertRejects } from "@std/assert";
import { DAY, payloads, record, take, topicStats } from "../conformance/harness.ts";
import { range } from "../support/data.ts";
import { readAll, receiptOf } from "../support/fixtures.ts";
import { until } from "../support/waiting.ts";

const YEAR = 365 * DAY;
/** Past about 32 years, a NATS server is given no age to enforce by its own clock. */
export const KEY_AGE = 40 * YEAR;
const HISTORY_AGE = 500 * YEAR;
/** Short, since a NATS server times it too: by its clock it is over before any test runs. */
export const BACKOFF = 20_000;

/** Neither SQLite's text nor a NATS subject or header can hold this as it is. */
const ODD = "a.b *>é\n\0\ud800 Nats-";
/** The same for a topic, a group or a subscription, which may have no control character. */
const NAME = "a.b *>é/\ud800";
const HEADERS = { source: "web", [ODD]: ODD };
const VALUES = [
  { plain: ["é😀\ud800", 1.5, true, null] },
  undefined,
  [NaN, Infinity, -Infinity, -0, -(2n ** 70n)],
  [new Date(1e12), new Date(NaN)],
  [Uint8Array.of(0, 255), Buffer.from("bytes")],
  new Map([[1n, new Set([undefined])]]),
  { $sluice: "bigint", value: "1" },
];

export function stopClock(time) {
  const { now } = Date;
  Date.now = () => time;
  return { [Symbol.dispose]: () => Date.now = now };
}

/** The stack is made up, since a real one has the paths of the machine. */
export const errorOf = (Type, ...args) => Object.assign(new Type(...args), { stack: "at work" });

const DECLINED = Object.assign(
  errorOf(RangeError, "declined", {
    cause: errorOf(AggregateError, [errorOf(TypeError, "no card"), 402], "all failed", {
      cause: { at: new Date(0) },
    }),
  }),
  { code: 10n },
);
export const BUSY = errorOf(Error, "busy", { cause: "locked" });

/** All that is stored of an error, as plain data. */
export function detailsOf(error) {
  if (!(error instanceof Error)) return error;
  const { name, message, stack, cause, errors, code } = error;
  return { name, message, stack, code, cause: detailsOf(cause), errors: errors?.map(detailsOf) };
}

/** Returns a `publish` that notes its receipts. */
export function publisherOf(broker, receipts) {
  return async (...args) => receipts.push(await broker.publish(...args));
}

/** What a fixture has beside its store. */
export function writeNotes(dir, receipts) {
  Deno.writeTextFileSync(`${dir}/notes.json`, JSON.stringify({ madeAt: Date.now(), receipts }));
}

export function readNotes(dir) {
  const { madeAt, receipts } = JSON.parse(Deno.readTextFileSync(`${dir}/notes.json`));
  return { madeAt, receiptsOf: (name) => receipts.filter(({ topic }) => topic === name) };
}

export async function fill(broker, publish) {
  await fillTopics(broker, publish);
  await fillGroups(broker, publish);
  await fillSchedule(broker, publish);
}

async function fillTopics(broker, publish) {
  await broker.createTopic("values", { retention: { age: HISTORY_AGE } });
  for (const [n, value] of VALUES.entries()) {
    await publish("values", value, n === 0 ? {} : { key: ODD + n, headers: HEADERS });
  }

  await broker.createTopic(NAME, { partitions: 3, retention: { messages: 2 } });
  for (const n of range(9)) await publish(NAME, n);
  await broker.createGroup(NAME, NAME, { from: "earliest" });

  await broker.createTopic("mail", { capacity: 3, maxWaiting: 0 });
  await broker.createTopic("sms", { partitions: 2, capacity: Infinity });
  await broker.createGroup("senders", ["mail", "sms"]);
  for (const n of range(2)) await publish("mail", `mail ${n}`);
  for (const n of range(4)) await publish("sms", `sms ${n}`, { key: `k${n}` });

  // Nothing keeps these messages, so only their keys are left.
  await broker.createTopic("payments", { partitions: 2, idempotency: { age: KEY_AGE, keys: 3 } });
  for (const n of range(4)) await publish("payments", n, { idempotencyKey: ODD + n });
}

async function fillGroups(broker, publish) {
  await broker.createGroup("audit", "values", { from: "earliest" });
  await broker.pause("audit");
  await readAll(broker, "values", { group: "replay", from: "earliest" });
  await broker.seek("replay", 5);

  const billing = broker.subscribe("invoices.eu", { group: "billing", ack: "manual" });
  for (const n of range(4)) await publish("invoices.eu", BigInt(n), { key: ODD, headers: HEADERS });
  (await billing.receive()).ack();
  (await billing.receive()).nack("not yet", { delay: 0 });
  (await billing.receive()).deadLetter(DECLINED);
  (await billing.receive()).nack("not yet", { delay: 0 });
  (await billing.receive()).nack(BUSY, { delay: BACKOFF });
  billing.unsubscribe();

  const workers = broker.subscribe("jobs", { group: "workers", order: "none", ack: "manual" });
  for (const job of ["failed", "done", "put off", "done too"]) {
    await publish("jobs", job, { key: ODD, headers: HEADERS });
    const { ack, nack } = await workers.receive();
    if (job.startsWith("done")) ack();
    else nack(BUSY, { delay: BACKOFF, countAttempt: job === "failed" });
  }
  workers.unsubscribe();
  await workers.finished;
  await publish("jobs", "new");

  const printer = broker.subscribe("prints", { name: `printer ${NAME}` });
  await publish("prints", new Map([["pages", NaN]]));
  (await printer.receive()).deadLetter("jammed");
  await printer.drain();
  printer.unsubscribe();
}

async function fillSchedule(broker, publish) {
  await broker.createTopic("reminders", { idempotency: { age: KEY_AGE } });
  await publish("reminders", "sent already", { idempotencyKey: "used" });
  await broker.createGroup("notifiers", "reminders");
  const schedule = (payload, days, options) =>
    broker.schedule("reminders", payload, { delay: days * DAY, ...options });
  await schedule("last", 3, { id: ODD });
  await schedule("replaced", 1, { id: "moved" });
  await schedule(new Set([1n]), 2, { id: "moved", key: ODD, headers: HEADERS });
  await schedule("repeat", 2, { idempotencyKey: "used" });
  await schedule("tied", 2, { idempotencyKey: ODD });
  await schedule("first", 1);
  await schedule("cancelled", 1, { id: "cancelled" });
  await broker.unschedule("reminders", "cancelled");
}

const byOffset = (a, b) => a.partition - b.partition || a.offset - b.offset;
const sorted = (messages) => payloads(messages).sort();
const contentOf = ({ payload, key, headers }) => [payload, key, headers];
const historyOf = (broker, topic) => readAll(broker, topic, { from: "earliest" });

export const attemptsOf = (messages) => messages.map(({ payload, attempt }) => [payload, attempt]);

/** Each is a name, how long after the making it runs, and a function of a broker and the notes. */
export const CHECKS = [];
const check = (name, after, run) => CHECKS.push([name, after, run]);

check("history keeps its ids, keys, headers and values", 0, async (broker, { receiptsOf }) => {
  const history = await historyOf(broker, "values");
  assertEquals(history.map(receiptOf), receiptsOf("values"));
  assertEquals(
    history.map(contentOf),
    VALUES.map((value, n) => n === 0 ? [value, undefined, {}] : [value, ODD + n, HEADERS]),
  );
  // These differences are lost on `assertEquals`.
  assert(Object.is(history[2].payload[3], -0));
  assertEquals(history[4].payload.map(Buffer.isBuffer), [false, true]);

  const kept = receiptsOf(NAME).slice(3).sort(byOffset);
  assertEquals((await readAll(broker, NAME, { group: NAME })).map(receiptOf).sort(byOffset), kept);
  assertEquals((await broker.publish("values", null)).offset, VALUES.length);
});

check("topics keep their options, and keys their partitions", 0, async (broker, { receiptsOf }) => {
  await broker.deleteGroup(NAME);
  await broker.publishAll(NAME, ["a", "b", "c"]);
  assertEquals((await topicStats(broker, NAME)).partitions.length, 3);
  assertEquals(sorted(await historyOf(broker, NAME)), [6, 7, 8, "a", "b", "c"]);

  await broker.publish("mail", "the last that fits");
  await assertRejects(() => broker.publish("mail", "more"), TopicFullError);

  for (const [n, { partition }] of receiptsOf("sms").entries()) {
    assertEquals((await broker.publish("sms", null, { key: `k${n}` })).partition, partition);
  }
});

for (const [after, count] of [[HISTORY_AGE - DAY, VALUES.length], [HISTORY_AGE + DAY, 0]]) {
  check(`history is ${count ? "kept up to" : "gone after"} its age`, after, async (broker) => {
    for (const group of ["audit", "replay"]) await broker.deleteGroup(group);
    assertEquals((await historyOf(broker, "values")).length, count);
  });
}

check("groups keep their topics, order, pause and seek", 0, async (broker) => {
  for (const [topic, group] of [["mail", "senders"], ["jobs", "workers"]]) {
    await assertRejects(async () => await broker.subscribe(topic, { group }).ready, TypeError);
  }
  assertEquals(
    sorted(await readAll(broker, ["mail", "sms"], { group: "senders" })),
    ["mail 0", "mail 1", "sms 0", "sms 1", "sms 2", "sms 3"],
  );

  const audit = record(broker, "values", { group: "audit" });
  await audit.subscription.ready;
  const { subscriptions } = await topicStats(broker, "values");
  assertEquals(
    subscriptions.map(({ name, paused, lag }) => [name, paused, lag]).sort(),
    [["audit", true, 7], ["replay", false, 2]],
  );
  assertEquals(payloads(await readAll(broker, "values", { group: "replay" })), VALUES.slice(5));
  assertEquals(audit.seen, []);
  await broker.resume("audit");
  await audit.subscription.drain();
  assertEquals(audit.seen, VALUES);
});

check("backoffs run on, with their attempts and errors", 0, async (broker, { madeAt }) => {
  const pending = [
    ...await broker.pending({ subscription: "billing" }),
    ...await broker.pending({ subscription: "workers" }),
  ];
  assertEquals(
    pending.map(({ message, attempts, error }) => [contentOf(message), attempts, detailsOf(error)]),
    [[2n, 2], ["failed", 1], ["put off", 0]]
      .map(([payload, attempts]) => [[payload, ODD, HEADERS], attempts, detailsOf(BUSY)]),
  );
  // A moment of each had passed by the time that it was stored.
  for (const { retryAt } of pending) {
    assertEquals(Math.ceil((retryAt - madeAt) / 1000) * 1000, BACKOFF);
  }
  const workers = broker.subscribe("jobs", { group: "workers", order: "none" });
  assertEquals(payloads(await take(workers, 1)), ["new"]);
});

check("only what was unsettled comes again", BACKOFF, async (broker, { receiptsOf }) => {
  const [{ retryAt }] = await broker.pending({ subscription: "billing" });
  assert(retryAt !== null, "It counts as in hand");
  const invoices = await readAll(broker, "invoices.eu", { group: "billing" });
  assertEquals(attemptsOf(invoices), [[2n, 3], [3n, 1]]);
  const jobs = (await readAll(broker, "jobs", { group: "workers", order: "none" })).sort(byOffset);
  assertEquals(attemptsOf(jobs), [["failed", 2], ["put off", 1], ["new", 1]]);
  assertEquals(jobs.map(receiptOf), receiptsOf("jobs").filter((_, n) => n % 2 === 0));
});

check("dead letters are whole, and can be redriven", BACKOFF, async (broker, notes) => {
  const [declined, jammed] = await broker.deadLetters.list();
  assertEquals(
    [declined, jammed].map((letter) => ({
      ...letter,
      message: [receiptOf(letter.message), ...contentOf(letter.message)],
      error: detailsOf(letter.error),
    })),
    [{
      message: [notes.receiptsOf("invoices.eu")[1], 1n, ODD, HEADERS],
      subscription: "billing",
      attempts: 2,
      error: detailsOf(DECLINED),
      failedAt: notes.madeAt,
    }, {
      message: [notes.receiptsOf("prints")[0], new Map([["pages", NaN]]), undefined, {}],
      subscription: `printer ${NAME}`,
      attempts: 1,
      error: "jammed",
      failedAt: notes.madeAt,
    }],
  );

  for (const [{ message, subscription }, as] of [[declined, "group"], [jammed, "name"]]) {
    const reader = record(broker, message.topic, { [as]: subscription });
    await reader.subscription.drain();
    reader.seen.length = 0;
    assertEquals(await broker.deadLetters.redrive({ subscription }), 1);
    await until(async () => (await broker.deadLetters.list({ subscription })).length === 0);
    assertEquals(reader.seen, [message.payload]);
  }
});

const pay = (broker, n) => broker.publish("payments", null, { idempotencyKey: ODD + n });

check("the newest keys are known up to their age", KEY_AGE - 1, async (broker, { receiptsOf }) => {
  for (const n of [1, 2, 3]) {
    assertEquals(await pay(broker, n), { ...receiptsOf("payments")[n], duplicate: true });
  }
  // The first had made way for the fourth, and now the second makes way for it.
  for (const n of [0, 1]) assert(!(await pay(broker, n)).duplicate);
  assert((await pay(broker, 3)).duplicate);
});

check("keys are forgotten after their age", KEY_AGE + 1, async (broker) => {
  assert(!(await pay(broker, 3)).duplicate);
});

check("what is due is published in order, and the rest waits", 3 * DAY - 1, async (broker) => {
  const due = await take(broker.subscribe("reminders", { group: "notifiers" }), 3);
  assertEquals(
    due.map(contentOf),
    [["first", undefined, {}], [new Set([1n]), ODD, HEADERS], ["tied", undefined, {}]],
  );
  const repeat = await broker.publish("reminders", null, { idempotencyKey: ODD });
  assertEquals(repeat, { ...receiptOf(due[2]), duplicate: true });
  await broker.drain();
  const { scheduled, partitions } = await topicStats(broker, "reminders");
  assertEquals([scheduled, partitions[0].end], [1, 4]);
});

check("scheduled messages keep their ids", 0, async (broker) => {
  assertEquals(await broker.unschedule("reminders", "cancelled"), false);
  assertEquals((await topicStats(broker, "reminders")).scheduled, 5);
  assertEquals(await broker.unschedule("reminders", ODD), true);
  await broker.schedule("reminders", "moved again", { id: "moved", delay: DAY });
  assertEquals((await topicStats(broker, "reminders")).scheduled, 4);
});

check("the last scheduled message is due on time", 3 * DAY, async (broker) => {
  const due = await take(broker.subscribe("reminders", { group: "notifiers" }), 4);
  assertEquals(due.at(-1).payload, "last");
});

/** Options for the broker of a check. They must not undo what `createTopic` has stored. */
export const OTHER_DEFAULTS = { defaults: { capacity: 50, maxWaiting: 50 } };
