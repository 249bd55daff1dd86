// One run: starts the cluster and the clients, applies faults, waits for the backlog, and returns
// everything that was logged.

import { startLink } from "../nats/link.ts";
import { join } from "../nats/server.ts";
import { seeded } from "../support/data.ts";
import { LATER, startWorkingCluster, stateOf } from "./cluster.ts";
import { applyFaults } from "./faults.ts";
import { allSchedulersHave } from "./later.ts";
import { isDrained } from "./ledger.ts";
import { startClient } from "./processes.ts";
import { poll, waitFor } from "./waiting.ts";

/** Allows for an ack wait, an election and a backlog, one after the other. */
const RESUME_MS = 40_000;

const CLIENTS = [
  ...["publisher", "ordered", "unordered"].flatMap((role) =>
    [0, 1].map((n) => ({ role, name: `${role}-${n}` }))
  ),
  { role: "lone", name: "lone" },
  ...[0, 1].map((n) => ({ role: "scheduler", name: `scheduler-${n}` })),
];

export async function runScenario(seed, seconds, version) {
  const random = seeded(seed);
  const topic = {
    partitions: 1 + random.below(4),
    capacity: random.pick([50, 100, 200, 300, 2000]),
  };
  const clients = [];
  const links = {};
  const faults = [];
  const notes = [];
  const note = (type, fields = {}) => notes.push({ time: Date.now(), type, ...fields });
  const noteFailure = (error) => note("broken", { message: error.message });
  const records = () => [...clients.flatMap((client) => client.records), ...notes];
  const command = (role) =>
    Promise.all(clients.filter((one) => one.role === role).map((one) => one.command()));
  /** A scheduler can tell that nothing is left only once the other has made its last call. */
  const emptySchedule = async () => {
    await command("scheduler");
    await poll(RESUME_MS, () => allSchedulersHave(records(), "called"));
    await command("scheduler");
    return await poll(RESUME_MS, () => allSchedulersHave(records(), "emptied"));
  };

  await using stack = new AsyncDisposableStack();
  const { nodes } = stack.use(await startWorkingCluster());
  try {
    const { broker, api } = stack.use(await join(nodes, {}, { replicas: 3 }));
    await broker.createTopic("t", topic);
    await broker.createGroup("ordered", "t");
    await broker.createGroup("unordered", "t", { order: "none" });
    await broker.createTopic(LATER, topic);
    await broker.createGroup("reader", LATER, { order: "none" });
    // Left open, it would purge for the clients, from a connection that no fault reaches.
    await broker.close();

    for (const { role, name } of CLIENTS) {
      links[name] = await Promise.all(nodes.map(async (node) => stack.use(await startLink(node))));
      const servers = links[name].map(({ address }) => ({ address }));
      // With the longest interval, a silent connection can outlive the ack wait.
      const pingInterval = random.pick([2000, 3000, 6000]);
      const settings = { role, name, servers, pingInterval, seed: random.below(2 ** 30) };
      clients.push(stack.use(startClient(settings, note)));
    }
    const isReady = (client) => client.records.some(({ type }) => type === "ready");
    await waitFor("the clients to be ready", () => clients.every(isReady));

    await command("publisher");
    const ms = seconds * 1000;
    await applyFaults({ seed, ms, version, nodes, api, clients, links, timeline: faults })
      .catch(noteFailure);
    note("healed");
    await command("publisher");
    const [drained, emptied] = await Promise.all([
      poll(RESUME_MS, () => isDrained({ records: records(), faults })),
      emptySchedule(),
    ]);
    if (drained) note("drained");
    if (!drained || !emptied) note("state", { state: await stateOf(api) });

    // A member that is killed may have stored a letter and not yet logged it.
    const reader = stack.use(await join(nodes, {}, { replicas: 3 }));
    for (const { message, subscription } of await reader.broker.deadLetters.list()) {
      note("dead-letter", { client: subscription, message: `${message.payload} is in the store` });
    }
  } catch (error) {
    noteFailure(error);
  }
  await Promise.all(clients.map((client) => client.kill()));
  return {
    topic,
    records: records(),
    faults,
    stderr: Object.fromEntries(clients.map(({ name, stderr }) => [name, stderr])),
    servers: nodes.map(({ log }) => log),
  };
}
