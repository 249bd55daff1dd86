// The program on every engine. Takes a path for the store, and the address of a NATS server.

import process from "node:process";
import { connect, headers } from "@nats-io/transport-node";
import { jetstream } from "@sluice/broker/nats";
import { sqlite } from "@sluice/broker/sqlite";
import { exercise, flood } from "./program.ts";

const [path, servers] = process.argv.slice(2) as [string, string];
const connection = await connect({ servers });
console.log("memory", await exercise(), "flood", await flood());
console.log("sqlite", await exercise(sqlite(path)));
console.log("nats", await exercise(jetstream({ connection, headers, prefix: `p${process.pid}` })));
await connection.close();
