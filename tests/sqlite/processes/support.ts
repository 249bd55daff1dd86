import { assertEquals } from "@std/assert";
import { join } from "../../brokers/shared_file.ts";
import { startDeno, tempDir } from "../../support/process.ts";
import { until, withinPatience } from "../../support/waiting.ts";

/** A test with a path in an empty folder. Its `open` returns a broker that must raise no error. */
export function test(name, run) {
  Deno.test(`shared sqlite: ${name}`, async () => {
    using dir = tempDir();
    const path = `${dir.path}/store.db`;
    const peers = [];
    const open = (options?, address = path) => {
      peers.push(join({ address }, options));
      return peers.at(-1).broker;
    };
    try {
      await withinPatience(run({ path, folder: dir.path, open }));
    } finally {
      for (const peer of peers) await peer[Symbol.asyncDispose]();
    }
    assertEquals(peers.flatMap(({ events }) => events).filter(({ type }) => type === "error"), []);
  });
}

/** Starts a script that has `open(path, options)`, and `say(line)` to print without delay. */
export function startScript(source) {
  const child = startDeno(["run", "-A", "-"]);
  const preamble = `import { open, say } from "${import.meta.resolve("./program.ts")}";`;
  child.stdin.write(new TextEncoder().encode(preamble + source));
  child.stdin.close();
  return child;
}

export const linesOf = ({ output }) => output.stdout.split("\n").slice(0, -1);

/** Waits for a line that starts with `start`, and returns the rest of it. */
export async function heard(child, start) {
  const line = await until(() => {
    assertEquals(child.output.stderr, "");
    return linesOf(child).find((line) => line.startsWith(start));
  });
  return line.slice(start.length);
}

/** The files by which the brokers of a store show that they are alive. */
export const sideFiles = (folder) =>
  [...Deno.readDirSync(folder)].map(({ name }) => name).filter((name) => name.includes("-broker-"));
