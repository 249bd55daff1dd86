// One contender's run of one row. Prints the figure.

import type { Row } from "./row.ts";

const [suite, work, contender] = Deno.args as [string, string, string];
const { rows }: { rows: Row[] } = await import(`./suites/${suite}.ts`);
console.log(String(await rows.find((row) => row.work === work)!.contenders[contender]!()));
Deno.exit(0);
