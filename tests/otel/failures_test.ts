import { Broker } from "@sluice/broker";
import { openTelemetry } from "@sluice/broker/otel";
import { assertEquals, assertMatch, assertThrows } from "@std/assert";
import { AT_ONCE, fail, take } from "../conformance/harness.ts";
import { api, test } from "./support.ts";

/** The real API, with every call of a method of that name throwing, before its work or after. */
function broken(value, name, late) {
  if (Object(value) !== value) return value;
  return new Proxy({}, {
    get(_, key) {
      const part = value[key];
      if (typeof part !== "function") {
        return key === "ROOT_CONTEXT" ? part : broken(part, name, late);
      }
      return (...args) => {
        if (key === name && !late) fail("broken");
        const result = part.apply(value, args);
        if (key === name) fail("broken");
        return /^(get(Tracer|Meter)|create[CH]|startSpan)/.test(key)
          ? broken(result, name, late)
          : result;
      };
    },
  });
}

const METHODS = `getTracer getMeter createCounter createHistogram createObservableGauge
  addBatchObservableCallback removeBatchObservableCallback active with inject extract getSpan setSpan
  startSpan setAttributes setStatus recordException end add record`.split(/\s+/);

test("whichever call fails, messages go their way and one error is raised", async (t) => {
  for (const [method, late] of METHODS.flatMap((name) => [[name, false], [name, true]])) {
    const broker = t.open({}, broken(api, method, late));
    const seen = [];
    broker.subscribe("t", ({ payload, attempt }) => {
      seen.push(`${payload}${attempt}`);
      if (payload === "a") fail("own");
    }, { retry: { ...AT_ONCE, maxAttempts: 2 } });
    assertEquals((await broker.publish("t", "a")).offset, 0);
    assertEquals(await broker.publishAll("t", ["b"]), 1);
    await broker.schedule("t", "c", { delay: 0 });
    await broker.close();
    const [{ error }] = await broker.deadLetters.list();
    assertEquals([seen, error.message], [["a1", "a2", "b1", "c1"], "own"], method);
    assertEquals(t.errors.length, 1, method);
    assertMatch(t.errors.pop(), /Telemetry has failed.*broken/);
  }
});

test("a span processor that throws breaks nothing", async (t) => {
  t.processor.onEnd = () => fail("broken");
  const broker = t.open();
  const messages = broker.subscribe("t");
  await broker.publishAll("t", [1, 2]);
  await take(messages, 2);
  assertEquals((await broker.stats()).topics[0].subscriptions[0].acknowledged, 2);
  assertMatch(t.errors.pop(), /broken/);
});

Deno.test("otel: without an SDK, a message gets no headers", async () => {
  await using broker = new Broker({ telemetry: openTelemetry(api) });
  const messages = broker.subscribe("t");
  await broker.publish("t", 1);
  assertEquals((await take(messages, 1))[0].headers, {});
});

Deno.test("otel: what is not the API, or not made from it, is refused", () => {
  for (const wrong of [undefined, api.trace, api.default]) {
    assertThrows(() => openTelemetry(wrong), TypeError, "import * as api");
  }
  assertThrows(() => new Broker({ telemetry: api }), TypeError, "made by openTelemetry()");
});
