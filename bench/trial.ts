// One contender's run of one row. Prints its figures as JSON.

import { positionals } from "./flags.ts";
import { exitOnError, type Figure, type Row } from "./row.ts";

exitOnError();
const [suite, work, contender] = positionals as [string, string, string];
const { rows }: { rows: Row[] } = await import(`./suites/${suite}.ts`);
const { ours, peers } = rows.find((row) => row.work === work)!;
const trial = { ...ours, ...peers }[contender]!;
const result = await trial();
const figures: Figure[] = typeof result === "number" ? [[contender, result]] : result;
// As text, since JSON has no Infinity or NaN.
console.log(JSON.stringify(figures.map(([name, value]) => [name, String(value)])));
Deno.exit(0);
