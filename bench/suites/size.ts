// Bytes of each entry point, bundled, minified and gzipped.

import { gzipSync } from "node:zlib";
import { atMost, type Row } from "../row.ts";

function size(work: string, entry: string, limit: number): Row {
  const measure = async (): Promise<number> => {
    const args = ["bundle", "--quiet", "--minify", `${import.meta.dirname}/../../${entry}`];
    const { success, stdout } = await new Deno.Command(Deno.execPath(), { args }).output();
    if (!success) throw new Error(`Cannot bundle ${entry}`);
    return gzipSync(stdout, { level: 9 }).length / 1024;
  };
  return { work, unit: "KB", contenders: { Sluice: measure }, goal: atMost(limit), rounds: 1 };
}

export const rows: Row[] = [
  size("The core", "mod.ts", 18),
  size("`./channel`", "src/channel/mod.ts", 3.5),
];
