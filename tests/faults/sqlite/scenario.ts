// One run on a shared file: starts the clients, applies faults, waits for the backlog, kills them
// all, and returns everything that was logged.

import { range, seeded } from "../../support/data.ts";
import { tempDir } from "../../support/process.ts";
import { withinPatience } from "../../support/waiting.ts";
import { openBroker } from "../open_sqlite.ts";
import { startClient } from "../processes.ts";
import { createTopics, finish, noteLetters } from "../steps.ts";
import { waitFor } from "../waiting.ts";
import { applyFaults } from "./faults.ts";
import { watchFile } from "./file.ts";
import { isDrained } from "./ledger.ts";
import { startSlot } from "./slots.ts";

/** For each client of a role, the host whose thread it is, or `null` for a process of its own. */
const CLIENTS = {
  publisher: [null, 0],
  ordered: [null, 0, 1],
  keyed: [null, 1],
  unordered: [null, 0],
  lone: [null, 1],
  scheduler: [null, 1],
};

/** Between a publisher's rounds. Thirteen brokers and their restarts have to fit on two cores. */
const PAUSE_MS = 25;

function every(ms, work) {
  const timer = setInterval(work, ms);
  return { [Symbol.dispose]: () => clearInterval(timer) };
}

export async function runScenario(seed, limits) {
  const random = seeded(seed);
  const topic = { partitions: random.pick([2, 3, 4, 8]), capacity: random.pick([50, 200, 2000]) };
  const processes = new Set();
  const faults = [];
  const notes = [];
  const note = (type, fields = {}) => notes.push({ time: Date.now(), type, ...fields });
  const noteFailure = (error) => note("broken", { message: error.message });
  const records = () => [...[...processes].map(({ records }) => records), notes].flat();

  using folder = tempDir();
  const path = `${folder.path}/events.db`;

  async function withBroker(work) {
    const onEvent = ({ type, description }) =>
      type === "error" && note(type, { message: description });
    const broker = openBroker({ path }, onEvent);
    await work(broker);
    await withinPatience(broker.close());
  }

  function startSlots() {
    const hosts = range(2).map((n) => startClient({ role: "host", name: `host-${n}` }, note));
    const common = { engine: "sqlite", path, pause: PAUSE_MS };
    const slots = Object.entries(CLIENTS).flatMap(([role, places]) =>
      places.map((place, n) => {
        const settings = { ...common, role, name: `${role}-${n}`, seed: random.below(2 ** 30) };
        return startSlot(settings, hosts[place], note);
      })
    );
    for (const { process } of slots) processes.add(process);
    return slots;
  }

  async function runClients() {
    using file = watchFile(path);
    const slots = startSlots();
    const allUp = () => slots.every(({ state }) => state === "up");
    using _tending = every(10, () => slots.forEach((slot) => slot.tend()));
    using _counting = every(500, () => {
      const census = file.census();
      if (census) note("census", { ...census, clients: slots.length });
    });
    await waitFor("the clients to be ready", allUp);
    await applyFaults({ seed, ...limits, slots, file, timeline: faults });
    await waitFor("the clients to be back", allUp);
    const drained = () => isDrained({ records: records() });
    await finish({ clients: slots, records, note, drained });
  }

  try {
    await withBroker(async (broker) => {
      await createTopics(broker, topic);
      await broker.createGroup("keyed", "t", { order: "key" });
    });
    // They end by a kill, so that the last broker has as much as possible to clear away.
    await runClients().finally(() => Promise.all([...processes].map((one) => one.kill())));
    await withBroker((broker) => noteLetters(broker, note));
    using file = watchFile(path);
    note("census", { ...file.census(), clients: 0 });
  } catch (error) {
    noteFailure(error);
  }
  return {
    topic,
    records: records(),
    faults,
    stderr: Object.fromEntries([...processes].map(({ name, stderr }) => [name, stderr])),
  };
}
