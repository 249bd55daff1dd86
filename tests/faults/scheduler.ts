// One of two clients that schedule, cancel and repeat keys until the run's command. They also
// read that topic, as a group. The clock's tick names their ids and keys, so that they meet on the
// same ones without a word between them, even after a kill.

import { range, seeded } from "../support/data.ts";
import { realDelay, track } from "../support/waiting.ts";
import { BEAT_MS, LATER } from "./beat.ts";
import { broker, leave } from "./client.ts";
import { log, nextCommand, settings } from "./contact.ts";

const TICK_MS = 200;
/** It starts nothing new while this many calls are under way. */
const MAX_PENDING = 200;

const { name, life } = settings;
const other = name.endsWith("0") ? "scheduler-1" : "scheduler-0";
const random = seeded(settings.seed + Date.now() % 2 ** 20);
const pending = new Set();
let count = 0;

/** Logs a call and its outcome. Resolves with whether it succeeded. */
function call(type, fields, run) {
  const call = `${life}/${count++}`;
  log(type, { call, ...fields });
  return run(call).then(
    (result) => (log("resolved", { call, result }), true),
    ({ message }) => (log("threw", { call, message }), false),
  );
}

function start(work) {
  const done = work.finally(() => pending.delete(done));
  pending.add(done);
}

const schedule = (id, at) =>
  call("schedule", { id, at }, (call) => broker.schedule(LATER, { call }, { id, at }));
const unschedule = (id) => call("unschedule", { id }, () => broker.unschedule(LATER, id));

async function publishOnce(key) {
  const publish = (call) => broker.publish(LATER, { call, key }, { idempotencyKey: key });
  while (!await call("once", { key }, publish)) await realDelay(TICK_MS);
}

function scheduleOnce(key, at) {
  const schedule = (call) => broker.schedule(LATER, { call, key }, { at, idempotencyKey: key });
  return call("schedule once", { key, at }, schedule);
}

/** An id has one fate, so that an `unschedule` can mean only one message. */
function act(tick) {
  const now = tick * TICK_MS;
  const beat = Math.ceil(now / BEAT_MS) * BEAT_MS;
  start(schedule(`${name}/plain/${tick}`, beat + random.below(3) * BEAT_MS));
  // Each is cancelled or replaced five ticks on: half in good time, and half just as they are due.
  const fate = tick % 4 < 2 ? "cancel" : "replace";
  start(schedule(`${name}/${fate}/${tick}`, now + (tick % 8 < 4 ? 30 : 5) * TICK_MS));
  const earlier = tick - 5;
  const owner = earlier % 2 === 0 ? name : other;
  if (earlier % 4 < 2) start(unschedule(`${owner}/cancel/${earlier}`));
  else start(schedule(`${owner}/replace/${earlier}`, now + random.below(2000)));

  start(publishOnce(`k${tick}`));
  start(publishOnce(`k${tick - random.pick([5, 15, 60, 150])}`));
  if (now !== beat) return;
  for (const n of range(5)) start(publishOnce(`k${tick}-${n}`));
  start(scheduleOnce(`k${tick + 5}`, now + 5 * TICK_MS));
}

async function isEmpty() {
  const { topics } = await broker.stats();
  const { scheduled, subscriptions } = topics.find(({ name }) => name === LATER);
  const left = { scheduled, lag: subscriptions[0].lag };
  log("left", left);
  return left.scheduled === 0 && left.lag === 0;
}

const subscription = broker.subscribe(LATER, ({ payload, id, partition, offset, timestamp }) => {
  log("arrived", { ...payload, id, partition, offset, timestamp });
}, { group: "reader", order: "none", retry: { maxAttempts: 20 } });
subscription.finished.catch(({ message }) => log("ended", { message }));
await subscription.ready;
log("ready");

const healed = track(nextCommand());
let tick = Math.floor(Date.now() / TICK_MS);
while (healed.state === "pending") {
  tick = Math.max(tick + 1, Math.ceil(Date.now() / TICK_MS));
  await realDelay(tick * TICK_MS - Date.now());
  if (pending.size < MAX_PENDING) act(tick);
}
await Promise.all(pending);
if (healed.value === "leave") await leave({ drain: false });
log("called");

// A duplicate, or a message that was cancelled, may come for as long as anything is left.
await nextCommand();
while (!await isEmpty().catch(() => false)) await realDelay(500);
log("emptied");
await nextCommand();
