// Keeps one client going through its many lives, in a process of its own or a thread of a host.
//
//   starting → up → leaving → ending → down → starting
//
// A kill goes to "ending" from any earlier state. `tend` makes the steps that wait for the client.

import { startClient } from "../processes.ts";
import { startThread } from "./threads.ts";

const PATIENCE_MS = 20_000;

export function startSlot(settings, host, note) {
  const { name, role } = settings;
  const client = host ? startThread(settings, host) : startClient(settings, note);
  const process = host ?? client;
  /** The index in the process's records at which this life began. */
  let first = 0;
  let since = Date.now();
  let downtime = 0;

  function enter(state) {
    slot.state = state;
    since = Date.now();
  }

  async function end(pause) {
    enter("ending");
    downtime = pause;
    await client.kill();
    enter("down");
  }

  const slot = {
    name,
    role,
    process,
    inThread: host !== undefined,
    state: "starting",
    command: (word) => client.command(word),
    hasLogged: (type) =>
      process.records.slice(first).some((one) => one.life === client.life && one.type === type),
    /** Kills the client alone, and has it start again after `pause` ms. */
    kill(pause) {
      if (!host) note("killed", { client: name, life: client.life });
      return end(pause);
    },
    /** Its host is about to be killed. Returns what to call once that has started again. */
    loseHost(pause) {
      note("killed", { client: name, life: client.life });
      enter("ending");
      downtime = pause;
      return () => enter("down");
    },
    leave(pause) {
      enter("leaving");
      downtime = pause;
      return client.command("leave");
    },
    async tend() {
      const { state } = slot;
      const waited = Date.now() - since;
      if (state === "down" && waited >= downtime) {
        first = process.records.length;
        client.start();
        enter("starting");
      } else if (state === "starting" && slot.hasLogged("ready")) {
        enter("up");
        if (role === "publisher") await client.command("start");
      } else if (state === "leaving" && slot.hasLogged("closed")) {
        await end(downtime);
      } else if ((state === "starting" || state === "leaving") && waited > PATIENCE_MS) {
        note("broken", { client: name, message: `${client.life} was ${state} for ${waited} ms` });
        await slot.kill(0);
      }
    },
  };
  return slot;
}
