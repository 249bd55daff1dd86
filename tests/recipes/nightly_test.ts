import { assert, assertEquals } from "@std/assert";
import { join, natsTest, startServer } from "../nats/server.ts";
import { range } from "../support/data.ts";
import { never, until } from "../support/waiting.ts";
import { importRecipe } from "./source.ts";
import { DAY, durableTest, HOUR, test } from "./support.ts";

const { nightly } = await importRecipe("recipes", "A nightly job");

/** Returns a job that notes the day that it is for and the hour that it ran, from the start. */
function recorder({ start, elapsed }) {
  const runs = [];
  const job = (day) => runs.push([(Date.parse(day) - start) / DAY, elapsed() / HOUR]);
  return { runs, job };
}

/** Stands for a process whose `schedule` calls go through `intercept`. */
function intercepted(broker, intercept) {
  return {
    subscribe: (...args) => broker.subscribe(...args),
    schedule: (...args) => intercept(() => broker.schedule(...args)),
  };
}

test("a nightly job runs once a night, however many start it", async (t) => {
  const { runs, job } = recorder(t);
  const broker = await t.open();
  for (const _ of range(24)) {
    await nightly(broker, "backup", "03:00", job);
    await t.pass(3 * HOUR);
  }
  assertEquals(runs, [[0, 3], [1, 27], [2, 51]]);
  assertEquals((await broker.stats()).topics[0].scheduled, 1);
});

test("a start that races with the nightly run does not double it", async (t) => {
  const { runs, job } = recorder(t);
  const broker = await t.open();
  await nightly(broker, "backup", "03:00", job);
  let lag = t.pass(4 * HOUR);
  await nightly(
    intercepted(broker, async (schedule) => {
      await lag;
      lag = undefined;
      return schedule();
    }),
    "backup",
    "03:00",
    job,
  );
  await t.pass(DAY);
  assertEquals(runs, [[0, 3], [1, 27]]);
});

test("a nightly job that fails for good runs again the next night", async (t) => {
  const { runs, job } = recorder(t);
  const broker = await t.open();
  await nightly(broker, "backup", "03:00", (day) => {
    if (job(day) <= 5) throw new Error("down");
  });
  await t.pass(2 * DAY);
  assertEquals(runs.map(([day]) => day), [0, 0, 0, 0, 0, 1]);
  assert(runs[4][1] >= 3.2 && runs[4][1] <= 3.25);
  assertEquals((await broker.deadLetters.list()).length, 1);
});

test("a nightly job outlasts a time when nothing can be scheduled", async (t) => {
  const { runs, job } = recorder(t);
  const isDown = () => t.elapsed() > HOUR && t.elapsed() < 3.5 * HOUR;
  const flaky = (schedule) => isDown() ? Promise.reject(new Error("disk full")) : schedule();
  await nightly(intercepted(await t.open(), flaky), "backup", "03:00", job);
  await t.pass(2 * DAY);
  assertEquals(runs, [[0, 3.5], [1, 27]]);
});

durableTest("a nightly job goes on through restarts, and makes up one missed night", async (t) => {
  const { runs, job } = recorder(t);
  for (const [up, down] of [[1, 1], [2, 1], [1, 3 * 24], [24, 0]]) {
    await nightly(await t.open(), "backup", "03:00", job);
    await t.pass(up * HOUR);
    await (await t.open()).close();
    await t.pass(down * HOUR);
  }
  assertEquals(runs, [[0, 3], [1, 78], [4, 99]]);
});

durableTest("a nightly run that is cut short starts again", async (t) => {
  const { runs, job } = recorder(t);
  await nightly(await t.open(), "backup", "03:00", (day) => job(day) && never());
  await t.pass(4 * HOUR);
  await nightly(await t.open(), "backup", "03:00", job);
  await t.pass(DAY);
  assertEquals(runs, [[0, 3], [0, 4], [1, 27]]);
});

durableTest("a new time neither doubles a nightly job nor stops it", async (t) => {
  const { runs, job } = recorder(t);
  await nightly(await t.open(), "backup", "03:00", job);
  await t.pass(4 * HOUR);
  await nightly(await t.open(), "backup", "05:00", job);
  await t.pass(2 * DAY + 2 * HOUR);
  assertEquals(runs, [[0, 3], [1, 27], [2, 53]]);
});

natsTest("one of several brokers runs a nightly job, and the next is scheduled", async () => {
  await using server = await startServer();
  await using one = await join(server);
  await using two = await join(server);
  const scheduled = async () => (await one.broker.stats()).topics[0].scheduled;
  const days = [];
  // As an earlier start would have left it, so that the test holds however slowly these two start.
  const at = new Date(Date.now() + 500);
  const [day, time] = at.toISOString().slice(0, -1).split("T");
  await one.broker.createGroup("backup", "backup");
  await one.broker.schedule("backup", day, { at, id: day, idempotencyKey: day });
  await Promise.all(
    [one, two].map(({ broker }) => nightly(broker, "backup", time, (day) => days.push(day))),
  );
  await until(async () => days.length > 0 && await scheduled() === 1);
  await Promise.all([one.broker.drain(), two.broker.drain()]);
  assertEquals(days, [day]);
});
