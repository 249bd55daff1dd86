/**
 * The command line: what is stuck and why, and the means to mend it.
 *
 * ```sh
 * deno run -RW jsr:@sluice/broker/cli events.db stats
 * deno run -RW jsr:@sluice/broker/cli --help
 * ```
 *
 * @example The same commands on any other broker
 * ```ts
 * import { Broker } from "@sluice/broker";
 * import { run } from "@sluice/broker/cli";
 *
 * await using broker = new Broker(); // with your engine and codec
 * const exitCode = await run(broker, ["stats"]); // or Deno.args
 * ```
 *
 * @module
 */

import process from "node:process";
import { check, type Rule } from "../base/check.ts";
import { refuseOtherVersion } from "../base/copies.ts";
import type { Broker } from "../broker/broker.ts";
import { PARTS } from "../broker/parts.ts";
import { parse } from "./arguments.ts";
import { backUp } from "./backup.ts";
import { COMMANDS } from "./commands.ts";
import { main } from "./file.ts";
import { helpOf } from "./help.ts";
import { exitCodeOf, print } from "./output.ts";

const ACTION = "run a command";
const BROKER: Rule = { allowed: "a Broker", is: (broker) => PARTS in Object(broker) };
const ARGS: Rule = {
  allowed: "an array of strings",
  is: (args) => Array.isArray(args) && args.every((arg) => typeof arg === "string"),
};

/**
 * Runs one command, such as `["letters", "--topic", "mail"]`, on `broker`, and leaves that open. It
 * prints to the process's standard output and error, and resolves with the exit code: 0, 1 if the
 * command failed, or 2 if the arguments are wrong. `tail` goes on until the broker closes.
 */
export async function run<Topics extends object>(
  broker: Broker<Topics>,
  args: readonly string[],
): Promise<number> {
  refuseOtherVersion(broker, PARTS, ACTION);
  check(broker, BROKER, "the broker", ACTION);
  check(args, ARGS, "args", ACTION);
  return await exitCodeOf(async () => {
    const call = parse(args, false);
    if (call === undefined) return await print([helpOf(false)], write);
    const output = call.command === "backup"
      ? backUp(broker[PARTS].store.file, call.operands[0]!)
      : COMMANDS[call.command](broker as unknown as Broker, call);
    await print(output, write);
  });
}

function write(text: string): Promise<void> {
  const { promise, resolve, reject } = Promise.withResolvers<void>();
  // A write that fails also emits its error, which would end the process if no one listened.
  process.stdout.once("error", reject).write(text, (error) => {
    if (error) return reject(error);
    process.stdout.off("error", reject);
    resolve();
  });
  return promise;
}

if (import.meta.main) process.exit(await main(process.argv.slice(2)));
