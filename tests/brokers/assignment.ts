// Where each partition of a group belongs to one broker at a time.

import { assertEquals } from "@std/assert";
import { payloads, record, subscriptionStats, take } from "../conformance/harness.ts";
import { range } from "../support/data.ts";
import { until } from "../support/waiting.ts";
import { test } from "./harness.ts";

const [ONE, TWO, FOUR] = [1, 2, 4].map((partitions) => {
  return { needs: "assigned", defaults: { partitions } };
});

for (const order of ["partition", "key", "none"]) {
  const options = { group: "g", order };

  test(`order ${order}: partitions are spread evenly`, FOUR, async (one, two) => {
    const shares = [one, two].map((broker) => {
      const share = [];
      broker.subscribe("t", ({ partition }) => void share.push(partition), options);
      return share;
    });
    await until(async () => {
      for (const share of shares) share.length = 0;
      await one.publishAll("t", range(4));
      await until(() => shares.flat().length >= 4);
      assertEquals(shares.flat().sort(), range(4));
      return shares.every((share) => share.length === 2);
    });
  });

  test(
    `order ${order}: on one partition, another stands by`,
    ONE,
    async (one, two) => {
      const first = record(one, "t", options);
      await one.publish("t", 0);
      await one.drain();
      const second = record(two, "t", options);
      await two.publishAll("t", range(20, 1));
      await two.drain();
      assertEquals([first.seen, second.seen], [range(21), []]);
      first.subscription.unsubscribe();
      await one.publish("t", 21);
      await two.drain();
      assertEquals(second.seen, [21]);
    },
  );
}

test(
  "a busy member gives another broker its share",
  FOUR,
  async (one, two) => {
    const busy = one.subscribe("t", { group: "g" });
    await one.publishAll("t", range(4));
    const first = await busy.receive();
    // The other's share may include the partition that is in hand.
    const [other] = await take(two.subscribe("t", { group: "g", ack: "manual" }), 1);
    assertEquals([other.attempt, new Set(payloads([first, other])).size], [1, 2]);
  },
);

test(
  "a partition moves only once nothing of it is in hand",
  TWO,
  async (one, two, site) => {
    const options = { group: "g", order: "none" };
    const gate = Promise.withResolvers();
    const first = record(one, "t", { ...options, concurrency: 2 }, () => gate.promise);
    await one.publishAll("t", range(2));
    await until(() => first.seen.length === 2);
    const second = record(two, "t", options);
    await two.publishAll("t", range(20, 2));
    await until(async () => (await subscriptionStats(one, "g")).members === 2);
    await site.flush();
    await two.stats();
    assertEquals(second.seen, []);
    gate.resolve();
    await Promise.all([one.drain(), two.drain()]);
    assertEquals([first.seen.length, second.seen.length], [12, 10]);
    assertEquals(new Set([...first.seen, ...second.seen]), new Set(range(22)));
  },
);
