// Checks all that can be checked of a command line before anything is opened.

import { parseArgs } from "node:util";
import { show } from "../base/show.ts";
import type { StartPosition } from "../storage/engine.ts";
import { parseFrom } from "./from.ts";
import { UsageError } from "./output.ts";

const OPTIONS = {
  topic: { type: "string", multiple: true },
  subscription: { type: "string", multiple: true },
  id: { type: "string", multiple: true },
  limit: { type: "string", multiple: true },
  from: { type: "string", multiple: true },
  all: { type: "boolean" },
  json: { type: "boolean" },
  help: { type: "boolean", short: "h" },
} as const;

const FILTER = ["topic", "subscription", "id"] as const;

/** Each command's operands, and then its options. */
const SYNTAX = {
  stats: [[], ["json"]],
  pending: [[], ["topic", "subscription", "limit", "json"]],
  letters: [[], [...FILTER, "limit", "json"]],
  redrive: [[], [...FILTER, "limit", "all"]],
  remove: [[], [...FILTER, "limit", "all"]],
  pause: [["<group>"], []],
  resume: [["<group>"], []],
  seek: [["<group>", "<from>"], ["topic"]],
  tail: [["<topic>"], ["from"]],
  backup: [["<file>"], []],
} satisfies Record<string, [string[], (keyof typeof OPTIONS)[]]>;

export type Command = keyof typeof SYNTAX;

export interface Call {
  /** The store's file, if the arguments name one. */
  readonly path: string;
  readonly command: Command;
  readonly operands: readonly string[];
  /** Only those that were given. */
  readonly filter: { topic?: string; subscription?: string; id?: string };
  readonly limit: number | undefined;
  readonly from: StartPosition;
  readonly json: boolean;
}

/** Returns nothing if help is asked for. Throws a `UsageError`. */
export function parse(args: readonly string[], withPath: boolean): Call | undefined {
  const { values, positionals } = split(args);
  if (values.help) return undefined;
  const path = withPath ? positionals.shift() : "";
  if (path === undefined) throw new UsageError("Give the store's file and a command, or --help");
  const command = commandOf(positionals.shift(), path);
  checkSyntax(command, positionals, Object.keys(values));
  const one = (name: "limit" | "from" | typeof FILTER[number]) => {
    if (values[name]?.[1] !== undefined) throw new UsageError(`--${name} can be given only once`);
    return values[name]?.[0];
  };
  const given = FILTER.filter((name) => name in values);
  if ((command === "redrive" || command === "remove") && given.length === 0 && !values.all) {
    throw new UsageError(`${command} needs --topic, --subscription or --id, or else --all`);
  }
  return {
    path,
    command,
    operands: positionals,
    filter: Object.fromEntries(given.map((name) => [name, one(name)])),
    limit: limitOf(one("limit")),
    from: parseFrom(command === "seek" ? positionals[1]! : one("from") ?? "latest"),
    json: values.json === true,
  };
}

function split(
  args: readonly string[],
): ReturnType<typeof parseArgs<{ options: typeof OPTIONS; allowPositionals: true }>> {
  try {
    return parseArgs({ args: [...args], options: OPTIONS, allowPositionals: true });
  } catch (error) {
    const [problem] = (error as Error).message.split(/\.\s/); // It goes on at length.
    throw new UsageError(`${problem}: see --help`);
  }
}

function isCommand(name: string): name is Command {
  return Object.hasOwn(SYNTAX, name);
}

function commandOf(name: string | undefined, path: string): Command {
  if (name !== undefined && isCommand(name)) return name;
  if (isCommand(path)) {
    throw new UsageError(`Give the store's file first, as in: events.db ${path}`);
  }
  const problem = name === undefined ? "Give a command" : `There is no command ${show(name)}`;
  throw new UsageError(`${problem}: choose from ${Object.keys(SYNTAX).join(", ")}`);
}

function checkSyntax(command: Command, operands: string[], options: string[]): void {
  const [wanted, allowed]: [string[], string[]] = SYNTAX[command];
  const unknown = options.find((name) => !allowed.includes(name));
  if (unknown) throw new UsageError(`${command} does not take --${unknown}`);
  if (operands.length < wanted.length) throw new UsageError(`${command} needs ${wanted.join(" ")}`);
  if (operands.length > wanted.length) {
    throw new UsageError(`${command} does not take the argument ${show(operands[wanted.length])}`);
  }
}

function limitOf(text: string | undefined): number | undefined {
  if (text === undefined) return undefined;
  if (/^[1-9]\d{0,14}$/.test(text)) return Number(text);
  throw new UsageError(`--limit must be a whole number from 1, got ${show(text)}`);
}
