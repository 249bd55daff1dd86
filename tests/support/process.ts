import { fileURLToPath } from "node:url";

export const ROOT = fileURLToPath(new URL("../../", import.meta.url));

export const startDeno = (args) => startProcess(Deno.execPath(), args);

/** Starts a program in the project's folder, and collects what it prints. */
export function startProcess(program, args, options = {}) {
  const child = new Deno.Command(program, {
    args,
    cwd: ROOT,
    env: { NO_COLOR: "1" },
    stdin: "piped",
    stdout: "piped",
    stderr: "piped",
    ...options,
  }).spawn();
  const output = { stdout: "", stderr: "" };
  const collect = async (name) => {
    for await (const text of child[name].pipeThrough(new TextDecoderStream())) output[name] += text;
  };
  const stdin = child.stdin.getWriter();
  const done = Promise.all([child.status, collect("stdout"), collect("stderr")])
    .then(async ([{ code, signal }]) => {
      await stdin.close().catch(() => {});
      return { code, signal, ...output };
    });
  const kill = (signal = "SIGKILL") => {
    try {
      child.kill(signal);
    } catch {
      // It has exited by itself.
    }
    return done;
  };
  return { pid: child.pid, output, stdin, done, kill, [Symbol.asyncDispose]: () => kill() };
}

export async function runDeno(args, input = "") {
  const { stdin, done } = startDeno(args);
  await stdin.write(new TextEncoder().encode(input)).then(() => stdin.close()).catch(() => {});
  return await done;
}

/** Runs a program that imports the package, with no permissions unless `flags` give some. */
export function runScript(source, ...flags) {
  return runDeno(["run", "--no-prompt", ...flags, "-"], source);
}

/** For a script: fails it if it lives on for long, without keeping it alive. */
export const WATCHDOG = `Deno.unrefTimer(setTimeout(() => {
  console.error("Something keeps the process alive");
  Deno.exit(1);
}, 15_000));`;

const { imports } = JSON.parse(Deno.readTextFileSync(`${ROOT}tests/offline/import_map.json`));

/**
 * Runs a program under a `clock` that fakes all it can, as Jest's does. The program imports the
 * package with `import()`, so that the package never sees the real timers.
 */
export function runUnderFakeTimers(source) {
  return runScript(
    `import FakeTimers from "${imports["@sinonjs/fake-timers"]}";
    ${WATCHDOG}
    const realSetTimeout = setTimeout;
    const realDelay = (ms) => new Promise((resolve) => realSetTimeout(resolve, ms));
    const clock = FakeTimers.install({ now: Date.now(), toFake: Object.keys(FakeTimers.timers) });
    ${source}`,
    "--quiet",
    "-A",
  );
}

export function tempDir() {
  const path = Deno.makeTempDirSync({ prefix: "sluice-" });
  return { path, [Symbol.dispose]: () => Deno.removeSync(path, { recursive: true }) };
}
