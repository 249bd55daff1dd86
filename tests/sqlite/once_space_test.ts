// The room that scheduled messages and idempotency keys take, and what happens when there is none.

import { assert, assertEquals } from "@std/assert";
import { FakeTime } from "@std/testing/time";
import { HOUR } from "../conformance/harness.ts";
import { range } from "../support/data.ts";
import { startProcess, WATCHDOG } from "../support/process.ts";
import { turns } from "../support/waiting.ts";
import { execute, IMPORTS, LIMIT, NOT_LINUX, open, test } from "./support.ts";

/** Runs `body`, which can fill the disk with `limit(0)`, and returns the values that it `say`s. */
async function runOnSmallDisk(path, body) {
  const script = `${IMPORTS} ${LIMIT} ${WATCHDOG}
    const errors = [];
    await using broker = new Broker({
      engine: sqlite(${JSON.stringify(path)}),
      onEvent: ({ type, description }) => type === "error" && errors.push(description),
    });
    await broker.createTopic("t", { retention: { messages: 100 } });
    const say = (value) => console.log(JSON.stringify(value));
    const isFull = (text) => /Cannot write to .*disk/.test(text) ? "full" : text;
    const outcomes = (...calls) =>
      Promise.all(calls.map((call) => call.then(() => "done", ({ message }) => isFull(message))));
    const scheduled = async () => (await broker.stats()).topics[0].scheduled;
    const until = async (condition) => {
      while (!await condition()) await new Promise((resolve) => setTimeout(resolve, 5));
    };
    const log = async () => {
      const replay = broker.subscribe("t", { from: "earliest", until: "end" });
      return (await Array.fromAsync(replay)).map(({ payload }) => payload);
    };
    ${body}`;
  const args = ["-c", 'trap "" XFSZ; exec "$0" eval "$1"', Deno.execPath(), script];
  const { stdout, stderr } = await startProcess("sh", args).done;
  assertEquals(stderr, "");
  return stdout.trim().split("\n").map((line) => JSON.parse(line));
}

test("a full disk rejects changes to the schedule, and leaves it as it was", async (path) => {
  const body = `for (const id of ["a", "b"]) await broker.schedule("t", id, { delay: ${HOUR}, id });
    limit(0);
    say(await outcomes(
      broker.schedule("t", "new", { delay: 0 }),
      broker.schedule("t", "replaced", { delay: 0, id: "a" }),
      broker.unschedule("t", "b"),
    ));
    limit("unlimited");
    await broker.schedule("t", "later", { delay: 0 });
    await broker.drain();
    say([await log(), await scheduled()]);
    say([await broker.unschedule("t", "a"), await broker.unschedule("t", "b")]);`;
  assertEquals(await runOnSmallDisk(path, body), [
    ["full", "full", "full"],
    [["later"], 2],
    [true, true],
  ]);
}, NOT_LINUX);

test("a full disk rejects a publish and its repeats, and uses up no key", async (path) => {
  const body =
    `const once = (payload, idempotencyKey) => broker.publish("t", payload, { idempotencyKey });
    await once("old", "old");
    limit(0);
    say(await outcomes(once(1, "k"), once(2, "k"), once(3, "k"), once("again", "old")));
    limit("unlimited");
    const receipts = [await once(4, "k"), await once(5, "k")];
    say(receipts.map(({ offset, duplicate = false }) => [offset, duplicate]));
    say(await log());`;
  assertEquals(await runOnSmallDisk(path, body), [
    ["full", "full", "full", "done"],
    [[1, false], [1, true]],
    ["old", 4],
  ]);
}, NOT_LINUX);

test("messages that fall due on a full disk go out later, once and in order", async (path) => {
  // The clock stands still until the disk is full, so that none is due before.
  const body = `const [now, at] = [Date.now, Date.now() + 20];
    Date.now = () => at - 20;
    await Promise.all([[1], [2, "k"], [3, "k"], [4]].map(([payload, idempotencyKey]) =>
      broker.schedule("t", payload, { at, idempotencyKey })
    ));
    limit(0);
    Date.now = now;
    await until(() => errors.length > 0);
    say(await scheduled());
    limit("unlimited");
    await until(async () => await scheduled() === 0);
    say([await log(), [...new Set(errors.map(isFull))]]);`;
  assertEquals(await runOnSmallDisk(path, body), [4, [[1, 2, 4], ["full"]]]);
}, NOT_LINUX);

for (const restarts of [false, true]) {
  test(`expired keys of idle topics give up their space${restarts ? ", unopened" : ""}`, async (path) => {
    using time = new FakeTime();
    const options = { defaults: { idempotency: { age: HOUR } } };
    const idempotencyKey = (n) => `${n}`.padEnd(500, "x");
    let broker = open(path, options);
    await broker.createTopic("kept", { idempotency: { age: 100 * HOUR } });
    await broker.publish("kept", 0, { idempotencyKey: "kept" });
    for (const hour of range(20)) {
      if (restarts) await broker.close(), broker = open(path, options);
      await broker.publishAll(`hooks.${hour}`, range(200), { idempotencyKey });
      await turns(4);
      time.tick(HOUR + 1);
    }
    assert((await broker.publish("kept", 1, { idempotencyKey: "kept" })).duplicate);
    await broker.close();
    assertEquals(execute(path, "SELECT count(*) AS n FROM idempotency_keys"), [{ n: 201 }]);
    assert(Deno.statSync(path).size < 1_000_000, `${Deno.statSync(path).size}`);
  });
}

test("a due repeat does not pass the messages whose commit has just failed", async (path) => {
  const body = `const [now, at] = [Date.now, Date.now() + 20];
    Date.now = () => at - 20;
    await Promise.all([[1, "k"], [2], [3, "k"]].map(([payload, idempotencyKey]) =>
      broker.schedule("t", payload, { at, idempotencyKey })
    ));
    limit(0);
    errors.push = () => limit("unlimited"); // Only one commit fails.
    Date.now = now;
    await until(async () => await scheduled() === 0);
    say(await log());`;
  assertEquals(await runOnSmallDisk(path, body), [[1, 2]]);
}, NOT_LINUX);
