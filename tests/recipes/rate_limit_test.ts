import { assert, assertEquals } from "@std/assert";
import { range } from "../support/data.ts";
import { importRecipe } from "./source.ts";
import { MINUTE, sleep, test } from "./support.ts";

const { sendLimited } = await importRecipe("recipes", "A rate limit");

test("a rate limit is reached and not passed", async ({ open, pass, elapsed }) => {
  const broker = await open();
  const calls = [];
  sendLimited(broker, 3, async (payload) => {
    calls.push([payload, elapsed()]);
    await sleep(payload * 100);
    return new Response("done");
  });
  await broker.publishAll("calls", range(8));
  await pass(5000);
  assertEquals(calls, range(8).map((n) => [n, Math.floor(n / 3) * 1000]));
});

test("failures and their retries count towards a rate limit", async ({ open, pass, elapsed }) => {
  const broker = await open();
  const starts = [];
  sendLimited(broker, 2, (payload) => {
    starts.push(elapsed());
    return payload % 2 ? Promise.reject(new Error("down")) : new Response("", { status: 500 });
  });
  await broker.publishAll("calls", range(4));
  await pass(MINUTE);
  assertEquals([starts.length, (await broker.deadLetters.list()).length], [20, 4]);
  assert(starts.slice(2).every((start, n) => start - starts[n] >= 1000), `${starts}`);
});

test("a 429 puts a call off, and spends no attempt", async ({ open, pass, elapsed }) => {
  const broker = await open();
  const waits = ["10", "10", "10", "10", "10", "-1", "Wed, 21 Oct 2015 07:28:00 GMT"];
  const seconds = [];
  sendLimited(broker, 1, () => {
    seconds.push(elapsed() / 1000);
    const wait = waits.shift();
    return new Response("", wait ? { status: 429, headers: { "retry-after": wait } } : {});
  });
  await broker.publish("calls", "a");
  await pass(10 * MINUTE);
  assertEquals(seconds, [0, 10, 20, 30, 40, 50, 110, 170]);
  assertEquals(await broker.deadLetters.list(), []);
});
