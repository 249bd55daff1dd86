// One run on NATS: starts the cluster and the clients, applies faults, waits for the backlog, and
// returns everything that was logged.

import { startLink } from "../nats/link.ts";
import { join } from "../nats/server.ts";
import { seeded } from "../support/data.ts";
import { startWorkingCluster, stateOf } from "./cluster.ts";
import { applyFaults } from "./faults.ts";
import { isDrained } from "./ledger.ts";
import { startClient } from "./processes.ts";
import { command, createTopics, finish, noteLetters } from "./steps.ts";
import { waitFor } from "./waiting.ts";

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

  await using stack = new AsyncDisposableStack();
  const { nodes } = stack.use(await startWorkingCluster());
  try {
    const { broker, api } = stack.use(await join(nodes, {}, { replicas: 3 }));
    await createTopics(broker, topic);
    // Left open, it would purge for the clients, from a connection that no fault reaches.
    await broker.close();

    for (const { role, name } of CLIENTS) {
      links[name] = await Promise.all(nodes.map(async (node) => stack.use(await startLink(node))));
      const servers = links[name].map(({ address }) => ({ address }));
      // With the longest interval, a silent connection can outlive the ack wait.
      const pingInterval = random.pick([2000, 3000, 6000]);
      const seed = random.below(2 ** 30);
      const settings = { engine: "nats", role, name, servers, pingInterval, seed };
      clients.push(stack.use(startClient(settings, note)));
    }
    const isReady = (client) => client.records.some(({ type }) => type === "ready");
    await waitFor("the clients to be ready", () => clients.every(isReady));

    await command(clients, "publisher", "start");
    const ms = seconds * 1000;
    await applyFaults({ seed, ms, version, nodes, api, clients, links, timeline: faults })
      .catch(noteFailure);
    const drained = () => isDrained({ records: records(), faults });
    if (!await finish({ clients, records, note, drained })) {
      note("state", { state: await stateOf(api) });
    }

    const reader = stack.use(await join(nodes, {}, { replicas: 3 }));
    await noteLetters(reader.broker, note);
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
