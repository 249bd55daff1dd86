// The run's side of a client process: starts it, stops it, and reads its log.

import { startDeno } from "../support/process.ts";

const PROGRAMS = { publisher: "publisher.ts", scheduler: "scheduler.ts", host: "sqlite/host.ts" };

export const programOf = (role) => new URL(PROGRAMS[role] ?? "member.ts", import.meta.url).href;

/** Returns the settings for a client's start, after `starts` earlier ones. */
export function forLife(settings, starts) {
  return { ...settings, life: `${settings.name}#${starts}`, seed: settings.seed + starts };
}

/** `note` adds a record to the run's own log. */
export function startClient(settings, note) {
  const { name, role } = settings;
  const records = [];
  let child;
  let starts = 0;
  let earlierErrors = "";
  let killed;

  const client = {
    name,
    role,
    life: "",
    /** What it has logged, over all its starts. */
    get records() {
      const text = child.output.stdout;
      const end = text.lastIndexOf("\n") + 1;
      for (const line of text.slice(0, end).split("\n")) {
        if (line) records.push(JSON.parse(line));
      }
      child.output.stdout = text.slice(end);
      return records;
    },
    get stderr() {
      return earlierErrors + child.output.stderr;
    },
    start() {
      earlierErrors += child?.output.stderr ?? "";
      const own = forLife(settings, starts++);
      client.life = own.life;
      child = startDeno(["run", "-A", "--no-check", programOf(role), JSON.stringify(own)]);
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
    command: (word) =>
      child.stdin.write(new TextEncoder().encode(`${JSON.stringify(word)}\n`)).catch(() => {}),
    freeze: () => Deno.kill(child.pid, "SIGSTOP"),
    thaw: () => Deno.kill(child.pid, "SIGCONT"),
    [Symbol.asyncDispose]: () => client.kill(),
  };
  client.start();
  return client;
}
