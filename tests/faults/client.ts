// What every client process has: its settings, its log and its broker.

import { join } from "../nats/server.ts";

export const settings = JSON.parse(Deno.args[0]);

/** Writes at once, so that a process that is killed has logged all that it did. */
export function log(type, fields = {}) {
  const line = JSON.stringify({ time: Date.now(), client: settings.name, type, ...fields });
  let bytes = new TextEncoder().encode(`${line}\n`);
  while (bytes.length > 0) bytes = bytes.subarray(Deno.stdout.writeSync(bytes));
}

/** Resolves with the next word from the run. Exits if the run is gone, so as not to outlive it. */
export async function nextCommand() {
  if (await Deno.stdin.read(new Uint8Array(64)) === null) Deno.exit(1);
}

function onEvent({ type, description }) {
  if (type === "error" || type === "dead-letter") log(type, { message: description });
}

export const { broker } = await join(settings.servers, { onEvent }, { replicas: 3 }, {
  pingInterval: settings.pingInterval,
  // A frozen node accepts a connection and never greets it.
  timeout: 2000,
  waitOnFirstConnect: true,
});
