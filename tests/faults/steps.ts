// The steps before and after the faults, which are the same on every engine.

import { LATER } from "./beat.ts";
import { allSchedulersHave } from "./later.ts";
import { poll } from "./waiting.ts";

/** Allows for an ack wait, an election and a backlog, one after the other. */
const RESUME_MS = 40_000;

export async function createTopics(broker, options) {
  await broker.createTopic("t", options);
  await broker.createGroup("ordered", "t");
  await broker.createGroup("unordered", "t", { order: "none" });
  await broker.createTopic(LATER, options);
  await broker.createGroup("reader", LATER, { order: "none" });
}

export function command(clients, role, word) {
  return Promise.all(clients.filter((one) => one.role === role).map((one) => one.command(word)));
}

/** A scheduler can tell that nothing is left only once the other has made its last call. */
async function emptySchedule(clients, records) {
  await command(clients, "scheduler", "finish");
  await poll(RESUME_MS, () => allSchedulersHave(records(), "called"));
  await command(clients, "scheduler", "watch");
  return await poll(RESUME_MS, () => allSchedulersHave(records(), "emptied"));
}

/** Ends the load. Resolves with whether the backlog and the schedule have emptied in time. */
export async function finish({ clients, records, note, drained }) {
  note("healed");
  await command(clients, "publisher", "finish");
  const [handled, emptied] = await Promise.all([
    poll(RESUME_MS, drained),
    emptySchedule(clients, records),
  ]);
  if (handled) note("drained");
  return handled && emptied;
}

/** A member that is killed may have stored a letter and not yet logged it. */
export async function noteLetters(broker, note) {
  for (const { message, subscription } of await broker.deadLetters.list()) {
    note("dead-letter", { client: subscription, message: `${message.payload} is in the store` });
  }
}
