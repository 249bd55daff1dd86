// deno task faults [--engine nats] [--seed 0] [--runs 1] [--seconds 30]
// deno task faults --engine sqlite [--seed 0] [--runs 1] [--seconds 30 | --kills N]
//
// Runs have the seeds from `--seed` on, and each is under faults for `--seconds`, or until it has
// made that many `--kills`. A seed decides the faults and the load, but not how real processes
// interleave, so a failure may not come again.

import process from "node:process";
import { parseArgs } from "node:util";
import { range } from "../support/data.ts";
import { NATS_SERVER } from "../support/programs.ts";
import { keepLogs, printRun, printTotals } from "./report.ts";
import { interruption } from "./waiting.ts";

function refuse(reason) {
  console.error(`Cannot run the faults: ${reason}`);
  Deno.exit(2);
}

const { values } = parseArgs({
  args: Deno.args,
  options: {
    engine: { type: "string", default: "nats" },
    seed: { type: "string", default: "0" },
    runs: { type: "string", default: "1" },
    seconds: { type: "string" },
    kills: { type: "string" },
  },
});

function numberOf(name, min) {
  const text = values[name];
  if (text === undefined) return undefined;
  if (/^\d+$/.test(text) && Number(text) >= min) return Number(text);
  refuse(`--${name} must be a whole number from ${min}, and is "${text}"`);
}

const firstSeed = numberOf("seed", 0);
const runs = numberOf("runs", 1);
const kills = numberOf("kills", 1);
const seconds = numberOf("seconds", 1) ?? (kills ? undefined : 30);
if (kills && seconds) refuse("give --seconds or --kills, and not both");

async function loadNats() {
  if (kills) refuse("--kills needs --engine sqlite");
  if (!NATS_SERVER) refuse("install nats-server, or set SLUICE_NATS_SERVER");
  const { stdout } = new Deno.Command(NATS_SERVER, { args: ["-v"] }).outputSync();
  const [version] = new TextDecoder().decode(stdout).match(/\d+\.\d+\.\d+/);
  const { runScenario } = await import("./scenario.ts");
  const { judge } = await import("./ledger.ts");
  return { title: `NATS ${version}`, run: (seed) => runScenario(seed, seconds, version), judge };
}

async function loadSqlite() {
  const { runScenario } = await import("./sqlite/scenario.ts");
  const { judge } = await import("./sqlite/ledger.ts");
  return { title: "SQLite", run: (seed) => runScenario(seed, { seconds, kills }), judge };
}

if (!["nats", "sqlite"].includes(values.engine)) {
  refuse(`--engine must be nats or sqlite, and is "${values.engine}"`);
}
const { title, run, judge } = await (values.engine === "nats" ? loadNats() : loadSqlite());

// Exiting at once would leave processes running, and perhaps frozen.
for (const signal of ["SIGINT", "SIGTERM", "SIGHUP"]) {
  Deno.addSignalListener(signal, () => interruption.abort(signal));
}
// A signal to `deno task` ends the process that started this one, and is not passed on.
const parent = process.ppid;
setInterval(() => process.ppid !== parent && interruption.abort("the end of its parent"), 500);
for (const type of ["error", "unhandledrejection"]) {
  addEventListener(type, (event) => {
    event.preventDefault();
    interruption.abort(event.error ?? event.reason);
  });
}

const verdicts = [];
for (const seed of range(runs, firstSeed)) {
  const start = Date.now();
  const logs = await run(seed).catch((error) => interruption.abort(error));
  if (interruption.signal.aborted) break;
  const verdict = judge(logs);
  const took = Math.round((Date.now() - start) / 1000);
  printRun(`seed ${seed} | ${title} | ${took} s`, logs, verdict);
  if (verdict.violations.length > 0) console.log(`  Logs: ${keepLogs(seed, logs, verdict)}`);
  verdicts.push(verdict);
}
printTotals(verdicts);
if (interruption.signal.aborted) console.error("Interrupted by", interruption.signal.reason);
const passed = verdicts.filter(({ violations }) => violations.length === 0).length;
Deno.exit(passed === runs ? 0 : 1);
