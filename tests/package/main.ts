// The program on every engine. Takes a path for the store, and the address of a NATS server.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { copyFileSync, readdirSync } from "node:fs";
import { basename, dirname } from "node:path";
import process from "node:process";
import { connect, headers } from "@nats-io/transport-node";
import { jetstream } from "@sluice/broker/nats";
import { sqlite } from "@sluice/broker/sqlite";
import { operate } from "./operating.ts";
import { exercise, flood, restart, share } from "./program.ts";

const [path, servers] = process.argv.slice(2) as [string, string];
const connection = await connect({ servers });
console.log("memory", await exercise(), "flood", await flood());
console.log("sqlite", await exercise(sqlite(path)));
let store = `${path}.jobs`;
const crash = () => {
  for (const end of ["", "-wal"]) copyFileSync(store + end, `${store}.copy${end}`);
  return sqlite(store += ".copy");
};
copyFileSync("format_1.db", store);
console.log("sqlite upgrade and restart", await restart(sqlite(store), crash));

const file = `${path}.shared`;
const shared = () => sqlite(file, { shared: true });
async function startHolder() {
  const script = process.argv[1]!.replace(/main(?=\.[jt]s$)/, "holder");
  const args = "Deno" in globalThis ? ["run", "-A", script, file] : [script, file];
  const child = spawn(process.execPath, args, { stdio: ["pipe", "pipe", "inherit"] });
  await once(child.stdout, "data");
  return () => child.kill("SIGKILL");
}
console.log(
  "shared sqlite",
  await exercise(shared()),
  "take-over",
  await share(shared, startHolder),
);
const left = readdirSync(dirname(file)).filter((name) =>
  name.startsWith(`${basename(file)}-broker`)
);
if (left.length > 0) throw new Error(`Side files are left: ${left}`);

console.log("telemetry and commands", await operate(shared()));
console.log("nats", await exercise(jetstream({ connection, headers, prefix: `p${process.pid}` })));
await connection.close();
