// One contender's run of one row. Prints the figure.

import { positionals } from "./flags.ts";
import { exitOnError, type Row } from "./row.ts";

exitOnError();
const [suite, work, contender] = positionals as [string, string, string];
const { rows }: { rows: Row[] } = await import(`./suites/${suite}.ts`);
const { ours, peers } = rows.find((row) => row.work === work)!;
const trial = { ...ours, ...peers }[contender]!;
console.log(String(await trial()));
Deno.exit(0);
