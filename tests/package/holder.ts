// The process that main.ts kills. Takes the path of a shared store.

import process from "node:process";
import { sqlite } from "@sluice/broker/sqlite";
import { hold } from "./program.ts";

// If main.ts fails before the kill, this process must not outlive it.
process.stdin.on("end", () => process.exit(1)).resume();
await hold(sqlite(process.argv[2]!, { shared: true }));
console.log("in hand");
