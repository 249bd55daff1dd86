// What Fedify's own suite, in fedify/, leaves out. This needs none of its packages.

import { assertEquals } from "@std/assert";
import { track } from "../support/waiting.ts";
import { importRecipe } from "./source.ts";
import { MINUTE, sleep, test } from "./support.ts";

const { fedifyQueue } = await importRecipe("integrations", "Fedify");

test("Fedify's orderingKey holds through a slow failure, and delays no other", async (t) => {
  const queue = await fedifyQueue(await t.open());
  await queue.enqueue("delayed", { orderingKey: "a", delay: Temporal.Duration.from("PT0.5S") });
  await queue.enqueueMany(["create", "delete"], { orderingKey: "a" });
  await queue.enqueue("other", { orderingKey: "b" });
  const done = [];
  let failures = 1;
  const handler = async (message) => {
    await sleep(1000);
    if (message === "create" && failures-- > 0) throw new Error("down");
    done.push(message);
  };
  const stop = new AbortController();
  const listen = () => queue.listen(handler, { signal: stop.signal });
  const listening = track(Promise.all([listen(), listen()]));
  await t.pass(MINUTE);
  assertEquals([done, listening.state], [["other", "create", "delete", "delayed"], "pending"]);
  stop.abort();
  await listening.promise;
  await listen(); // A signal that is already aborted ends it too.
});

test("what Fedify's handler throws ends as a dead letter, and closing ends listen", async (t) => {
  const broker = await t.open();
  const queue = await fedifyQueue(broker);
  const listening = queue.listen(() => Promise.reject(new Error("broken")));
  await queue.enqueue("activity");
  await t.pass(MINUTE);
  const letters = await broker.deadLetters.list();
  assertEquals(letters.map(({ message, attempts }) => [message.payload, attempts]), [[
    "activity",
    5,
  ]]);
  await broker.close();
  await listening;
});
