// deno task bench [--rounds=5] [--chart] [suite …] [--only=text]
//
// Prints a Markdown table per suite. Every trial is a fresh process, and rounds are interleaved,
// so that a noisy moment hits all contenders alike.

import { drawChart } from "./chart.ts";
import { percentile, type Row } from "./row.ts";

const SUITES = ["fan_out", "channels", "footprint", "scale", "size", "sqlite", "nats"];

const option = (name: string): string | undefined =>
  Deno.args.find((arg) => arg.startsWith(`--${name}=`))?.slice(name.length + 3);
const here = (path: string): string => decodeURIComponent(new URL(path, import.meta.url).pathname);

async function trial(suite: string, work: string, contender: string): Promise<number> {
  const flags = ["-A", "--quiet", "--v8-flags=--expose-gc", "--config", here("deno.json")];
  const { success, stdout } = await new Deno.Command(Deno.execPath(), {
    args: ["run", ...flags, here("trial.ts"), suite, work, contender],
    stderr: "inherit",
  }).output();
  if (!success) throw new Error(`${contender} failed at "${work}"`);
  return Number(new TextDecoder().decode(stdout));
}

async function measure(suite: string, row: Row): Promise<[string, number][]> {
  const samples = new Map(Object.keys(row.contenders).map((name) => [name, [] as number[]]));
  for (let round = 0; round < Number(option("rounds") ?? row.rounds ?? 5); round++) {
    for (const [name, values] of samples) values.push(await trial(suite, row.work, name));
  }
  return [...samples].map(([name, values]) => [name, percentile(values, 0.5)]);
}

const format = (value: number): string =>
  value.toLocaleString("en", { maximumSignificantDigits: 3 });

function line({ work, unit, goal }: Row, medians: [string, number][]): string {
  const figures = medians.map(([name, value]) => `${name} ${format(value)}`).join("; ");
  if (goal === undefined) return `| ${work} | ${unit} | ${figures} | | |`;
  const [ours, ...rivals] = medians.filter(([name]) => name[0] !== "(").map(([, value]) => value);
  const score = goal.score(ours!, rivals);
  const verdict = `${format(score)}${goal.met(score) ? "" : " **missed**"}`;
  return `| ${work} | ${unit} | ${figures} | ${goal.text} | ${verdict} |`;
}

const chosen = Deno.args.filter((arg) => !arg.startsWith("--"));
const unknown = chosen.find((suite) => !SUITES.includes(suite));
if (unknown) throw new Error(`No suite "${unknown}": choose from ${SUITES.join(", ")}`);

for (const suite of chosen.length > 0 ? chosen : SUITES) {
  const { rows }: { rows: Row[] } = await import(`./suites/${suite}.ts`);
  const results = new Map<string, [string, number][]>();
  console.log(`\n${suite}\n\n| Work | Unit | Medians | Goal | Result |\n${"| --- ".repeat(5)}|`);
  for (const row of rows.filter(({ work }) => work.includes(option("only") ?? ""))) {
    results.set(row.work, await measure(suite, row));
    console.log(line(row, results.get(row.work)!));
  }
  if (suite === "fan_out" && Deno.args.includes("--chart")) {
    Deno.writeTextFileSync(here("../docs/throughput.svg"), drawChart([...results].slice(0, 3)));
  }
}
