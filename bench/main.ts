// deno task bench [suite …] [flags]
//
//   --quick          Fewer rounds and fewer messages.
//   --rounds=5       That many rounds of every row.
//   --only=text      Only the rows that have this text in their name.
//   --against=path   Also runs Sluice from another checkout, and compares the two.
//   --no-peers       Runs Sluice alone.
//   --chart          Draws docs/throughput.svg from the fan_out suite.
//
// Prints a Markdown table per suite. Every trial is a fresh process, and rounds are interleaved,
// so that a noisy moment hits all contenders alike.

import { join, resolve } from "node:path";
import { pathToFileURL } from "node:url";
import { drawChart } from "./chart.ts";
import { flags, positionals } from "./flags.ts";
import { exitOnError, type Figure, percentile, type Row, temporaryFolder } from "./row.ts";

const SUITES = [
  "fan_out",
  "channels",
  "allocation",
  "footprint",
  "scale",
  "size",
  "sqlite",
  "shared",
  "jobs",
  "later",
  "queues",
  "operating",
  "nats",
];
const HERE = import.meta.dirname!;
const CONFIG = join(HERE, "deno.json");

/** Writes a copy of our config in which Sluice is what another checkout exports. */
function configFor(checkout: string): string {
  const config = JSON.parse(Deno.readTextFileSync(CONFIG));
  const { exports } = JSON.parse(Deno.readTextFileSync(join(checkout, "deno.json")));
  for (const name of Object.keys(config.imports)) {
    if (!name.startsWith("@sluice/broker")) continue;
    const entry = name.replace("@sluice/broker", ".");
    // An older checkout may lack an entry point, and then a suite that needs it fails.
    config.imports[name] = exports[entry] && pathToFileURL(resolve(checkout, exports[entry])).href;
  }
  const path = join(temporaryFolder(), "deno.json");
  Deno.writeTextFileSync(path, JSON.stringify(config));
  return path;
}

async function trial(suite: string, work: string, name: string, config: string): Promise<Figure[]> {
  const args = [
    "run",
    "-A",
    "--quiet",
    "--unstable-kv",
    "--v8-flags=--expose-gc",
    "--config",
    config,
  ];
  args.push(join(HERE, "trial.ts"), suite, work, name);
  if (flags.quick) args.push("--quick");
  const { success, stdout } = await new Deno.Command(Deno.execPath(), {
    args,
    // Processes that the trial starts have to load the same checkout.
    env: { SLUICE_BENCH_CONFIG: config },
    stderr: "inherit",
  }).output();
  if (!success) throw new Error(`${name} failed at "${work}", with ${config}`);
  const figures: [string, string][] = JSON.parse(new TextDecoder().decode(stdout));
  return figures.map(([name, value]) => [name, Number(value)]);
}

function medianOfEach(rounds: Figure[][]): Figure[] {
  return rounds[0]!.map(([name], i) => [name, percentile(rounds.map((all) => all[i]![1]), 0.5)]);
}

/** Returns the medians of this checkout and the peers, and those of the other checkout. */
async function measure(suite: string, row: Row): Promise<{ here: Figure[]; other: Figure[] }> {
  const runs: { name: string; config: string; samples: Figure[][] }[] = [];
  for (const name of Object.keys(row.ours)) {
    runs.push({ name, config: CONFIG, samples: [] });
    if (otherConfig) runs.push({ name, config: otherConfig, samples: [] });
  }
  if (!flags["no-peers"]) {
    for (const name of Object.keys(row.peers ?? {})) {
      runs.push({ name, config: CONFIG, samples: [] });
    }
  }
  const rounds = Number(flags.rounds ?? row.rounds ?? (flags.quick ? 3 : 5));
  for (let round = 0; round < rounds; round++) {
    for (const { name, config, samples } of runs) {
      samples.push(await trial(suite, row.work, name, config));
    }
  }
  const medians = (config: string | undefined): Figure[] =>
    runs
      .filter((run) => run.config === config)
      .flatMap(({ samples }) => medianOfEach(samples));
  return { here: medians(CONFIG), other: medians(otherConfig) };
}

function format(value: number): string {
  return value.toLocaleString("en", { maximumSignificantDigits: 3 });
}

function list(figures: Figure[], suffix = ""): string {
  return figures.map(([name, value]) => `${name} ${format(value)}${suffix}`).join("; ");
}

function verdict({ goal }: Row, figures: Figure[]): string {
  const [ours, ...rivals] = figures.filter(([name]) => name[0] !== "(").map(([, value]) => value);
  const score = goal?.score(ours!, rivals);
  if (goal === undefined || score === undefined) return "";
  return goal.met(score) ? format(score) : `${format(score)} **missed**`;
}

function printLine(cells: string[]): void {
  console.log(`| ${cells.join(" | ")} |`);
}

async function runSuite(suite: string): Promise<void> {
  const { rows }: { rows: Row[] } = await import(`./suites/${suite}.ts`);
  const chosen = rows.filter(({ work }) => work.includes(flags.only));
  if (chosen.length === 0) return;
  const headings = ["Work", "Unit", "Medians", "Goal", "Result"];
  if (otherConfig) headings.push("The other checkout", "This ÷ the other");
  console.log(`\n${suite}\n`);
  printLine(headings);
  printLine(headings.map(() => "---"));
  const panels: [string, Figure[]][] = [];
  for (const row of chosen) {
    const { here, other } = await measure(suite, row);
    const cells = [row.work, row.unit, list(here), row.goal?.text ?? "", verdict(row, here)];
    if (otherConfig) {
      const ratios = other.map(([name, value], i): Figure => [name, here[i]![1] / value]);
      cells.push(list(other), list(ratios, "×"));
    }
    printLine(cells);
    if (row.charted) panels.push([row.work, here]);
  }
  if (flags.chart && panels.length > 0) {
    Deno.writeTextFileSync(join(HERE, "../docs/throughput.svg"), drawChart(panels));
  }
}

exitOnError();
const unknown = positionals.find((suite) => !SUITES.includes(suite));
if (unknown) throw new Error(`No suite "${unknown}": choose from ${SUITES.join(", ")}`);
if (flags.rounds !== undefined && !/^[1-9]\d*$/.test(flags.rounds)) {
  throw new Error(`--rounds must be a whole number from 1, got "${flags.rounds}"`);
}
if (flags.chart && flags["no-peers"]) throw new Error("--chart needs the peers: drop --no-peers");

const otherConfig = flags.against === undefined ? undefined : configFor(flags.against);
for (const suite of positionals.length > 0 ? positionals : SUITES) await runSuite(suite);
