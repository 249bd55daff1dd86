// A store of format 1, as its release wrote it. make_format_1.ts shows what is in it.

import { TopicFullError } from "@sluice/broker";
import { assertEquals, assertRejects } from "@std/assert";
import { payloads, record, take, topicStats } from "../conformance/harness.ts";
import { range } from "../support/data.ts";
import { receiptOf } from "../support/fixtures.ts";
import { until, withinPatience } from "../support/waiting.ts";
import { startServerOn } from "./fixtures.ts";
import { join, natsTest } from "./server.ts";

const USERS = "user:é/1";
const order = (id) => ({ id, at: new Date(id), total: 10n, tags: new Set([Uint8Array.of(id)]) });

/** Runs `check` on a copy of the store, with a function that returns a topic's receipts. */
function test(name, check) {
  natsTest(`format 1: ${name}`, async () => {
    await using server = await startServerOn("tests/nats/format_1.tar.gz");
    const receipts = JSON.parse(Deno.readTextFileSync(`${server.dir}/receipts.json`));
    const receiptsOf = (name) => receipts.filter(({ topic }) => topic === name);
    await using main = await join(server);
    await withinPatience(check(main.broker, receiptsOf));
    assertEquals(main.events.filter(({ type }) => type === "error"), []);
  });
}

const byPlace = (a, b) => a.topic.localeCompare(b.topic) || a.offset - b.offset;

async function historyOf(broker, topic) {
  const replay = broker.subscribe(topic, { from: "earliest", until: "end" });
  return (await Array.fromAsync(replay)).sort(byPlace);
}

test("history keeps its ids, keys, headers and values", async (broker, receiptsOf) => {
  const orders = await historyOf(broker, "orders.eu");
  assertEquals(orders.map(receiptOf), receiptsOf("orders.eu"));
  assertEquals(
    orders.map(({ payload, key, headers }) => [payload, key, headers]),
    range(5).map((id) => [order(id), `é\n${id}`, { source: "web" }]),
  );
  const users = await historyOf(broker, USERS);
  assertEquals([payloads(users), users.map(receiptOf)], [range(6, 3), receiptsOf(USERS).slice(3)]);
});

test("topics keep their options, and keys their partitions", async (broker, receiptsOf) => {
  await broker.publishAll(USERS, range(3, 9));
  assertEquals((await topicStats(broker, USERS)).partitions.length, 3);
  assertEquals(payloads(await historyOf(broker, USERS)), range(6, 6));

  await broker.publish("mail", "the last that fits", { wait: false });
  await assertRejects(() => broker.publish("mail", "more", { wait: false }), TopicFullError);

  for (const [n, { partition }] of receiptsOf("sms").entries()) {
    assertEquals((await broker.publish("sms", null, { key: `k${n}` })).partition, partition);
  }
});

test("a group resumes with its backlog and its spent attempts", async (broker, receiptsOf) => {
  const backlog = await take(broker.subscribe("orders.eu", { group: "billing" }), 3);
  assertEquals(backlog.map(receiptOf), receiptsOf("orders.eu").slice(2));
  assertEquals(backlog.map(({ attempt }) => attempt), [3, 1, 1]);
});

test("a group over two topics keeps both", async (broker, receiptsOf) => {
  const stranger = broker.subscribe("mail", { group: "senders" });
  await assertRejects(() => stranger.ready, TypeError, "must agree");
  const backlog = await take(broker.subscribe(["mail", "sms"], { group: "senders" }), 6);
  assertEquals(backlog.sort(byPlace).map(receiptOf), ["mail", "sms"].flatMap(receiptsOf));
  assertEquals(payloads(backlog), ["mail 0", "mail 1", "sms 0", "sms 1", "sms 2", "sms 3"]);
});

test("publishing goes on at the next offset", async (broker, receiptsOf) => {
  for (const topic of ["orders.eu", USERS, "prints"]) {
    const { seen, subscription } = record(broker, topic);
    await subscription.ready;
    const publish = (n) => broker.publish(topic, n, { key: "k" });
    const receipts = [await publish(0), ...await Promise.all(range(50, 1).map(publish))];
    assertEquals(receipts.map(({ offset }) => offset), range(51, receiptsOf(topic).length));
    await subscription.drain();
    assertEquals(seen, range(51));
  }
});

test("dead letters are whole, and can be redriven", async (broker, receiptsOf) => {
  const letters = await broker.deadLetters.list();
  assertEquals(
    letters.map((
      { message, subscription, attempts },
    ) => [receiptOf(message), subscription, attempts]),
    [[receiptsOf("orders.eu")[1], "billing", 1], [receiptsOf("prints")[0], "printer", 1]],
  );
  const [{ message, error }, jam] = letters;
  assertEquals(
    [message.payload, message.key, message.headers, error.name, error.message, jam.error],
    [order(1), "é\n1", { source: "web" }, "RangeError", "no stock", "jammed"],
  );

  const billing = record(broker, "orders.eu", { group: "billing" });
  const printer = record(broker, "prints", { name: "printer" });
  await Promise.all([billing.subscription.ready, printer.subscription.ready]);
  assertEquals(await broker.deadLetters.redrive(), 2);
  await until(async () => (await broker.deadLetters.list()).length === 0);
  await broker.drain();
  assertEquals(billing.seen.sort((a, b) => a.id - b.id), range(4, 1).map(order));
  assertEquals(printer.seen, [new Map([["pages", NaN]])]);
});
