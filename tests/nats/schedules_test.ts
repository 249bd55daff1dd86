// Several brokers on one schedule. Those that are lost half way are in takeover_test.ts.

import { assert, assertEquals } from "@std/assert";
import { DAY, payloads, record, topicStats } from "../conformance/harness.ts";
import { range } from "../support/data.ts";
import { realDelay, until } from "../support/waiting.ts";
import { startLink } from "./link.ts";
import { join, natsTest, startServer } from "./server.ts";
import { errorsOf, replay, test } from "./support.ts";

const KEEP = { defaults: { retention: { messages: 10_000 } } };

const emptied = (broker, left = 0) =>
  until(async () => (await topicStats(broker)).scheduled === left || void await realDelay(20));

natsTest("three brokers publish a backlog of due messages once and in order", async () => {
  await using server = await startServer();
  await using author = await join(server, KEEP);
  // More than a page, and scheduled in another order than that of their times.
  const order = range(300).map((n) => n * 7 % 300);
  const first = Date.now() + 60_000;
  await Promise.all(order.map((n) => author.broker.schedule("t", n, { at: first + 200 * n })));
  await author.broker.close();

  using _ = shiftClock(DAY);
  await using one = await join(server);
  await using two = await join(server);
  await using three = await join(server);
  const all = [one, two, three];
  await Promise.all(all.map(({ broker }) => broker.subscribe("t", () => {}).ready));
  await emptied(one.broker);
  await Promise.all(all.map(({ broker }) => broker.drain()));
  assertEquals(payloads(await replay(one.broker)), range(300));
  assertEquals(all.flatMap(errorsOf), []);
});

function shiftClock(ms) {
  const { now } = Date;
  Date.now = () => now() + ms;
  return { [Symbol.dispose]: () => Date.now = now };
}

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

natsTest("a call that is held up does not replace a later message that is due", async () => {
  await using server = await startServer();
  await using link = await startLink(server);
  await using slow = await join(link);
  await using quick = await join(server, { defaults: { capacity: 1 } });
  // The topic is full, so what is due stays in the schedule.
  await quick.broker.createGroup("g", "t");
  await quick.broker.publish("t", "first");
  link.up = "hold";
  const earlier = slow.broker.schedule("t", "earlier", { delay: 0, id: "x" });
  await realDelay(20);
  await quick.broker.schedule("t", "later", { delay: 0, id: "x" });
  link.resume();
  await earlier;
  const { seen } = record(quick.broker, "t", { group: "g" });
  await emptied(quick.broker);
  await quick.broker.drain();
  assertEquals(seen.toSorted(), ["earlier", "first", "later"]);
});

natsTest("a schedule of thousands of messages over years is taken in order", async () => {
  await using server = await startServer();
  await using author = await join(server, KEEP);
  const start = Date.now();
  // The gaps between the first ones grow from a second to most of a year.
  const times = range(2050).map((n) => start + DAY + (n < 26 ? 1000 * 2 ** n : (400 + n) * DAY));
  await Promise.all(
    range(2050).reverse().map((n) => author.broker.schedule("t", n, { at: times[n], id: `${n}` })),
  );
  await author.broker.close();

  // Each day's brokers know nothing of the schedule but what the server tells them.
  for (const due of [0, 13, 30]) {
    using _ = shiftClock(times[due] - 500 - Date.now());
    await using one = await join(server);
    await using two = await join(server);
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

natsTest("large due messages behind a small one are read a few at a time", async () => {
  await using server = await startServer([], 'jetstream { store_dir: "$DIR" }\nmax_pending: 8MB');
  await using main = await join(server);
  const { seen } = record(main.broker, "t");
  const at = Date.now() + 1000;
  for (const n of range(16)) await main.broker.schedule("t", "x".repeat(n && 900_000), { at });
  await until(() => seen.length === 16);
  assertEquals(server.log.includes("Slow Consumer"), false);
});
