// The program `cli events.db <command>`: opens the file in the way that the command needs.

import { closeSync, existsSync, openSync, rmSync } from "node:fs";
import { join, resolve } from "node:path";
import process from "node:process";
import { cannot } from "../base/check.ts";
import { Broker } from "../broker/broker.ts";
import { select } from "../channel/select.ts";
import { sqlite } from "../engines/sqlite/mod.ts";
import { openExisting, openFailure, openShared } from "../engines/sqlite/open.ts";
import { VERSION } from "../engines/sqlite/schema.ts";
import { PeekingStore } from "../engines/sqlite/shared/peeking.ts";
import { ReadOnlyStore } from "../engines/sqlite/shared/read_only.ts";
import { type Engine, OPEN, type StoreFile } from "../storage/engine.ts";
import { type Call, type Command, parse } from "./arguments.ts";
import { backUp } from "./backup.ts";
import { COMMANDS } from "./commands.ts";
import { helpOf } from "./help.ts";
import { exitCodeOf, print, warn } from "./output.ts";
import { interruption } from "./signals.ts";

/** The others have to join the file as a broker. */
const READS_ONLY: Command[] = ["stats", "pending", "letters"];

/** Resolves with the exit code. The caller has to exit, since an interrupted command may go on. */
export function main(args: string[]): Promise<number> {
  // `process.stdout` would block on a full pipe, and Ctrl-C would not be heard.
  const stdout = Deno.stdout.writable.getWriter();
  const write = (text: string) => stdout.write(new TextEncoder().encode(text));
  return exitCodeOf(async () => {
    const call = parse(args, true);
    if (call === undefined) return await print([helpOf(true)], write);
    const { path, command } = call;
    checkWritable(path);
    const [db, format] = openExisting(path);
    let engine: Engine;
    let interrupted: AbortSignal;
    try {
      if (command === "backup") return await print(backUp(db, call.operands[0]!), write);
      interrupted = interruption();
      engine = format === VERSION ? engineFor(call) : await copyOf(db, format, call);
    } finally {
      db.close();
    }
    const work = (broker: Broker) => print(COMMANDS[command](broker, call), write);
    await withBroker(engine, interrupted, work);
  });
}

/**
 * SQLite would open it read-only, and leave a `-wal` and a `-shm` that lock the file's owner out. This
 * has to come before any connection, since closing a file drops the process's locks on it.
 */
function checkWritable(path: string): void {
  try {
    if (existsSync(path)) closeSync(openSync(path, "r+"));
  } catch (error) {
    const { code } = error as { code?: string };
    if (code === "EISDIR") return;
    const advice = "it is not writable: run this as its owner, or on a copy";
    throw openFailure(path, code === "EACCES" || code === "EROFS" ? new Error(advice) : error);
  }
}

function engineFor({ path, command }: Call): Engine {
  if (READS_ONLY.includes(command)) {
    return { [OPEN]: (host) => new ReadOnlyStore(openExisting(path)[0], host) };
  }
  if (command !== "tail") return sqlite(resolve(path), { shared: true });
  return { [OPEN]: (host) => new PeekingStore(openShared(path, "normal"), undefined, host) };
}

/** Opening a file of an older format would upgrade it. */
async function copyOf(file: StoreFile, format: number, { command }: Call): Promise<Engine> {
  if (!READS_ONLY.includes(command) && command !== "tail") {
    throw new Error(
      `${cannot("change", file.path)}: that would upgrade it from format ${format}, and older ` +
        "releases would refuse it. Start your program with this release first",
    );
  }
  const folder = Deno.makeTempDirSync({ prefix: "sluice-" });
  process.on("exit", () => rmSync(folder, { recursive: true }));
  await file.copyTo(join(folder, "copy.db"));
  return sqlite(join(folder, "copy.db"));
}

/** The broker is closed even after a signal, so that it leaves nothing behind. */
async function withBroker(
  engine: Engine,
  interrupted: AbortSignal,
  work: (broker: Broker) => Promise<void>,
): Promise<void> {
  const broker = new Broker({
    engine,
    maxTopics: Infinity,
    onEvent({ type, description }): void {
      if ((type === "stall" || type === "error") && !interrupted.aborted) warn(description);
    },
  });
  try {
    await select({ done: work(broker) }, { signal: interrupted });
  } finally {
    await broker.close({ timeout: 0 });
  }
}
