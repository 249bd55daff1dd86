// All that the command line prints goes through here, so that no text reaches a terminal as a
// control code.

import { escapeChar, explain } from "../base/show.ts";

/** The arguments are wrong, whatever the store holds. */
export class UsageError extends Error {}

/** A signal has ended the command, which says nothing. */
export class Interrupted {
  readonly exitCode: number;

  constructor(exitCode: number) {
    this.exitCode = exitCode;
  }
}

/** Escapes what could steer a terminal, or reorder a line. JSON stays valid. */
export function printable(text: string): string {
  return text.replace(/[\p{Cc}\p{Bidi_Control}\u2028\u2029]/gu, escapeChar);
}

/** What a command prints, some lines at a time. */
export type Output = AsyncIterable<readonly string[]>;

/** It waits for each write, so a slow reader slows the command. */
export async function print(
  output: Output | (readonly string[])[],
  write: (text: string) => Promise<unknown>,
): Promise<void> {
  for await (const lines of output) {
    await write(lines.map((line) => `${printable(line)}\n`).join(""));
  }
}

export function warn(line: string): void {
  console.error("%s", printable(line));
}

/** Runs a command, and says in one line why it failed, if it did. */
export async function exitCodeOf(command: () => Promise<void>): Promise<number> {
  try {
    await command();
    return 0;
  } catch (error) {
    if (error instanceof Interrupted) return error.exitCode;
    if ((error as { code?: unknown } | null)?.code === "EPIPE") return 0; // The reader has enough.
    warn(error instanceof Error ? error.message : explain(error));
    return error instanceof UsageError ? 2 : 1;
  }
}
