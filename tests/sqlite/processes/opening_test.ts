import { assertEquals } from "@std/assert";
import { payloads } from "../../conformance/harness.ts";
import { range } from "../../support/data.ts";
import { startDeno } from "../../support/process.ts";
import { heard, sideFiles, test } from "./support.ts";

const readAll = async (broker, topic, options) =>
  payloads(await Array.fromAsync(broker.subscribe(topic, { ...options, until: "end" })));

test("eight processes open a new or a format 1 file at once", async ({ folder, open }) => {
  await using stack = new AsyncDisposableStack();
  const script = "tests/sqlite/processes/opener.ts";
  const children = range(8).map((n) => stack.use(startDeno(["run", "-A", script, `${n}`])));
  for (const child of children) await heard(child, "ready");

  for (const age of ["new", "old"]) {
    const path = `${folder}/${age}.db`;
    const old = age === "old";
    if (old) Deno.copyFileSync(new URL("../format_1.db", import.meta.url), path);
    const order = new TextEncoder().encode(`${JSON.stringify({ path, at: Date.now() + 50 })}\n`);
    await Promise.all(children.map(({ stdin }) => stdin.write(order)));
    for (const child of children) await heard(child, `closed ${path}`);
    assertEquals(sideFiles(folder), []);

    await using broker = open({}, path);
    assertEquals((await readAll(broker, "opened", { group: "openers" })).sort(), range(8));
    if (!old) continue;
    const backlog = await readAll(broker, "orders", { group: "billing" });
    assertEquals(backlog.map(({ id }) => id), [2, 3, 4]);
    assertEquals((await broker.stats()).deadLetters, 1);
  }
});
