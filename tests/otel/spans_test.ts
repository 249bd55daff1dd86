import { TopicFullError } from "@sluice/broker";
import { assert, assertEquals, assertRejects } from "@std/assert";
import { FakeTime } from "@std/testing/time";
import { AT_ONCE, fail, take } from "../conformance/harness.ts";
import { range } from "../support/data.ts";
import { never, turn, until } from "../support/waiting.ts";
import { api, ENGINES, idOf, inSpan, outcomeOf, parentOf, test } from "./support.ts";

const { SpanKind, SpanStatusCode } = api;

test("each attempt is a child of the send, and is active in its handler", async (t) => {
  const broker = t.open();
  const active = [];
  await broker.subscribe("t", async ({ attempt }) => {
    await turn();
    active.push(idOf(api.trace.getActiveSpan()));
    if (attempt === 1) throw new RangeError("too soon");
  }, { group: "g", name: "first", retry: AT_ONCE }).ready;
  let receipt;
  const outer = await inSpan(async () => receipt = await broker.publish("t", "secret"));
  await broker.drain();

  const [[send], [failed, done]] = [t.spans("send t"), t.spans("process t")];
  assertEquals([send, failed, done].map(parentOf), [outer, send, send].map(idOf));
  assertEquals([send.kind, done.kind], [SpanKind.PRODUCER, SpanKind.CONSUMER]);
  assertEquals(active, [failed, done].map(idOf));
  assertEquals(failed.status, { code: SpanStatusCode.ERROR, message: "RangeError: too soon" });
  assertEquals(failed.events[0].attributes["exception.message"], "too soon");
  assertEquals([failed.attributes["error.type"], outcomeOf(failed)], ["RangeError", "retried"]);
  assertEquals(done.status.code, SpanStatusCode.UNSET);
  const common = (operation) => ({
    "messaging.system": "sluice",
    "messaging.operation.name": operation,
    "messaging.operation.type": operation,
    "messaging.destination.name": "t",
    "messaging.destination.partition.id": "0",
    "messaging.message.id": receipt.id,
    "sluice.offset": 0,
  });
  assertEquals(send.attributes, common("send"));
  assertEquals(done.attributes, {
    ...common("process"),
    "messaging.consumer.group.name": "g",
    "messaging.destination.subscription.name": "g",
    "sluice.member": "first",
    "sluice.attempt": 2,
    "sluice.outcome": "acknowledged",
  });
}, ENGINES);

test("a scheduled message and a redriven letter stay in their trace", async (t) => {
  const broker = t.open();
  let mended = false;
  await broker.subscribe("t", ({ deadLetter }) => mended || deadLetter("no"), { name: "s" }).ready;
  const { at } = await broker.schedule("t", 1, { delay: 1, id: "wait", headers: { a: "b" } });
  const [letter] = await until(async () => {
    const letters = await broker.deadLetters.list();
    return letters.length > 0 && letters;
  });
  assertEquals(Object.keys(letter.message.headers), ["a", "traceparent"]);
  mended = true;
  await broker.deadLetters.redrive();
  await broker.drain();
  const [send] = t.spans("send t");
  assertEquals(send.attributes["sluice.schedule.id"], "wait");
  assertEquals(send.attributes["sluice.schedule.at"], at);
  assertEquals(t.spans("process t").map((span) => [parentOf(span), outcomeOf(span)]), [
    [idOf(send), "dead-lettered"],
    [idOf(send), "acknowledged"],
  ]);
}, ENGINES);

test("in a loop, a span runs from the hand-over to the verdict", async (t) => {
  const broker = t.open();
  const messages = broker.subscribe("t");
  await messages.ready;
  await broker.publishAll("t", range(3));
  const counts = () => [t.started.length - 1, t.spans("process t").length];
  const seen = [counts()];
  for await (const { payload } of messages) {
    seen.push(counts());
    if (payload === 2) break;
  }
  assertEquals([...seen, counts()], [[0, 0], [1, 0], [2, 1], [3, 2], [3, 3]]);
  assertEquals(t.spans("process t").map(outcomeOf), ["acknowledged", "acknowledged", "retried"]);
  const [send] = t.spans("send t");
  assertEquals(send.attributes["messaging.batch.message_count"], 3);
  assertEquals(t.spans("process t").map(parentOf), [send, send, send].map(idOf));
}, ENGINES);

test("every way for an attempt to end ends its span", async (t) => {
  using time = new FakeTime();
  const broker = t.open();
  const handlers = {
    putOff: ({ nack }) => nack("busy", { delay: 1e6, countAttempt: false }),
    bare: ({ nack }) => nack(),
    spent: () => fail(),
    late: never,
    stopped: never,
  };
  for (const [name, handler] of Object.entries(handlers)) {
    const ackTimeout = name === "late" ? 10 : undefined;
    const retry = { minTimeout: 1e6, maxAttempts: name === "spent" ? 1 : 2 };
    broker.subscribe("t", handler, { name, ackTimeout, retry });
  }
  await broker.publish("t", 1);
  await turn();
  time.tick(10);
  await broker.close({ timeout: 0 });
  const rowOf = (span) => [
    span.attributes["messaging.destination.subscription.name"],
    outcomeOf(span),
    span.attributes["error.type"],
    span.events.length,
  ];
  assertEquals(t.spans("process t").map(rowOf), [
    ["putOff", "put-off", "_OTHER", 1],
    ["bare", "retried", "_OTHER", 0],
    ["spent", "dead-lettered", "Error", 1],
    ["late", "retried", "TimeoutError", 1],
    ["stopped", "returned", undefined, 0],
  ]);
});

test("a batch has no parent, and links to the send of each message", async (t) => {
  const broker = t.open();
  const batches = broker.subscribe("t").batches({ size: 1000 });
  await broker.publishAll("t", range(3));
  await broker.publish("t", 3);
  await inSpan(async () => (await batches.next()).value.ack());
  const [batch] = t.spans("process t");
  assertEquals(parentOf(batch), undefined);
  assertEquals(batch.attributes["messaging.batch.message_count"], 4);
  assertEquals(batch.links.map(({ context }) => context.spanId), t.spans("send t").map(idOf));
  await batches.return();
});

test("a message without a context starts a trace, and not in the subscriber's", async (t) => {
  const [traced, plain] = [t.open(), t.open({ telemetry: undefined })];
  await inSpan(() => traced.subscribe("t", () => {}).ready);
  await plain.publish("t", 1);
  await plain.publish("t", 2, { headers: { traceparent: "00-nonsense" } });
  await until(() => t.spans("process t").length === 2);
  assertEquals(t.spans("process t").map(parentOf), [undefined, undefined]);
}, ["shared sqlite"]);

test("a context in the caller's headers decides the trace", async (t) => {
  const broker = t.open();
  const [first, second] = [broker.subscribe("first"), broker.subscribe("second")];
  const baggage = api.propagation.createBaggage({ tenant: { value: "7" } });
  const context = api.propagation.setBaggage(api.ROOT_CONTEXT, baggage);
  await api.context.with(context, () => broker.publish("first", 1));
  const [{ headers }] = await take(first, 1);
  await broker.publish("second", 1, { headers });
  const outer = await inSpan(() => broker.publish("second", 2, { headers }));

  const [[origin], [passed, nested]] = [t.spans("send first"), t.spans("send second")];
  assertEquals([passed, nested].map(parentOf), [origin, origin].map(idOf));
  assertEquals(nested.links.map(({ context }) => context.spanId), [idOf(outer)]);
  assertEquals((await take(second, 2)).map(({ headers }) => headers.baggage), [
    "tenant=7",
    "tenant=7",
  ]);
  assertEquals(t.spans("process second").map(parentOf), [passed, nested].map(idOf));
});

test("a handler that passes its headers on is the parent of its send", async (t) => {
  const broker = t.open();
  broker.subscribe("first", ({ headers }) => broker.publish("second", 1, { headers }));
  await broker.publish("first", 1);
  await broker.drain();
  const [send] = t.spans("send second");
  assertEquals([parentOf(send), send.links], [idOf(t.spans("process first")[0]), []]);
});

test("a batch records the messages that are dead-lettered out of it", async (t) => {
  const broker = t.open();
  const batches = broker.subscribe("t").batches({ size: 2 });
  await broker.publishAll("t", range(2));
  const { value: batch } = await batches.next();
  batch[0].deadLetter(new RangeError("bad"));
  batch.ack();
  const [{ attributes, events }] = t.spans("process t");
  assertEquals(attributes["error.type"], "RangeError");
  assertEquals(events.map(({ attributes }) => attributes["exception.message"]), ["bad"]);
  await batches.return();
});

test("a send records its refusal, and says if it was a repeat", async (t) => {
  const broker = t.open({ defaults: { capacity: 1 } });
  broker.subscribe("t");
  await broker.publish("t", 1, { idempotencyKey: "k" });
  await broker.publish("t", 1, { idempotencyKey: "k" });
  await assertRejects(() => broker.publish("t", 2, { wait: false }), TopicFullError);
  const [first, repeat, refused] = t.spans("send t").map(({ attributes }) => attributes);
  assertEquals([first["sluice.duplicate"], repeat["sluice.duplicate"]], [undefined, true]);
  assertEquals(refused["error.type"], "TopicFullError");
});

test("bad arguments are refused as they are without telemetry", async (t) => {
  const calls = [
    (broker) => broker.publish("a\n", 1),
    (broker) => broker.publish(Symbol(), 1),
    (broker) => broker.publish("t", 1, null),
    (broker) => broker.publish("t", 1, AbortSignal.abort()),
    (broker) => broker.publish("t", 1, { headers: new Headers() }),
    (broker) => broker.publish("t", 1, { headers: { traceparent: 1 } }),
    (broker) => broker.publishAll("t", "text"),
    (broker) => broker.schedule("t", 1),
  ];
  for (const call of calls) {
    const { message } = await assertRejects(() => call(t.open({ telemetry: undefined })));
    assertEquals((await assertRejects(() => call(t.open()))).message, message);
  }
  assert(t.started.every(({ name }) => name === "send t"));
});
