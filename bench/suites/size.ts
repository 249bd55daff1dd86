// Bytes of each entry point, bundled, minified and gzipped.

import { fileURLToPath } from "node:url";
import { gzipSync } from "node:zlib";
import { atMost, type Row } from "../row.ts";

function size(work: string, entry: string, limit: number): Row {
  const measure = async (): Promise<number> => {
    // The import map decides which checkout this is.
    const path = fileURLToPath(import.meta.resolve(entry));
    const args = ["bundle", "--quiet", "--minify", path];
    const { success, stdout } = await new Deno.Command(Deno.execPath(), { args }).output();
    if (!success) throw new Error(`Cannot bundle ${entry}`);
    return gzipSync(stdout, { level: 9 }).length / 1024;
  };
  return { work, unit: "KB", ours: { Sluice: measure }, goal: atMost(limit), rounds: 1 };
}

export const rows: Row[] = [
  size("The core", "@sluice/broker", 26),
  size("`./channel`", "@sluice/broker/channel", 3.5),
];
