// Idempotency keys across brokers.

import { assertEquals } from "@std/assert";
import { payloads } from "../conformance/harness.ts";
import { range } from "../support/data.ts";
import { replay, test } from "./harness.ts";

const SPREAD = { defaults: { retention: { messages: 10_000 }, partitions: 3 } };

const byNumber = (a, b) => a - b;
export const repeatOf = ({ id, topic, partition, offset, timestamp }) => (
  { id, topic, partition, offset, timestamp, duplicate: true }
);

test("two brokers that publish a key at once get one message", SPREAD, async (one, two) => {
  const race = (n) =>
    Promise.all([one, two].map((broker, by) => {
      return broker.publish("t", [n, by], { idempotencyKey: `k${n}` });
    }));
  const pairs = [];
  for (const n of range(20)) pairs.push(await race(n));
  pairs.push(...await Promise.all(range(100, 20).map(race)));

  const messages = (await replay(one)).sort((a, b) => a.payload[0] - b.payload[0]);
  assertEquals(messages.map(({ payload: [n] }) => n), range(120));
  for (const message of messages) {
    const [n, by] = message.payload;
    const { duplicate: _, ...receipt } = repeatOf(message);
    assertEquals([pairs[n][by], pairs[n][1 - by]], [receipt, repeatOf(message)]);
  }
});

test("batches that share keys store each once", SPREAD, async (one, two) => {
  const options = { idempotencyKey: (n) => `k${n}` };
  const [odd, all] = [range(150).map((n) => 2 * n + 1), range(300)];
  for (const [round, theirs] of [all, all.toReversed(), odd].entries()) {
    const publish = (broker, numbers) =>
      broker.publishAll("t", numbers.map((n) => 300 * round + n), options);
    assertEquals(await Promise.all([publish(one, all), publish(two, theirs)]), [
      300,
      theirs.length,
    ]);
  }
  assertEquals(payloads(await replay(one)).sort(byNumber), range(900));
});
