// History by age, for topics that no one uses and under a clock that is wrong.

import { assert, assertEquals } from "@std/assert";
import { range } from "../support/data.ts";
import { DAY, HOUR, payloads, test } from "./harness.ts";

const YEAR = 365 * DAY;

async function history(broker, from = "earliest") {
  return payloads(await Array.fromAsync(broker.subscribe("t", { from, until: "end" })));
}

async function publishAt(t, shift, broker, payload) {
  using _ = t.shiftClock(shift);
  return await broker.publish("t", payload);
}

for (const restarts of [false, true]) {
  const [where, needs] = restarts ? [", across restarts", ["durable", "owner"]] : ["", "owner"];
  const opener = (t, retention) => async (broker?) => {
    if (broker && !restarts) return broker;
    await broker?.close();
    return t.open({ defaults: { retention } });
  };

  test(`one publish a year ahead does not stop retention by age${where}`, needs, async (t) => {
    const reopen = opener(t, { age: DAY });
    let broker = await reopen();
    await publishAt(t, YEAR, broker, "ahead");
    broker = await reopen(broker);
    assertEquals((await broker.publish("t", "first")).timestamp, Date.now());
    t.time.tick(DAY / 2);
    await broker.publish("t", "second");
    broker = await reopen(broker);
    assertEquals(await history(broker), ["ahead", "first", "second"]);
    t.time.tick(DAY / 2 + 1);
    assertEquals(await history(broker), ["second"]);
  });

  for (const [name, shift] of Object.entries({ "a year": YEAR, "two hours": 2 * HOUR })) {
    test(`a Date finds its place around publishes ${name} ahead${where}`, needs, async (t) => {
      const reopen = opener(t, {});
      let broker = await reopen();
      const start = Date.now();
      for (const n of range(12)) {
        await publishAt(t, n >= 3 && n < 9 ? shift : 0, broker, n);
        t.time.tick(HOUR / 10);
        broker = await reopen(broker);
      }
      t.time.tick(DAY);
      for (const n of [1, 3, 10, 11]) {
        assertEquals(await history(broker, new Date(start + n * HOUR / 10)), range(12 - n, n));
      }
    });
  }

  test(`a Date still finds its place once a wrong day has come${where}`, needs, async (t) => {
    const reopen = opener(t, {});
    let broker = await reopen();
    const start = Date.now();
    await publishAt(t, 2 * DAY, broker, "ahead");
    for (const hour of [0, 12, 24, 36, 48, 60]) {
      broker = await reopen(broker);
      await broker.publish("t", hour);
      t.time.tick(12 * HOUR);
    }
    assertEquals(await history(broker, new Date(start + 30 * HOUR)), [36, 48, 60]);
  });

  test(`a clock that is years behind for a while expires nothing${where}`, needs, async (t) => {
    const reopen = opener(t, { age: DAY });
    let broker = await reopen();
    await broker.publish("t", "before");
    await publishAt(t, -20 * YEAR, broker, "behind");
    broker = await reopen(broker);
    t.time.tick(HOUR);
    await broker.publish("t", "after");
    assertEquals(await history(broker), ["before", "behind", "after"]);
    t.time.tick(DAY - 1);
    assertEquals(await history(broker), ["after"]);
  });
}

test("timestamps do not fall for a correction of under an hour", "owner", async (t) => {
  const broker = t.open();
  const ahead = await publishAt(t, HOUR - 1, broker, 1);
  assertEquals((await broker.publish("t", 2)).timestamp, ahead.timestamp);
});

test("a topic that is never used again lets go of its old history", "memory", async (t) => {
  const broker = t.open({ defaults: { retention: { age: DAY } } });
  await broker.publish("day.0", "old");
  t.time.tick(2 * DAY);
  await broker.publish("day.2", "new");
  await t.quiet();
  // Back then it was not too old, so this look cannot be what removes it.
  using _ = t.shiftClock(-2 * DAY);
  const { topics } = await broker.stats();
  assert(topics.some(({ name, held }) => name === "day.0" && held === 0));
});
