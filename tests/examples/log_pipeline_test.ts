import { assertEquals, assertMatch } from "@std/assert";
import { range } from "../support/data.ts";
import { runDeno, startDeno, tempDir } from "../support/process.ts";

const PIPELINE = ["run", "--no-prompt", "--allow-read", "examples/log_pipeline.ts"];
const LINES = ["ERROR disk 1 is gone", "INFO é ready", "WARN slow", "ERROR disk 22 is gone"];
const REPORT = `Read 4 lines
        2 error
        1 warning
        1 other
Most frequent problems
        2 ERROR disk # is gone
        1 WARN slow
`;

Deno.test("log pipeline: line ends, blank lines and a byte order mark change nothing", async () => {
  using dir = tempDir();
  const utf8 = (text) => new TextEncoder().encode(text);
  for (
    const bytes of [
      utf8(`${LINES.join("\n")}\n`),
      utf8(`\ufeff${LINES.join("\r\n\r\n \n")}`),
    ]
  ) {
    Deno.writeFileSync(`${dir.path}/app.log`, bytes);
    const { code, stdout } = await runDeno([...PIPELINE, `${dir.path}/app.log`]);
    assertEquals([code, stdout], [0, REPORT]);
  }
});

Deno.test("log pipeline: input several times the heap goes through whole", async () => {
  const input = range(100_000).map((n) => `${n % 4 ? "INFO" : "ERROR"} ${n} ${"x".repeat(600)}\n`);
  const small = "--v8-flags=--max-old-space-size=24";
  const { stdout } = await runDeno(PIPELINE.toSpliced(1, 0, small), input.join(""));
  assertMatch(stdout, /^Read 100000 lines\n +25000 error\n +0 warning\n +75000 other/);
});

Deno.test("log pipeline: Ctrl-C reports all that was read", async () => {
  await using child = startDeno(PIPELINE);
  // More than a pipe holds, so the write ends only once the pipeline is reading.
  await child.stdin.write(new TextEncoder().encode("INFO a line\n".repeat(100_000)));
  const { code, stdout } = await child.kill("SIGINT");
  assertEquals(code, 130);
  assertMatch(stdout, /^Stopped after ([1-9]\d*) lines\n +0 error\n +0 warning\n +\1 other\n$/);
});

Deno.test("log pipeline: a missing file gets one line", async () => {
  const { code, stdout, stderr } = await runDeno([...PIPELINE, "gone.log"]);
  assertEquals([code, stdout, stderr], [1, "", 'Cannot read "gone.log": no such file\n']);
});
