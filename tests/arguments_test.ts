// A bad argument gets an error that names the option, the value and what is allowed.

import { Broker, Channel, select } from "@sluice/broker";
import { assertEquals, assertRejects, assertThrows } from "@std/assert";
import { never, track, turn } from "./support/waiting.ts";

Deno.test("a broker refuses bad options", () => {
  for (
    const [options, Kind, text] of [
      [null, TypeError, "options must be a plain object, got null"],
      [{ capacity: 1 }, TypeError, 'unknown option "capacity", expected one of defaults'],
      [{ defaults: { capacity: 0 } }, RangeError, "defaults.capacity must be an integer of at"],
      [{ defaults: { capacity: "5" } }, TypeError, 'or Infinity, got "5"'],
      [{ defaults: { retention: { days: 1 } } }, TypeError, '"defaults.retention.days"'],
      [{ defaults: { schema: () => true } }, TypeError, "a Standard Schema, got a function"],
      [{ topics: { t: { partitions: 1025 } } }, RangeError, '"t": partitions must be an integer'],
      [{ topics: { "t.*": {} } }, TypeError, "match"],
      [{ topics: new Map() }, TypeError, "a plain object, got an instance of Map"],
      [{ deadLetters: { overflow: "drop" } }, TypeError, '"wait" or "drop-oldest", got "drop"'],
      [{ maxTopics: 1n }, TypeError, "got 1n"],
      [{ stallTimeout: NaN }, RangeError, "stallTimeout must be more than 0 milliseconds"],
      [{ closeTimeout: Object.create(null) }, TypeError, "got an object"],
      [{ engine: "sqlite" }, TypeError, "made by sqlite() or jetstream()"],
    ]
  ) assertThrows(() => new Broker(options), Kind, text);
});

Deno.test("subscribe refuses bad arguments, and changes nothing", async () => {
  await using broker = new Broker({ topics: { wide: { partitions: 2 } } });
  const handler = () => {};
  for (
    const [args, Kind, text] of [
      [[], TypeError, "topics must be a name, a list"],
      [[[]], TypeError, "at least one name"],
      [[["a", ""]], TypeError, "1 to 255 characters"],
      [["x".repeat(256)], TypeError, "1 to 255 characters"],
      [["a\nb"], TypeError, 'got "a\\nb"'],
      [["orders.*"], TypeError, "{ match }"],
      [[{ match: "a.>.b" }], TypeError, "only as the last part"],
      [["t", {}, handler], TypeError, "the handler must be a function"],
      [["t", AbortSignal.abort()], TypeError, "options must be a plain object"],
      [["t", { group: ">" }], TypeError, "group must be text"],
      [["t", { from: -1 }], RangeError, "from must be"],
      [["t", { from: new Date(NaN) }], RangeError, "a valid Date"],
      [["wide", { from: 0 }], TypeError, "only on a single partition"],
      [["t", { concurrency: 2 }], TypeError, "needs a handler"],
      [["wide", handler, { concurrency: 3 }], RangeError, 'order: "key"'],
      [["t", { group: "g", slow: "skip" }], TypeError, "not for a group"],
      [["t", { retry: { attempts: 3 } }], TypeError, 'unknown option "retry.attempts"'],
      [["t", { retry: { jitter: 2 } }], RangeError, "from 0 to 1, got 2"],
      [["t", { retry: { minTimeout: 9, maxTimeout: 8 } }], RangeError, "at most retry.maxTimeout"],
      [["t", { ackTimeout: NaN }], RangeError, "got NaN"],
    ]
  ) assertThrows(() => broker.subscribe(...args), Kind, text);
  assertEquals((await broker.stats()).topics, []);
});

Deno.test("calls that return a promise reject, and change nothing", async () => {
  await using broker = new Broker();
  for (
    const [call, Kind, text] of [
      [() => broker.publish(5, 0), TypeError, "a topic name must be text"],
      [() => broker.publish("t", 0, { key: 5 }), TypeError, '"t": key must be a string, got 5'],
      [() => broker.publish("t", 0, { headers: { a: 1 } }), TypeError, 'header "a" must be'],
      [() => broker.publish("t", 0, { headers: new Headers() }), TypeError, "a plain object"],
      [() => broker.publish("t", 0, { partition: 1 }), TypeError, 'unknown option "partition"'],
      [() => broker.publishAll("t", "text"), TypeError, "other than a string"],
      [() => broker.publishAll("t", [0], { key: "k" }), TypeError, "key must be a function"],
      [() => broker.publishAll("t", [0], { key: (n) => n }), TypeError, "what key() returns"],
      [() => broker.createTopic("t", { capacity: 1.5 }), RangeError, "got 1.5"],
      [() => broker.deleteTopic(""), TypeError, "a topic name"],
      [() => broker.deleteGroup(), TypeError, "a group name"],
      [() => broker.deadLetters.list({ limit: -1 }), RangeError, "limit must be"],
      [() => broker.deadLetters.remove({ topics: "t" }), TypeError, 'unknown option "topics"'],
      [() => broker.drain({ timeout: 1 }), TypeError, 'unknown option "timeout"'],
      [() => broker.close({ timeout: -1 }), RangeError, "timeout must be 0 or more"],
    ]
  ) await assertRejects(call, Kind, text);
  assertEquals([broker.closing, await broker.stats()], [false, { deadLetters: 0, topics: [] }]);
});

/** Calls that would wait for ever, on a broker whose topic "full" is held up by `stuck`. */
const WAITS = {
  "select": (_, options) => select({ channel: new Channel() }, options),
  "a channel's send": (_, options) => new Channel().send(1, options),
  "a channel's receive": (_, options) => new Channel().receive(options),
  "publish": ({ broker }, options) => broker.publish("full", 1, options),
  "publishAll": ({ broker }, options) => broker.publishAll("full", [1], options),
  "a subscription's receive": ({ broker }, options) => broker.subscribe("idle").receive(options),
  "a subscription's drain": ({ stuck }, options) => stuck.drain(options),
  "the broker's drain": ({ broker }, options) => broker.drain(options),
};

for (const [name, wait] of Object.entries(WAITS)) {
  Deno.test(`${name} takes an AbortController as its options, but no bare signal`, async () => {
    await using broker = new Broker({ defaults: { capacity: 1 }, closeTimeout: 1, onEvent() {} });
    const stuck = broker.subscribe("full", never);
    await broker.publish("full", 0);
    const stop = new AbortController();
    await assertRejects(() => wait({ broker, stuck }, stop.signal), TypeError, "options must be");
    const waiting = track(wait({ broker, stuck }, stop));
    await turn();
    stop.abort(new RangeError("stopped"));
    await assertRejects(() => waiting.promise, RangeError, "stopped");
  });
}
