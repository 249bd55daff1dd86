import { assertEquals, assertRejects } from "@std/assert";
import { InvalidPayloadError } from "@sluice/broker";
import { range } from "../support/data.ts";
import { track } from "../support/waiting.ts";
import { importRecipe } from "./source.ts";
import { DAY, durableTest, HOUR, test } from "./support.ts";

const { openQueue } = await importRecipe("integrations", "Moving from Deno KV's queue");

test("KV's enqueue waits for its delay, and for a listener", async ({ open, pass, elapsed }) => {
  const queue = await openQueue(await open());
  await queue.enqueue("later", { delay: 30 * DAY });
  await queue.enqueue("now");
  await pass(HOUR);
  const got = [];
  for (const _ of range(2)) queue.listenQueue((value) => got.push([value, elapsed()]));
  await pass(20 * DAY);
  await pass(20 * DAY);
  assertEquals(got, [["now", HOUR], ["later", 30 * DAY]]);
});

test("KV's backoffSchedule is kept, and ends in a dead letter", async ({ open, pass, elapsed }) => {
  const broker = await open();
  const queue = await openQueue(broker);
  const tries = { usual: [], own: [], none: [] };
  queue.listenQueue((value) => {
    tries[value].push(elapsed());
    throw new Error(`${value} failed`);
  });
  await queue.enqueue("usual");
  await queue.enqueue("own", { backoffSchedule: [HOUR, 5] });
  await queue.enqueue("none", { backoffSchedule: [] });
  await pass(DAY);
  assertEquals(tries, {
    usual: [0, 100, 1100, 6100, 36_100, 96_100],
    own: [0, HOUR, HOUR + 5],
    none: [0],
  });
  const letters = await broker.deadLetters.list({ topic: "queue" });
  assertEquals(
    letters.map(({ message, error }) => [message.payload.value, error.message]),
    [["none", "none failed"], ["usual", "usual failed"], ["own", "own failed"]],
  );
});

durableTest(
  "KV's delays and backoffs run on through a restart",
  async ({ open, pass, elapsed }) => {
    const broker = await open();
    const queue = await openQueue(broker);
    const listening = track(queue.listenQueue(() => Promise.reject(new Error("down"))));
    await queue.enqueue("retried", { backoffSchedule: [HOUR] });
    await queue.enqueue(new Map([[1n, new Date(0)]]), { delay: DAY });
    await pass(1000);
    await broker.close({ drain: false });
    await pass();
    assertEquals(listening.state, "resolved");

    const got = [];
    (await openQueue(await open())).listenQueue((value) => got.push([value, elapsed()]));
    await pass(2 * DAY);
    assertEquals(got, [["retried", HOUR], [new Map([[1n, new Date(0)]]), DAY]]);
  },
);

durableTest("some values that KV takes are refused", async ({ open }) => {
  const queue = await openQueue(await open());
  const cycle = [];
  cycle.push(cycle);
  for (const value of [/a/, new ArrayBuffer(1), cycle]) {
    await assertRejects(() => queue.enqueue(value), InvalidPayloadError);
  }
});
