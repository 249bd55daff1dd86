// deno task faults [--seed 0] [--runs 1] [--seconds 30]
//
// Runs have the seeds from `--seed` on, and each is under faults for `--seconds`. A seed decides
// the faults and the load, but not how real processes interleave, so a failure may not come again.

import process from "node:process";
import { parseArgs } from "node:util";
import { range } from "../support/data.ts";
import { NATS_SERVER } from "../support/programs.ts";
import { judge } from "./ledger.ts";
import { keepLogs, printRun, printTotals } from "./report.ts";
import { runScenario } from "./scenario.ts";
import { interruption } from "./waiting.ts";

function refuse(reason) {
  console.error(`Cannot run the faults: ${reason}`);
  Deno.exit(2);
}

const { values } = parseArgs({
  args: Deno.args,
  options: {
    seed: { type: "string", default: "0" },
    runs: { type: "string", default: "1" },
    seconds: { type: "string", default: "30" },
  },
});
const [firstSeed, runs, seconds] = [["seed", 0], ["runs", 1], ["seconds", 1]].map(([name, min]) => {
  if (/^\d+$/.test(values[name]) && Number(values[name]) >= min) return Number(values[name]);
  refuse(`--${name} must be a whole number from ${min}, and is "${values[name]}"`);
});
if (!NATS_SERVER) refuse("install nats-server, or set SLUICE_NATS_SERVER");
const { stdout } = new Deno.Command(NATS_SERVER, { args: ["-v"] }).outputSync();
const [version] = new TextDecoder().decode(stdout).match(/\d+\.\d+\.\d+/);

// Exiting at once would leave the servers running, and perhaps frozen.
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
  const logs = await runScenario(seed, seconds, version).catch((error) =>
    interruption.abort(error)
  );
  if (interruption.signal.aborted) break;
  const verdict = judge(logs);
  const took = Math.round((Date.now() - start) / 1000);
  printRun(`seed ${seed} | NATS ${version} | ${took} s`, logs, verdict);
  if (verdict.violations.length > 0) console.log(`  Logs: ${keepLogs(seed, logs, verdict)}`);
  verdicts.push(verdict);
}
printTotals(verdicts);
if (interruption.signal.aborted) console.error("Interrupted by", interruption.signal.reason);
const passed = verdicts.filter(({ violations }) => violations.length === 0).length;
Deno.exit(passed === runs ? 0 : 1);
