// The first release, which wrote format 1, taken from the repository's history.

import { spawnSync } from "node:child_process";
import { pathToFileURL } from "node:url";
import { ROOT, tempDir } from "../support/process.ts";
import { connect, headers } from "./server.ts";

const COMMIT = "40af28ab83b3e3278a1dad617905de18c24408e2";

/** Not in a shallow clone, nor without Git. */
export const HAS_RELEASE = spawnSync("git", ["cat-file", "-e", COMMIT], { cwd: ROOT }).status === 0;

export function run(program, ...args) {
  const { status, stderr, error } = spawnSync(program, args, { cwd: ROOT });
  if (status !== 0) throw new Error(`${program} ${args.join(" ")} failed: ${error ?? stderr}`);
}

async function importRelease() {
  using dir = tempDir();
  run("git", "archive", "--output", `${dir.path}/release.tar`, COMMIT, "mod.ts", "src");
  run("tar", "-xf", `${dir.path}/release.tar`, "-C", dir.path);
  const load = (entry) => import(pathToFileURL(`${dir.path}/${entry}`).href);
  return { ...await load("mod.ts"), ...await load("src/nats/mod.ts") };
}

let release;

/** A released broker on a connection of its own. */
export async function joinAsRelease(server, options = {}) {
  const { Broker, jetstream } = await (release ??= importRelease());
  const connection = await connect({ servers: server.address });
  const events = [];
  const engine = jetstream({ connection, headers });
  const broker = new Broker({ engine, onEvent: (event) => events.push(event), ...options });
  return {
    broker,
    events,
    async [Symbol.asyncDispose]() {
      await broker.close({ timeout: 0 });
      await connection.close();
    },
  };
}
