// `deno task test`, `outages`, `simulate` and `faults`: picks the real @std or its stand-ins.
// Other arguments go to `deno test`. SLUICE_IMPORT_MAP names another import map to use, and
// "deno.json" there insists on the real packages.

import { NATS_SERVER } from "./support/programs.ts";

const FETCH_TIMEOUT_MS = 30_000;
const OFFLINE_MAP = "tests/offline/import_map.json";
const MIN_COVERAGE = 95;
/** They kill processes and servers, and wait out real timeouts. Naming a path includes them. */
const OUTAGES = [
  "tests/examples/service_test.ts",
  "tests/nats/cluster_test.ts",
  "tests/nats/deployments_test.ts",
  "tests/nats/outage_test.ts",
  "tests/nats/takeover_test.ts",
  "tests/nats/workers_test.ts",
  "tests/sqlite/crash_test.ts",
  "tests/sqlite/processes",
];

const deno = (args, options = {}) => new Deno.Command(Deno.execPath(), { args, ...options });

async function canFetchStd() {
  const signal = AbortSignal.timeout(FETCH_TIMEOUT_MS);
  return (await deno(["cache", "tests/offline/strictness_test.ts"], { signal }).output()).success;
}

async function run(...args) {
  // Many tests wait on servers, so more files run at once than there are cores.
  const env = { DENO_JOBS: Deno.env.get("DENO_JOBS") ?? `${navigator.hardwareConcurrency + 4}` };
  const { code } = await deno(args, { env }).spawn().status;
  if (code !== 0) Deno.exit(code);
}

async function checkCoverage() {
  const { stdout } = await deno(["coverage", "--lcov", "--include=/src/", "coverage"]).output();
  const lcov = new TextDecoder().decode(stdout);
  const sum = (pattern) => [...lcov.matchAll(pattern)].reduce((sum, [, n]) => sum + Number(n), 0);
  const percent = 100 * sum(/^LH:(\d+)/gm) / sum(/^LF:(\d+)/gm);
  console.log(`Line coverage of src/: ${percent.toFixed(1)}%, and ${MIN_COVERAGE}% is required.`);
  if (!(percent >= MIN_COVERAGE)) Deno.exit(1);
}

let importMap = Deno.env.get("SLUICE_IMPORT_MAP");
if (!importMap && (Deno.env.get("SLUICE_OFFLINE") === "1" || !await canFetchStd())) {
  console.log("The @std packages were not fetched from JSR: using the stand-ins in tests/offline.");
  importMap = OFFLINE_MAP;
}
const flags = [
  "-A",
  "--no-check",
  ...importMap && importMap !== "deno.json" ? ["--import-map", importMap] : [],
];
const [mode, ...rest] = Deno.args;

if (mode === "--simulate") await run("run", ...flags, "tests/simulation/main.ts", ...rest);
else if (mode === "--faults") await run("run", ...flags, "tests/faults/main.ts", ...rest);
else {
  if (!NATS_SERVER) {
    console.log(
      'Leaving out the tests named "nats: …". To run them, install nats-server ' +
        "(apt-get install nats-server, brew install nats-server) or set SLUICE_NATS_SERVER.",
    );
    if (Deno.env.get("SLUICE_REQUIRE_NATS") === "1") Deno.exit(1);
  }
  const measured = mode === "--coverage";
  let args = Deno.args;
  if (measured) args = ["--coverage=coverage", "--coverage-raw-data-only", "--clean", ...rest];
  else if (mode === "--outages") args = [...rest, ...OUTAGES];
  else if (args.every((arg) => arg.startsWith("-"))) args = [`--ignore=${OUTAGES}`, ...args];
  await run("test", ...flags, "--doc", "--parallel", "--v8-flags=--expose-gc", ...args);
  if (measured) await checkCoverage();
}
