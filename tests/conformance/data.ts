// Payloads, headers and errors arrive as they were sent.

import { Buffer } from "node:buffer";
import { runInNewContext } from "node:vm";
import { InvalidPayloadError } from "@sluice/broker";
import { assert, assertEquals, assertRejects, assertStringIncludes } from "@std/assert";
import { range } from "../support/data.ts";
import { until } from "../support/waiting.ts";
import { AT_ONCE, fail, payloads, take, test } from "./harness.ts";

for (const [when, retry] of Object.entries({ "at once": AT_ONCE, "later": { minTimeout: 10 } })) {
  for (const clone of [false, true]) {
    const name = `each retry ${when} sees what was published, with clone: ${clone}`;
    test(name, !clone && "durable", async (t) => {
      const broker = t.open({ defaults: { clone } });
      const seen = [];
      broker.subscribe("t", ({ payload }) => {
        seen.push(payload.n);
        payload.n *= 100;
        fail();
      }, { group: "g", retry: { ...retry, maxAttempts: 3 } });
      await broker.publish("t", { n: 12 });
      await t.fastForward(() => t.events("dead-letter").length === 1);
      await broker.deadLetters.redrive();
      await t.fastForward(() => t.events("dead-letter").length === 2);
      const told = [...t.events("retry"), ...t.events("dead-letter").map(({ letter }) => letter)];
      assertEquals([...seen, ...told.map(({ message }) => message.payload.n)], Array(12).fill(12));
    });
  }
}

test("a payload that is a view of stored bytes is new at each attempt", "durable", async (t) => {
  const broker = t.open({}, { codec: { encode: (bytes) => bytes, decode: (bytes) => bytes } });
  const stop = new AbortController();
  const first = broker.subscribe("t", { group: "g", retry: AT_ONCE, signal: stop.signal });
  await broker.publish("t", Uint8Array.of(1));
  const seen = [];
  const look = (message) => (seen.push(message.payload[0]++), message);
  look(await first.receive()).nack();
  look(await first.receive());
  stop.abort();
  look(await broker.subscribe("t", { group: "g" }).receive()).deadLetter();
  await until(() => t.events("dead-letter").length === 1);
  look((await broker.deadLetters.list())[0].message);
  assertEquals(seen, [1, 1, 1, 1]);
});

test("clone refuses an instance that would arrive empty, with its path", async (t) => {
  class Secret {
    #value = 1;
    get value() {
      return this.#value;
    }
  }
  class Point {
    x = 1;
  }
  const broker = t.open({ defaults: { clone: true } });
  const subscription = broker.subscribe("t");
  for (
    const [payload, path] of [
      [new Secret(), []],
      [{ a: [1, new URL("https://example.com/")] }, ["a", 1]],
      [{ headers: new Headers({ a: "b" }) }, ["headers"]],
      [new Map([["k", { deep: new Secret() }]]), [0, 1, "deep"]],
      [new Set([1, new Secret()]), [1]],
    ]
  ) {
    const { issues } = await assertRejects(() => broker.publish("t", payload), InvalidPayloadError);
    assertEquals(issues[0].path, path);
  }
  await broker.publish("t", [new Point(), {}, Object.create(null), new Map()]);
  assertEquals((await subscription.receive()).payload, [{ x: 1 }, {}, {}, new Map()]);
});

test("clone takes a cycle, and a value that is referred to often", "memory", async (t) => {
  const broker = t.open({ defaults: { clone: true } });
  const subscription = broker.subscribe("t");
  const cycle = { shared: range(60).reduce((inner) => [inner, inner], []) };
  cycle.self = cycle;
  await broker.publish("t", cycle);
  const { payload } = await subscription.receive();
  assert(payload.self === payload && payload !== cycle);
});

test("a value is stored by its kind, whatever made it", "durable", async (t) => {
  const broker = t.open({ defaults: { retention: {} } });
  const source = `({ list: [1], at: new Date(5), set: new Set([2]), map: new Map([[3, {}]]),
    bytes: Uint8Array.of(4) })`;
  await broker.publishAll("t", [
    { file: Buffer.from("héllo") },
    Object.assign(Object.create({}), { a: 1 }),
    Object.assign(Object.create(Object.create(null)), { b: 2 }),
    runInNewContext(source),
  ]);
  const from = runInNewContext("new Date(0)");
  assertEquals(payloads(await take(broker.subscribe("t", { from }), 4)), [
    { file: Buffer.from("héllo") },
    { a: 1 },
    { b: 2 },
    {
      list: [1],
      at: new Date(5),
      set: new Set([2]),
      map: new Map([[3, {}]]),
      bytes: Uint8Array.of(4),
    },
  ]);
  const impostor = runInNewContext("new (class Map { size = 1 })()");
  for (const refused of [Object.create({ inherited: 1 }), impostor]) {
    await assertRejects(() => broker.publish("t", refused), InvalidPayloadError, "an instance of");
  }
});

test("a header that is undefined is left out", async (t) => {
  const broker = t.open();
  const subscription = broker.subscribe("t");
  await broker.publish("t", 1, { headers: { trace: undefined, kept: "yes" } });
  await broker.publishAll("t", [2], { headers: { trace: undefined } });
  assertEquals((await take(subscription, 2)).map(({ headers }) => headers), [{ kept: "yes" }, {}]);
});

/** Returns what a letter has of `thrown`, and the line that the log has. */
async function deadLettered(t, thrown) {
  const broker = t.open();
  broker.subscribe("t", () => Promise.reject(thrown), { retry: { maxAttempts: 1 } });
  await broker.publish("t", 1);
  await broker.drain();
  const [{ error }] = await broker.deadLetters.list();
  await broker.deadLetters.remove();
  await broker.close();
  return { error, line: t.events("dead-letter").at(-1).description };
}

test("a letter keeps an error's causes and properties, and the log has the root", async (t) => {
  const refused = Object.assign(new Error("connect ECONNREFUSED"), { port: 443, at: new Date(1) });
  const cause = new AggregateError([refused, "timed out"], "no address answered", {
    cause: refused,
  });
  const thrown = Object.assign(new TypeError("fetch failed", { cause }), { body: { code: 7n } });
  const { error, line } = await deadLettered(t, thrown);
  const [first, second] = error.cause.errors;
  assertEquals([error.name, error.stack, error.body], ["TypeError", thrown.stack, { code: 7n }]);
  assert(error.cause instanceof AggregateError);
  assertEquals([first.message, first.port, +first.at], ["connect ECONNREFUSED", 443, 1]);
  assertEquals(second, "timed out");
  assertStringIncludes(line, "TypeError: fetch failed, caused by Error: connect ECONNREFUSED");
});

test("a thrown object that is no error stays text, with its message", "durable", async (t) => {
  const cyclic = { message: "out of stock" };
  cyclic.self = cyclic;
  const hidden = Object.create({ message: "out of stock" });
  const buried = { body: "x".repeat(20_000), message: "out of stock" };
  for (const thrown of [{ message: "out of stock", status: 409 }, cyclic, hidden, buried]) {
    const { error, line } = await deadLettered(t, thrown);
    assertEquals(typeof error, "string");
    assertStringIncludes(error, "out of stock");
    assertStringIncludes(line, "out of stock");
  }
});

test("what is stored of an error is bounded, whatever it refers to", "durable", async (t) => {
  const many = range(5000).map(() => new Error("x".repeat(10_000)));
  const thrown = Object.assign(new AggregateError(many, "all failed"), {
    code: "E_MANY",
    huge: "x".repeat(2 ** 21),
    socket: new WeakMap(),
    retry() {},
  });
  thrown.cause = runInNewContext('new RangeError("from afar")');
  thrown.cause.cause = thrown;
  Object.defineProperty(thrown, "broken", { enumerable: true, get: fail });
  const { error } = await deadLettered(t, thrown);
  assertEquals(["code", "huge", "socket", "retry"].filter((key) => key in error), ["code"]);
  assertEquals([error.cause.name, error.cause.cause], ["RangeError", undefined]);
  assert(error.errors.length > 0 && error.errors.length < 10);
});

test("a stream with manual acks loses nothing when its sink fails", async (t) => {
  const broker = t.open({ defaults: { partitions: 3 } });
  await broker.createGroup("g", "t");
  await broker.publishAll("t", range(30));
  const written = [];
  const pipe = (failAt) =>
    ReadableStream.from(broker.subscribe("t", { group: "g", ack: "manual", until: "end" }))
      .pipeThrough(new TransformStream({}, { highWaterMark: 8 }, { highWaterMark: 8 }))
      .pipeTo(
        new WritableStream({
          write(message) {
            if (written.length === failAt) fail("disk full");
            written.push(message.payload);
            message.ack();
          },
        }),
      );
  await assertRejects(() => pipe(5), Error, "disk full");
  await t.quiet();
  await pipe(Infinity);
  assertEquals(written.sort((a, b) => a - b), range(30));
});

test("limits as large as 1e18 are stored", "durable", async (t) => {
  const limits = { capacity: 1e18, maxWaiting: 1e18, retention: { messages: 1e18, age: 1e18 } };
  const first = t.open();
  await first.createTopic("t", limits);
  await first.publish("t", "kept");
  await first.close();
  assertEquals((await t.open().subscribe("t", { from: "earliest" }).receive()).payload, "kept");
});
