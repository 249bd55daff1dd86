// The command line. Trials parse it too, so that they build the same rows as the main process.

import { parseArgs } from "node:util";

export const { values: flags, positionals } = parseArgs({
  args: Deno.args,
  allowPositionals: true,
  options: {
    "against": { type: "string" },
    "chart": { type: "boolean", default: false },
    "no-peers": { type: "boolean", default: false },
    "only": { type: "string", default: "" },
    "quick": { type: "boolean", default: false },
    "rounds": { type: "string" },
  },
});

/** Returns a number of messages, or a fifth of it in a quick run. */
export function scaled(count: number): number {
  return flags.quick ? Math.ceil(count / 5) : count;
}
