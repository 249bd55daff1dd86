import { assertEquals, assertMatch } from "@std/assert";
import { payloads, take } from "../conformance/harness.ts";
import { heard, startScript, test } from "../sqlite/processes/support.ts";
import { range } from "../support/data.ts";
import { runScript } from "../support/process.ts";
import { sourceOf } from "./source.ts";

/** Saves a section's code as a module, and returns what to import. */
function moduleOf(folder, heading) {
  Deno.writeTextFileSync(`${folder}/recipe.ts`, sourceOf("operations", heading));
  return JSON.stringify(`${folder}/recipe.ts`);
}

test("operations: SIGTERM lets the message in hand finish, and leaves the rest", async (t) => {
  const broker = t.open({ defaults: { partitions: 8 } });
  await using worker = startScript(`import { work } from ${moduleOf(t.folder, "Start and stop")};
    const stopped = new Promise((resolve) => Deno.addSignalListener("SIGTERM", resolve));
    await work(${JSON.stringify(t.path)}, async (to) => {
      say("began " + to);
      await stopped;
      await new Promise((resolve) => setTimeout(resolve));
    });`);
  await broker.createGroup("mailers", "mail", { order: "none" });
  await broker.publishAll("mail", range(20), { key: () => "one partition" });
  await heard(worker, "began 15"); // That is its concurrency.
  const { code, stderr } = await worker.kill("SIGTERM");
  assertEquals([code, stderr], [0, ""]);
  const rest = await take(broker.subscribe("mail", { group: "mailers", order: "none" }), 4);
  assertEquals(
    rest.map(({ payload, attempt }) => [payload, attempt]),
    range(4, 16).map((n) => [n, 1]),
  );
});

test("operations: a thread publishes in order, passes refusals on, and closes", async (t) => {
  const broker = t.open({ defaults: { capacity: 100 } });
  await broker.createGroup("g", "t");
  const { code, stdout, stderr } = await runScript(
    `import { openPublisher } from ${moduleOf(t.folder, "Keep a slow disk off the event loop")};
    const publisher = openPublisher(${JSON.stringify(t.path)});
    const receipts = await Promise.all([...Array(100).keys()].map((n) => publisher.publish("t", n)));
    console.log(receipts.at(-1).offset);
    for (const payload of [100, () => {}]) {
      await publisher.publish("t", payload).catch((error) => console.log(String(error)));
    }
    const last = publisher.publish("other", 1);
    await publisher.close();
    console.log((await last).topic);`,
    "-RW",
  );
  assertEquals([code, stderr], [0, ""]);
  assertMatch(stdout, /^99\n.*TopicFullError.*\n.*could not be cloned.*\nother\n$/);
  assertEquals(payloads(await take(broker.subscribe("t", { group: "g" }), 100)), range(100));
});
