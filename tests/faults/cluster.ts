// What the run asks of a NATS cluster: that it works, who leads, and whether a node has caught up.

import { join, startCluster } from "../nats/server.ts";
import { LATER } from "./beat.ts";
import { poll } from "./waiting.ts";

export const STREAM = "sluice_topic_t";

const STREAMS = [STREAM, `sluice_topic_${LATER}`];

async function canReplicate(nodes) {
  await using observer = await join(nodes);
  const succeeds = (...call) => observer.api(...call).then(({ error }) => !error, () => false);
  const probe = { name: "probe", num_replicas: 3 };
  return await poll(5000, () => succeeds("STREAM.CREATE.probe", probe)) &&
    await succeeds("STREAM.DELETE.probe");
}

/** Starts clusters until one works. A 2.10 node can start mute: see control_restart.ts. */
export async function startWorkingCluster() {
  for (let tries = 0; tries < 5; tries++) {
    await using stack = new AsyncDisposableStack();
    const cluster = stack.use(await startCluster());
    if (!await canReplicate(cluster.nodes)) continue;
    stack.move();
    return cluster;
  }
  throw new Error("Cannot start a cluster that takes a stream with three replicas");
}

/** The name in a node's `-n` flag. */
export const nameOf = (index) => `n${index}`;

/** Consumers of lone subscriptions and of seeks come and go, so only those of groups count. */
async function groupConsumers(api, stream = STREAM) {
  const { consumers } = await api(`CONSUMER.NAMES.${stream}`);
  return consumers.filter((name) => !/^[skx]_/.test(name)).sort();
}

/** Only the system account may ask for the meta leader, so it is read from the logs. */
function metaLeader(nodes) {
  const elected = /\] ([\d/]+ [\d:.]+) .*Self is new JetStream cluster metadata leader/g;
  const times = nodes.map(({ log }) => [...log.matchAll(elected)].at(-1)?.[1] ?? "");
  const latest = times.toSorted().at(-1);
  return latest && nameOf(times.indexOf(latest));
}

/**
 * Returns the name of the node that leads the `"stream"`, a `"consumer"` or the `"meta"` group, if
 * one does. `share` is from 0 to 1, and picks the consumer.
 */
export async function leaderOf(what, share, nodes, api) {
  try {
    if (what === "meta") return metaLeader(nodes);
    if (what === "stream") return (await api(`STREAM.INFO.${STREAM}`)).cluster.leader;
    const consumers = await groupConsumers(api);
    const consumer = consumers[Math.floor(share * consumers.length)];
    return (await api(`CONSUMER.INFO.${STREAM}.${consumer}`)).cluster.leader;
  } catch {
    // There is no answer during an election.
  }
}

/** What the servers say of the topics and the schedule, to tell why a run is stuck. */
export function stateOf(api) {
  const ask = (...call) => api(...call).catch(({ message }) => ({ error: message }));
  const all = [...STREAMS, "sluice_scheduled", "sluice_timers"];
  return Promise.all([
    ...all.map((stream) => ask(`STREAM.INFO.${stream}`, { subjects_filter: ">" })),
    ...STREAMS.map((stream) => ask(`CONSUMER.LIST.${stream}`)),
  ]);
}

/** Describes each stream and group that has no leader, or in which the node is not current. */
export async function lagsOf(name, since, api) {
  const lagOf = async (endpoint) => {
    const { cluster, error } = await api(endpoint).catch(({ message }) => ({ error: message }));
    const peer = cluster?.replicas?.find((peer) => peer.name === name);
    // A leader goes on calling a peer current for a while after it has last heard from it.
    const current = cluster?.leader && peer?.current && peer.active / 1e6 < Date.now() - since;
    return current || cluster?.leader === name
      ? []
      : `${endpoint} ${JSON.stringify(error ?? cluster)}`;
  };
  try {
    const { streams } = await api("STREAM.NAMES");
    const endpoints = streams.map((stream) => `STREAM.INFO.${stream}`);
    for (const stream of STREAMS) {
      const consumers = await groupConsumers(api, stream);
      endpoints.push(...consumers.map((consumer) => `CONSUMER.INFO.${stream}.${consumer}`));
    }
    return (await Promise.all(endpoints.map(lagOf))).flat();
  } catch (error) {
    return [error.message];
  }
}
