// One suite for every engine. A test file hands `conform` a rig:
//
//   name      the prefix of its tests
//   traits    what it can do, from the list below
//   prepare   gives, for each test, `{ engine(options), quiet(), dispose?() }`
//
// Traits:
//   memory    payloads travel by reference, and what is held can be read after close
//   durable   what is stored outlives the broker
//   owner     a broker that is alone owns the log: offsets are dense, and its clock is ours
//   shared    several brokers can be open at once
//
// Every test runs under fake time, and must leave no timer and no unexpected error event.

import { Broker } from "@sluice/broker";
import { assertEquals } from "@std/assert";
import { FakeTime } from "@std/testing/time";
import { until, withinPatience } from "../support/waiting.ts";

const tests = [];

/** Declares a test, for the engines that have the trait or traits it `needs`. */
export function test(name, ...rest) {
  tests.push({ name, run: rest.pop(), needs: rest[0] });
}

export function conform(rig) {
  for (const { name, run, needs } of tests) {
    if (needs && ![needs].flat().every((trait) => rig.traits.includes(trait))) continue;
    Deno.test({ name: `${rig.name}: ${name}`, ignore: rig.ignore, fn: () => perform(rig, run) });
  }
}

async function perform(rig, run) {
  const { engine, quiet, dispose } = await rig.prepare();
  const brokers = [];
  const events = [];
  try {
    using time = new FakeTime();
    const t = {
      time,
      /** Lets whatever is under way finish. Time stands still. */
      quiet,
      is: (trait) => rig.traits.includes(trait),
      open(options = {}, engineOptions = {}) {
        const onEvent = (event) => events.push(event);
        brokers.push(new Broker({ onEvent, engine: engine(engineOptions), ...options }));
        return brokers.at(-1);
      },
      events: (type) => events.filter((event) => event.type === type),
      /** Waits for error events, and takes them as expected. */
      async errors(count) {
        await until(() => t.events("error").length >= count);
        return t.events("error").map((event) => events.splice(events.indexOf(event), 1)[0]);
      },
      /** Sets the system's clock wrong, until disposed. */
      shiftClock(shift) {
        const { Date: Right } = globalThis;
        const now = () => Right.now() + shift;
        globalThis.Date = new Proxy(Right, { get: (_, key) => key === "now" ? now : Right[key] });
        return { [Symbol.dispose]: () => globalThis.Date = Right };
      },
      /** Moves the clock by `ms`, between two moments of quiet. */
      async pass(ms) {
        await quiet();
        time.tick(ms);
        await quiet();
      },
      /** Jumps from timer to timer until `condition` holds. */
      fastForward: (condition) => until(async () => await condition() || void time.next()),
    };
    try {
      await withinPatience(run(t));
    } finally {
      for (const broker of brokers) await broker.close({ timeout: 0 });
    }
    await quiet();
    assertEquals(t.events("error").map(({ description }) => description), []);
    if (t.is("owner")) assertEquals(time.next(), false, "A timer was left behind");
  } finally {
    await dispose?.();
  }
}

export const HOUR = 3_600_000;
export const DAY = 24 * HOUR;

/** Retries without a wait. */
export const AT_ONCE = { minTimeout: 0 };

export const payloads = (messages) => messages.map((message) => message.payload);

/** Receives `count` messages and acknowledges the last. */
export async function take(subscription, count) {
  const messages = [];
  while (messages.length < count) messages.push(await subscription.receive());
  messages.at(-1).ack();
  return messages;
}

/** Subscribes a handler that notes each payload, and then calls `handler`. */
export function record(broker, topics, options = {}, handler = (_message) => {}) {
  const seen = [];
  const subscription = broker.subscribe(topics, (message) => {
    seen.push(message.payload);
    return handler(message);
  }, options);
  return { seen, subscription };
}

export async function topicStats(broker, name = "t") {
  return (await broker.stats()).topics.find((topic) => topic.name === name);
}

export async function subscriptionStats(broker, name, topic = "t") {
  return (await topicStats(broker, topic)).subscriptions.find((entry) => entry.name === name);
}

export function fail(message = "boom") {
  throw new Error(message);
}
