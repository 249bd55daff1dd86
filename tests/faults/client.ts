// What every client has, in a process or a thread: its broker, and a way to leave.

import { log, nextCommand, settings } from "./contact.ts";

function onEvent({ type, description }) {
  if (type === "error" || type === "dead-letter") log(type, { message: description });
}

// By a computed name, so that a client does not load the other engine at each of its many starts.
const { openBroker } = await import(`./open_${settings.engine}.ts`);
log("opening");
export const broker = await openBroker(settings, onEvent);

/** Closes the broker, and waits for the run to end this client. */
export async function leave(options) {
  log("closing");
  await broker.close(options);
  log("closed");
  while (true) await nextCommand();
}
