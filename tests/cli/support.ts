import { Broker } from "@sluice/broker";
import { jetstream } from "@sluice/broker/nats";
import { sqlite } from "@sluice/broker/sqlite";
import { assert, assertEquals } from "@std/assert";
import { connect, headers, startServer } from "../nats/server.ts";
import { sourceOf } from "../recipes/source.ts";
import { startDeno, tempDir } from "../support/process.ts";
import { NATS_SERVER } from "../support/programs.ts";
import { until, withinPatience } from "../support/waiting.ts";

export const CLI = ["run", "--no-prompt", "-RW", "src/cli/mod.ts"];

/** The ways to run a program whose arguments begin with `first`. */
export function commandLine(...first) {
  const start = (...args) => startDeno([...first, ...args]);
  /** Returns what it prints. It has to succeed. */
  async function cli(...args) {
    const { code, stdout, stderr } = await start(...args).done;
    assertEquals([code, stderr], [0, ""]);
    return stdout;
  }
  return {
    start,
    cli,
    json: async (...args) => JSON.parse(await cli(...args, "--json")),
    /** It has to fail with one line that includes `text`. */
    async refuses(exitCode, text, ...args) {
      const { code, stdout, stderr } = await start(...args).done;
      assertEquals([code, stdout], [exitCode, ""], stderr);
      assert(/^.+\n$/.test(stderr) && stderr.includes(text), stderr);
    },
  };
}

async function prepare(name, stack) {
  if (name === "file") {
    const folder = stack.use(tempDir()).path;
    const path = `${folder}/events.db`;
    const engine = (options) => sqlite(path, { shared: true, sync: "normal", ...options });
    return { folder, path, engine, ...commandLine(...CLI, path) };
  }
  const { address } = stack.use(await startServer());
  const connection = await connect({ servers: address });
  stack.defer(() => connection.close());
  const engine = (options) => jetstream({ connection, headers, ...options });
  const script = `${stack.use(tempDir()).path}/cli.ts`;
  const source = sourceOf("monitoring", "On any broker");
  assert(source.includes("127.0.0.1:4222"));
  Deno.writeTextFileSync(script, source.replace("127.0.0.1:4222", address));
  return {
    engine,
    ...commandLine("run", "-NE", "--no-prompt", "--quiet", "--config", "deno.json", script),
  };
}

/** A test of real processes beside the brokers that it opens: on a file, and perhaps on NATS. */
export function test(title, run, stores = ["file"]) {
  for (const name of stores) {
    Deno.test(`${name}: cli: ${title}`, { ignore: name === "nats" && !NATS_SERVER }, async () => {
      await using stack = new AsyncDisposableStack();
      const t = await prepare(name, stack);
      const open = (options?, engineOptions?) => {
        const broker = new Broker({ engine: t.engine(engineOptions), onEvent() {}, ...options });
        return stack.adopt(broker, () => broker.close({ timeout: 0 }));
      };
      await withinPatience(run({ ...t, open }));
    });
  }
}

/** Sends a signal that stops a process, and waits until it has stopped. */
export async function suspend({ pid }, signal) {
  Deno.kill(pid, signal);
  const ps = new Deno.Command("ps", { args: ["-o", "stat=", "-p", String(pid)] });
  await until(async () => new TextDecoder().decode((await ps.output()).stdout).startsWith("T"));
}

export const BOTH = ["file", "nats"];

export const filesIn = (folder) => [...Deno.readDirSync(folder)].map(({ name }) => name).sort();

/** Waits until a `tail` has printed `count` messages, and returns all that it has. */
export async function printed({ output }, count) {
  const lines = () => output.stdout.split("\n").slice(0, -1);
  await until(() => (assertEquals(output.stderr, ""), lines().length >= count));
  return lines().map((line) => JSON.parse(line));
}
