import { assert, assertEquals, assertStringIncludes } from "@std/assert";
import { subscriptionStats, topicStats } from "../../conformance/harness.ts";
import { range } from "../../support/data.ts";
import { realDelay, until } from "../../support/waiting.ts";
import { heard, linesOf, startScript, test } from "./support.ts";

const KILLER = 5;
const COUNT = 12;

test("beside a flood, only the killer of workers ends as a letter", async ({ path, open }) => {
  const broker = open({ defaults: { partitions: 2 } });
  await broker.createGroup("g", "t", { order: "none" });
  await broker.publishAll("t", range(COUNT));

  // It keeps the write lock busy while the workers write down what they have in hand.
  await using flood = startScript(`
    const broker = open(${JSON.stringify(path)});
    await broker.publish("noise", 0);
    say("flooding");
    while (true) await broker.publish("noise", 0);`);
  await heard(flood, "flooding");
  const noise = async () => (await topicStats(broker, "noise")).partitions[0].end;
  const noiseBefore = await noise();

  const worker = `
    const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
    open(${JSON.stringify(path)}, { onEvent() {} }).subscribe("t", async ({ payload }) => {
      await sleep(2);
      if (payload === ${KILLER}) Deno.kill(Deno.pid, "SIGKILL");
      await sleep(4);
      say(payload);
    }, { group: "g", order: "none", retry: { maxAttempts: 1 } });`;
  await using stack = new AsyncDisposableStack();
  const workers = [];
  let deaths = 0;
  await until(async () => {
    assert(deaths < 8, "It never ends");
    // As a supervisor does, this keeps two of them running.
    while (workers.length < deaths + 2) {
      workers.push(stack.use(startScript(worker)));
      workers.at(-1).done.then(() => deaths++);
    }
    await realDelay(20);
    return (await subscriptionStats(broker, "g")).lag === 0;
  });
  assert(await noise() > noiseBefore);
  await stack.disposeAsync();

  const letters = await broker.deadLetters.list();
  assertEquals(letters.map(({ message, attempts }) => [message.payload, attempts]), [[KILLER, 1]]);
  assertStringIncludes(letters[0].error.message, "The process ended");
  const done = new Set(workers.flatMap(linesOf).map(Number));
  assertEquals(done, new Set(range(COUNT).filter((n) => n !== KILLER)));
  assertEquals([flood, ...workers].map(({ output }) => output.stderr).join(""), "");
});
