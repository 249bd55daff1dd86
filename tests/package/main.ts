// The program on every engine. Takes a path for the store, and the address of a NATS server.

import { copyFileSync } from "node:fs";
import process from "node:process";
import { connect, headers } from "@nats-io/transport-node";
import { jetstream } from "@sluice/broker/nats";
import { sqlite } from "@sluice/broker/sqlite";
import { exercise, flood, restart } from "./program.ts";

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
console.log("nats", await exercise(jetstream({ connection, headers, prefix: `p${process.pid}` })));
await connection.close();
