import { assertEquals, assertRejects } from "@std/assert";
import { TopicFullError } from "@sluice/broker";
import { track } from "../support/waiting.ts";
import { importRecipe } from "./source.ts";
import { durableTest, sleep, test } from "./support.ts";

const { connect, serve } = await importRecipe("recipes", "Request and reply");

test("each request gets its own reply, in whatever order they come", async ({ open, pass }) => {
  const broker = await open();
  const [one, two] = [await connect(broker), await connect(broker)];
  const replies = track(Promise.all([one(300), two(200), one(100)]));
  await pass();
  for (const _ of [1, 2]) serve(broker, (ms) => sleep(ms).then(() => `after ${ms}`));
  await pass(300);
  assertEquals(replies.value, ["after 300", "after 200", "after 100"]);
});

test("a server's error reaches the caller, and is not retried", async ({ open, pass }) => {
  const broker = await open();
  let calls = 0;
  serve(broker, () => Promise.reject(new RangeError(`call ${++calls}`)));
  const request = await connect(broker);
  await assertRejects(() => request("a"), Error, "RangeError: call 1");
  await pass(10_000);
  assertEquals(calls, 1);
});

durableTest("a result that cannot be stored reaches the caller as an error", async ({ open }) => {
  const broker = await open();
  serve(broker, () => Symbol());
  const request = await connect(broker);
  await assertRejects(() => request("a"), Error, "InvalidPayloadError");
});

test("a request times out, and is then skipped unless it has begun", async ({ open, pass }) => {
  const broker = await open();
  const request = await connect(broker);
  const unserved = track(request("unserved", 1000));
  await pass(999);
  assertEquals(unserved.state, "pending");
  await pass(1);
  assertEquals(unserved.value.name, "TimeoutError");

  const done = [];
  serve(broker, (input) => sleep(2000).then(() => done.push(input)));
  const slow = track(request("slow", 1000));
  await pass(3000);
  assertEquals([slow.value.name, done], ["TimeoutError", ["slow"]]);
});

test("a request to a full topic is refused at once", async ({ open, pass }) => {
  const request = await connect(await open({ topics: { requests: { capacity: 1 } } }));
  track(request("first"));
  await assertRejects(() => request("second"), TopicFullError);
  await pass(5000);
});
