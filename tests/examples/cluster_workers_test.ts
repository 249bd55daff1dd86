import { assert, assertEquals } from "@std/assert";
import { natsTest, startServer } from "../nats/server.ts";
import { runDeno, startDeno } from "../support/process.ts";
import { until } from "../support/waiting.ts";

natsTest("cluster workers: two processes share the videos, and stop on Ctrl-C", async () => {
  await using server = await startServer();
  const args = (role) => ["run", "-A", "examples/cluster_workers.ts", role, server.address];
  await using first = startDeno(args("work"));
  await using second = startDeno(args("work"));
  const workers = [first, second];
  await until(() => workers.every(({ output }) => output.stdout.includes("Waiting")));
  assertEquals((await runDeno(args("publish"))).stdout, "Published 100 videos\n");
  const encoded = () => workers.map(({ output }) => output.stdout.match(/^Encoded.*\n/gm) ?? []);
  await until(() => new Set(encoded().flat()).size === 100);
  assert(encoded().every((lines) => lines.length > 0));
  for (const worker of workers) {
    const { code, stderr } = await worker.kill("SIGINT");
    assertEquals([code, stderr], [0, ""]);
  }
});
