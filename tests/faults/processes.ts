// The run's side of a client process: starts it, stops it, and reads its log.

import { startDeno } from "../support/process.ts";

/** `note` adds a record to the run's own log. */
export function startClient(settings, note) {
  const { name, role } = settings;
  const program = `tests/faults/${["publisher", "scheduler"].includes(role) ? role : "member"}.ts`;
  const records = [];
  let child;
  let parsed;
  let earlierErrors = "";
  let killed;

  const client = {
    name,
    role,
    /** What it has logged, over all its starts. */
    get records() {
      const text = child.output.stdout;
      const end = text.lastIndexOf("\n") + 1;
      for (const line of text.slice(parsed, end).split("\n")) {
        if (line) records.push(JSON.parse(line));
      }
      parsed = end;
      return records;
    },
    get stderr() {
      return earlierErrors + child.output.stderr;
    },
    start() {
      earlierErrors += child?.output.stderr ?? "";
      child = startDeno(["run", "-A", "--no-check", program, JSON.stringify(settings)]);
      parsed = 0;
      killed = false;
      child.done.then(({ code, stderr }) => {
        if (!killed) note("crashed", { client: name, message: `code ${code}: ${stderr}` });
      });
    },
    /** Resolves once all that it has logged is read, since the next start has a new output. */
    async kill() {
      killed = true;
      await child.kill();
      return client.records;
    },
    // If it has crashed, that is in the log already.
    command: () => child.stdin.write(new Uint8Array(1)).catch(() => {}),
    freeze: () => Deno.kill(child.pid, "SIGSTOP"),
    thaw: () => Deno.kill(child.pid, "SIGCONT"),
    [Symbol.asyncDispose]: () => client.kill(),
  };
  client.start();
  return client;
}
