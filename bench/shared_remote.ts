// A trial's handle on a broker in another process.

import { spawn } from "node:child_process";
import { createInterface } from "node:readline";
import { now, sleep } from "./clock.ts";
import { expect, times } from "./row.ts";
import type { Commands, Setting } from "./shared_process.ts";

/** Runs a command in the process. It takes one at a time. */
export type Remote = <Name extends keyof Commands>(
  name: Name,
  ...args: Parameters<Commands[Name]>
) => Promise<Awaited<ReturnType<Commands[Name]>>>;

const PATIENCE_MS = 30_000;

const children: ReturnType<typeof spawn>[] = [];
// Added before any folder's listener, so that brokers are killed before their file is removed.
addEventListener("unload", () => children.forEach((child) => child.kill("SIGKILL")));

/** Resolves once the process has opened the file. */
export async function startRemote(setting: Setting): Promise<Remote> {
  const script = import.meta.resolve("./shared_process.ts");
  const config = Deno.env.get("SLUICE_BENCH_CONFIG")!;
  const args = ["run", "-A", "--quiet", "--config", config, script, JSON.stringify(setting)];
  const child = spawn(Deno.execPath(), args, { stdio: ["pipe", "pipe", "inherit"] });
  children.push(child);
  const lines = createInterface({ input: child.stdout })[Symbol.asyncIterator]();

  async function answerTo<T>(command: string): Promise<T> {
    const { done, value } = await lines.next();
    if (done) throw new Error(`A broker's process ended during "${command}"`);
    return JSON.parse(value).result;
  }

  await answerTo("open");
  return (name, ...args) => {
    child.stdin.write(`${JSON.stringify([name, args])}\n`);
    return answerTo(name);
  };
}

export function startRemotes(count: number, setting: Setting): Promise<Remote[]> {
  return Promise.all(times(count, () => startRemote(setting)));
}

/**
 * Waits until they have handled `count` messages between them since their last reset, and throws if
 * it is more. Returns the count of each.
 */
export async function untilHandled(remotes: Remote[], count: number): Promise<number[]> {
  const deadline = now() + PATIENCE_MS;
  while (true) {
    // The pause comes first, so that the question does not wake a process ahead of its message.
    await sleep(100);
    const counts = await Promise.all(remotes.map((remote) => remote("handled")));
    const total = counts.reduce((a, b) => a + b);
    if (total < count && now() < deadline) continue;
    expect(total, count);
    return counts;
  }
}
