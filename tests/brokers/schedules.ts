// Several brokers on one schedule.

import { assert, assertEquals } from "@std/assert";
import { DAY, payloads, record, topicStats } from "../conformance/harness.ts";
import { range } from "../support/data.ts";
import { realDelay, shiftClock, until } from "../support/waiting.ts";
import { errorsOf, replay, scenario, test } from "./harness.ts";

const KEEP = { defaults: { retention: { messages: 10_000 } } };

export const emptied = (broker, left = 0) =>
  until(async () => (await topicStats(broker)).scheduled === left || void await realDelay(20));

scenario("three brokers publish a backlog of due messages once and in order", async (site) => {
  await using author = await site.join(KEEP);
  // More than a page, and scheduled in another order than that of their times.
  const order = range(300).map((n) => n * 7 % 300);
  const first = Date.now() + 60_000;
  await Promise.all(order.map((n) => author.broker.schedule("t", n, { at: first + 200 * n })));
  await author.broker.close();

  using _ = shiftClock(DAY);
  await using one = await site.join();
  await using two = await site.join();
  await using three = await site.join();
  const all = [one, two, three];
  await Promise.all(all.map(({ broker }) => broker.subscribe("t", () => {}).ready));
  await emptied(one.broker);
  await Promise.all(all.map(({ broker }) => broker.drain()));
  assertEquals(payloads(await replay(one.broker)), range(300));
  assertEquals(all.flatMap(errorsOf), []);
});

test("a cancel that races with the due time wins or says it lost", KEEP, async (one, two) => {
  await Promise.all([one, two].map((broker) => broker.subscribe("t", () => {}).ready));
  await one.schedule("t", "last", { delay: DAY, id: "last" });
  const cancelled = await Promise.all(
    range(60).map(async (n) => {
      await realDelay(10 * n);
      const { id, at } = await one.schedule("t", n, { delay: 100 });
      await realDelay(Math.max(0, at - Date.now() + 3 * (n % 10) - 10));
      const results = await Promise.all([one, two].map((broker) => broker.unschedule("t", id)));
      assert(results.includes(false), `Both brokers cancelled ${n}`);
      return results.includes(true);
    }),
  );
  await emptied(one, 1);
  await Promise.all([one, two].map((broker) => broker.drain()));
  const published = payloads(await replay(one)).sort((a, b) => a - b);
  assertEquals(published, range(60).filter((n) => !cancelled[n]));
});

scenario("a schedule of thousands of messages over years is taken in order", async (site) => {
  await using author = await site.join(KEEP);
  const start = Date.now();
  // The gaps between the first ones grow from a second to most of a year.
  const times = range(2050).map((n) => start + DAY + (n < 26 ? 1000 * 2 ** n : (400 + n) * DAY));
  await Promise.all(
    range(2050).reverse().map((n) => author.broker.schedule("t", n, { at: times[n], id: `${n}` })),
  );
  await author.broker.close();

  // Each day's brokers know nothing of the schedule but what is stored.
  for (const due of [0, 13, 30]) {
    using _ = shiftClock(times[due] - 500 - Date.now());
    await using one = await site.join();
    await using two = await site.join();
    const { seen } = record(one.broker, "t", { from: "earliest" });
    await two.broker.subscribe("t", () => {}).ready;
    await until(() => seen.includes(due));
    await emptied(one.broker, 2050 - seen.length);
    const messages = await replay(one.broker);
    assertEquals(payloads(messages), range(Math.max(due + 1, messages.length)));
    for (const { payload, timestamp } of messages) assert(timestamp >= times[payload], payload);
    assertEquals([one, two].flatMap(errorsOf), []);
  }
});
