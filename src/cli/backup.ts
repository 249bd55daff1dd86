import { closeSync, lstatSync, openSync, renameSync, rmSync, statSync } from "node:fs";
import { resolve } from "node:path";
import { cannot } from "../base/check.ts";
import { show } from "../base/show.ts";
import type { StoreFile } from "../storage/engine.ts";
import type { Output } from "./output.ts";
import { counted } from "./words.ts";

/** The copy is made under another name, so that one that is cut short never passes for a backup. */
export async function* backUp(file: StoreFile | undefined, target: string): Output {
  const refusal = cannot("back up to", target);
  if (file === undefined) {
    throw new Error(`${refusal}: only a SQLite store is a file`);
  }
  if (target === "" || resolve(target).startsWith(`${resolve(file.path)}-`)) {
    throw new Error(`${refusal}: ${target ? "such names belong to the store" : "<file> is empty"}`);
  }
  // Resolved, so that SQLite takes no name for a URL or for memory.
  const partial = resolve(`${target}.partial`);
  // SQLite would apply an old WAL to the copy.
  for (const path of [target, `${target}-wal`, `${target}.partial`]) {
    const taken = lstatSync(path, { throwIfNoEntry: false });
    if (taken) throw new Error(`${refusal}: ${path === target ? "it" : show(path)} exists`);
  }
  try {
    const create = (path: string) => closeSync(openSync(path, "wx", statSync(file.path).mode));
    create(partial);
    try {
      await file.copyTo(partial);
      create(target); // A rename alone would replace a file that has been made meanwhile.
      renameSync(partial, target);
    } finally {
      rmSync(partial, { force: true });
    }
  } catch (cause) {
    throw new Error(`${refusal}: ${(cause as Error).message}`);
  }
  yield [`Copied ${counted(statSync(target).size, "byte")} to ${show(target)}.`];
}
