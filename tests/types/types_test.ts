import { assertEquals } from "@std/assert";
import { runDeno } from "../support/process.ts";

Deno.test("types: wrong topics and payloads do not compile, and unions narrow", async () => {
  const { code, stderr } = await runDeno(["check", "--quiet", "tests/types/usage.ts"]);
  assertEquals([stderr, code], ["", 0]);
});
