import { InvalidPayloadError } from "@sluice/broker";
import { assert, assertEquals, assertRejects, assertStrictEquals } from "@std/assert";
import { AsyncLocalStorage } from "node:async_hooks";
import { ODD_NAMES, range } from "../support/data.ts";
import { never, track, until } from "../support/waiting.ts";
import { AT_ONCE, fail, payloads, record, take, test, topicStats } from "./harness.ts";

test("a message carries what its receipt and its publisher said", async (t) => {
  const broker = t.open();
  const subscription = broker.subscribe("t");
  const headers = { trace: "abc" };
  const published = broker.publish("t", { n: 1 }, { key: "k", headers });
  headers.trace = "changed later";
  const receipt = await published;
  const { id } = receipt;
  assertEquals(receipt, { id, topic: "t", partition: 0, offset: 0, timestamp: t.time.now });
  const message = await subscription.receive();
  const data = { key: "k", headers: { trace: "abc" }, payload: { n: 1 }, attempt: 1, skipped: 0 };
  assertEquals(JSON.parse(JSON.stringify(message)), { ...receipt, ...data });
  assert(Object.isFrozen(message.headers));
  const { ack, nack, signal } = message;
  assertEquals([ack(), ack(), nack(), signal.aborted], [true, false, false, false]);
});

test("ids are unique across topics, partitions and the lives of a topic", async (t) => {
  const broker = t.open({ defaults: { partitions: 2 } });
  const receipts = await Promise.all(range(2400).map((n) => broker.publish(n < 9 ? "a" : "b", n)));
  await broker.deleteTopic("a");
  receipts.push(await broker.publish("a", 0));
  assertEquals([new Set(receipts.map(({ id }) => id)).size, receipts.at(-1).offset], [2401, 0]);
});

test("un-awaited publishes arrive in call order, through a full topic", async (t) => {
  const broker = t.open({ defaults: { capacity: 7 } });
  const [a, b] = [record(broker, "t"), record(broker, "t", {}, () => Promise.resolve())];
  const other = record(broker, "other");
  await Promise.all(range(100).map((n) => broker.publish("t", n)));
  await broker.drain();
  assertEquals([a.seen, b.seen, other.seen], [range(100), range(100), []]);
});

test("a handler runs in the context of subscribe, and never inside publish", async (t) => {
  const broker = t.open();
  const storage = new AsyncLocalStorage();
  const contexts = [];
  storage.run("subscriber", () =>
    broker.subscribe("t", async ({ attempt }) => {
      contexts.push(storage.getStore());
      await null;
      if (attempt === 1) fail();
    }, { retry: AT_ONCE }));
  await t.quiet();
  await storage.run("publisher", () => {
    const published = [broker.publish("t", 1), broker.publish("t", 2)];
    assertEquals(contexts, []);
    return Promise.all(published);
  });
  await broker.drain();
  assertEquals(contexts, Array(4).fill("subscriber"));
});

test("empty payloads arrive as they were", async (t) => {
  const broker = t.open();
  const subscription = broker.subscribe("t");
  const values = [null, undefined, 0, "", false, NaN, []];
  await broker.publishAll("t", values);
  assertEquals(payloads(await take(subscription, values.length)), values);
});

test("promises and functions are payloads like any other", "memory", async (t) => {
  const broker = t.open();
  const subscription = broker.subscribe("t");
  const values = [never(), () => {}, {}];
  await broker.publishAll("t", values);
  (await take(subscription, 3)).forEach(({ payload }, i) => assertStrictEquals(payload, values[i]));
});

test("what a subscriber does to its message reaches no one else", async (t) => {
  const broker = t.open({ topics: { t: { clone: true } } });
  const [a, b] = [broker.subscribe("t", { retry: AT_ONCE }), broker.subscribe("t")];
  const payload = { items: [1] };
  const published = broker.publish("t", payload);
  payload.items.push("publisher");
  const { id } = await published;
  const first = await a.receive();
  first.payload.items.push("subscriber");
  Object.assign(first, { id: "forged", offset: 99 }).nack();
  for (const message of [await a.receive(), await b.receive()]) {
    assertEquals([message.id, message.offset, message.payload], [id, 0, { items: [1] }]);
  }
  await assertRejects(() => broker.publish("t", () => {}), InvalidPayloadError, "cannot be cloned");
});

test("a schema checks each payload and changes none", async (t) => {
  const issues = [{ message: "not a number", path: [{ key: "order" }, "id"] }];
  const schemaOf = (validate) => ({ schema: { "~standard": { validate } } });
  const broker = t.open({
    topics: {
      t: schemaOf((value) => typeof value === "number" ? { value: "changed" } : { issues }),
      late: schemaOf(() => Promise.reject(new Error())),
    },
  });
  const subscription = broker.subscribe("t");
  const error = await assertRejects(
    () => broker.publish("t", "x"),
    InvalidPayloadError,
    '"order.id": not a number',
  );
  assertEquals([error.topic, error.issues], ["t", issues]);
  assertEquals((await broker.publish("t", 1)).offset, 0);
  assertEquals((await subscription.receive()).payload, 1);
  await assertRejects(() => broker.publish("late", 1), TypeError, "must be synchronous");
});

test("any text is an ordinary topic, group, key and header", async (t) => {
  const names = [...ODD_NAMES, "a.b", "a*b", "'; DROP TABLE x;--", "😀".repeat(255), "\ud800", "A"];
  const broker = t.open({ topics: Object.fromEntries(names.map((n) => [n, { capacity: 5 }])) });
  const subscriptions = names.map((name) => broker.subscribe(name, { group: name }));
  for (const [i, name] of names.entries()) {
    const text = ` ${name}\r\n\0%41 `;
    const headers = { [name]: text, [text]: "", "": name, "Nats-Msg-Id": "same" };
    await broker.publish(name, i, { key: text, headers });
    await broker.publish(name, i, { key: "" });
    const [first, second] = await take(subscriptions[i], 2);
    assertEquals([first.topic, first.key, first.payload, second.key], [name, text, i, ""]);
    assertEquals(Object.entries(first.headers).sort(), Object.entries(headers).sort());
  }
  assertEquals((await broker.stats()).topics.map(({ name }) => name).sort(), names.sort());
});

test("publishAll keys and counts what it takes from an async source", async (t) => {
  const broker = t.open();
  const subscription = broker.subscribe("t");
  const options = { key: (n) => `k${n}`, headers: { a: "b" } };
  assertEquals(await broker.publishAll("t", ReadableStream.from([1, 2]), options), 2);
  const got = (await take(subscription, 2)).map(({ key, headers }) => [key, headers.a]);
  assertEquals(got, [["k1", "b"], ["k2", "b"]]);
});

test("publishAll pulls one ahead of the room, and an abort closes its source", async (t) => {
  const broker = t.open({ defaults: { capacity: 3 } });
  const subscription = broker.subscribe("t");
  await subscription.ready;
  let [pulled, closed] = [0, false];
  function* source() {
    try {
      while (true) yield pulled++;
    } finally {
      closed = true;
    }
  }
  const stop = new AbortController();
  const all = broker.publishAll("t", source(), { signal: stop.signal });
  await until(async () => (await topicStats(broker)).published === 3);
  await t.quiet();
  stop.abort(new RangeError());
  await assertRejects(() => all, RangeError);
  assertEquals([pulled, closed], [4, true]);
  assertEquals(payloads(await take(subscription, 3)), [0, 1, 2]);
  assertEquals((await broker.publish("t", "next")).offset, 3);
});

test("publishAll stops at the first failure, and does not wait for a silent source", async (t) => {
  const broker = t.open();
  const { seen } = record(broker, "t");
  const key = (n) => n === 2 ? fail("no key") : "k";
  await assertRejects(() => broker.publishAll("t", range(5), { key }), Error, "no key");
  const stop = new AbortController();
  const silent = { [Symbol.asyncIterator]: () => ({ next: never, return: never }) };
  const all = track(broker.publishAll("t", silent, { signal: stop.signal }));
  stop.abort("stop");
  await until(() => all.value === "stop");
  await broker.drain();
  assertEquals(seen, [0, 1]);
});

test("publishAll on a full topic stops when its own key function aborts", async (t) => {
  const broker = t.open({ defaults: { capacity: 2 } });
  await broker.subscribe("t").ready;
  await broker.publishAll("t", range(2));
  const stop = new AbortController();
  const key = () => stop.abort(new RangeError());
  await assertRejects(() => broker.publishAll("t", [2], { key, signal: stop.signal }), RangeError);
  const { published, waitingPublishers } = await topicStats(broker);
  assertEquals([published, waitingPublishers], [2, 0]);
});
