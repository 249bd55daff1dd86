import { assert, assertEquals, assertMatch, assertStringIncludes } from "@std/assert";
import { range } from "../support/data.ts";
import { runDeno, startDeno, tempDir } from "../support/process.ts";
import { until } from "../support/waiting.ts";

async function run(...args) {
  const { code, stdout, stderr } = await runDeno(["run", "--no-prompt", ...args]);
  assertEquals([code, stderr], [0, ""]);
  return stdout;
}

Deno.test("orders: every service handles every order, with no permissions", async () => {
  const output = await run("examples/orders.ts");
  const ids = (pattern) => [...output.matchAll(pattern)].map(([, id]) => id).join("");
  assertEquals(ids(/charged order (\d)/g), "12345678");
  assertEquals(ids(/shipped order (\d)/g), "12356784");
  assertStringIncludes(output, "confirmed order 2 on attempt 3");
  assertMatch(output, /│ shipping +│ +8 │ +1 │ +1 │ +0 │/);
});

Deno.test("select: alerts go first, and it idles and stops", async () => {
  const kinds = (await run("examples/select.ts")).match(/^\w+/gm);
  assertEquals(kinds.join(" "), "alert alert chore chore idle chore idle stop");
});

Deno.test("durable jobs: killed, it resumes where it was", async () => {
  using dir = tempDir();
  const args = ["--allow-read", "--allow-write", "examples/durable_jobs.ts", `${dir.path}/jobs.db`];
  await using child = startDeno(["run", ...args]);
  await until(() => child.output.stdout.includes(" 50/200"));
  const jobs = (output) => [...output.matchAll(/photo-(\d+)/g)].map(([, n]) => Number(n));
  const [first, second] = [jobs((await child.kill()).stdout), jobs(await run(...args))];
  assert(second[0] > 40, `It started again at ${second[0]}`);
  assertEquals([...new Set([...first, ...second])], range(200, 1));
});
