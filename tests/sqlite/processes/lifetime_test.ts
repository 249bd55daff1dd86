import { assertEquals } from "@std/assert";
import { payloads, take } from "../../conformance/harness.ts";
import { WATCHDOG } from "../../support/process.ts";
import { heard, startScript, test } from "./support.ts";

test("a subscription keeps the process alive, until it ends", async ({ path, open }) => {
  // The timer does not keep the process alive, so it fires only if something else does.
  await using child = startScript(`${WATCHDOG}
    const subscription = open(${JSON.stringify(path)}).subscribe("t", ({ payload }) => {
      say(payload);
      subscription.unsubscribe();
    });
    await subscription.ready;
    Deno.unrefTimer(setTimeout(() => say("idle"), 200));`);
  await heard(child, "idle");
  await open().publish("t", "late");
  const { code, stdout, stderr } = await child.done;
  assertEquals([code, stdout, stderr], [0, "idle\nlate\n", ""]);
});

test("without a subscription the process exits, even unclosed", async ({ path, open }) => {
  const member = open().subscribe("t", { group: "g" });
  await member.ready;
  await using child = startScript(`${WATCHDOG}
    const broker = open(${JSON.stringify(path)});
    await broker.schedule("t", "tomorrow", { delay: 86_400_000 });
    await broker.publish("t", "awaited");
    broker.publish("t", "not awaited");`);
  const { code, stderr } = await child.done;
  assertEquals([code, stderr], [0, ""]);
  assertEquals(payloads(await take(member, 2)), ["awaited", "not awaited"]);
});
