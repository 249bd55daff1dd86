// The program `cli events.db <command>`: opens the file in the way that the command needs.

import { rmSync } from "node:fs";
import { join, resolve } from "node:path";
import process from "node:process";
import { cannot } from "../base/check.ts";
import { Broker } from "../broker/broker.ts";
import { sqlite } from "../engines/sqlite/mod.ts";
import { openExisting } from "../engines/sqlite/open.ts";
import { VERSION } from "../engines/sqlite/schema.ts";
import { ReadOnlyStore } from "../engines/sqlite/shared/read_only.ts";
import { type Engine, OPEN } from "../storage/engine.ts";
import { type Call, type Command, parse } from "./arguments.ts";
import { backUp } from "./backup.ts";
import { COMMANDS } from "./commands.ts";
import { helpOf } from "./help.ts";
import { exitCodeOf, Interrupted, print, warn } from "./output.ts";

/** The others have to join the file as a broker. */
const READS_ONLY: Command[] = ["stats", "pending", "letters"];
/** As a shell reports a program that a signal has ended. */
const EXIT_CODES = { SIGINT: 130, SIGTERM: 143 };

/** Resolves with the exit code. The caller has to exit, since an interrupted command may go on. */
export function main(args: string[]): Promise<number> {
  // `process.stdout` would block on a full pipe, and Ctrl-C would not be heard.
  const stdout = Deno.stdout.writable.getWriter();
  const write = (text: string) => stdout.write(new TextEncoder().encode(text));
  return exitCodeOf(async () => {
    const call = parse(args, true);
    if (call === undefined) return await print([helpOf(true)], write);
    const { path, command } = call;
    const [db, format] = openExisting(path);
    let engine: Engine;
    try {
      if (command === "backup") return await print(backUp(db, call.operands[0]!), write);
      if (format === VERSION) {
        engine = engineFor(call);
      } else {
        // Opening it would upgrade it, so this looks at a copy.
        if (!READS_ONLY.includes(command) && command !== "tail") throw tooOld(path, format);
        const folder = Deno.makeTempDirSync({ prefix: "sluice-" });
        process.on("exit", () => rmSync(folder, { recursive: true }));
        await db.copyTo(join(folder, "copy.db"));
        engine = sqlite(join(folder, "copy.db"));
      }
    } finally {
      db.close();
    }
    await withBroker(engine, (broker) => print(COMMANDS[command](broker, call), write));
  });
}

function engineFor({ path, command }: Call): Engine {
  if (!READS_ONLY.includes(command)) return sqlite(resolve(path), { shared: true });
  return { [OPEN]: (host) => new ReadOnlyStore(openExisting(path)[0], host) };
}

function tooOld(path: string, format: number): Error {
  return new Error(
    `${cannot("change", path)}: that would upgrade it from format ${format}, and older releases ` +
      "would refuse it. Start your program with this release first",
  );
}

/** The broker is closed even after a signal, so that it leaves nothing behind. */
async function withBroker(engine: Engine, work: (broker: Broker) => Promise<void>): Promise<void> {
  const signalled = new Promise<never>((_, reject) => {
    for (const [signal, code] of Object.entries(EXIT_CODES)) {
      process.once(signal, () => reject(new Interrupted(code)));
    }
  });
  const broker = new Broker({
    engine,
    maxTopics: Infinity,
    onEvent({ type, description }): void {
      if (type === "stall" || type === "error") warn(description);
    },
  });
  try {
    await Promise.race([work(broker), signalled]);
  } finally {
    await broker.close({ timeout: 0 });
  }
}
