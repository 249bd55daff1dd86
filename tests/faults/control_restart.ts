// Shows, with the official client alone, that a 2.10 node now and then starts unable to answer its
// peers. It restarts nodes in turn for five minutes, and a mute one until it is back.
//
// From 2.10.24 to 2.10.29, the goroutine that sends Raft's messages (sendq.go) can look for the
// system account before `setSystemAccount` has stored it. 2.11 hands it the account.
//
//   SLUICE_NATS_SERVER=… deno run -A --no-check tests/faults/control_restart.ts

import { connect } from "../nats/server.ts";
import { range } from "../support/data.ts";
import { realDelay } from "../support/waiting.ts";
import { lagsOf, nameOf, startWorkingCluster, STREAM } from "./cluster.ts";
import { poll, waitFor } from "./waiting.ts";

await using cluster = await startWorkingCluster();
const servers = cluster.nodes.map(({ address }) => address);
await using connection = await connect({ servers, maxReconnectAttempts: -1 });

async function api(endpoint, body) {
  const request = body && JSON.stringify(body);
  return (await connection.request(`$JS.API.${endpoint}`, request, { timeout: 500 })).json();
}

const create = (...call) =>
  waitFor(call[0], () => api(...call).then(({ error }) => !error, () => false));

async function rejoins(index, signal) {
  await cluster.nodes[index].kill(signal);
  await cluster.nodes[index].start();
  await realDelay(1200);
  const since = Date.now();
  return await poll(20_000, async () => (await lagsOf(nameOf(index), since, api)).length === 0);
}

for (const name of [STREAM, "a", "b"]) {
  await create(`STREAM.CREATE.${name}`, { name, num_replicas: 3 });
}
for (const n of range(6)) {
  const config = { durable_name: `g${n}`, ack_policy: "explicit" };
  await create(`CONSUMER.DURABLE.CREATE.${STREAM}.g${n}`, { stream_name: STREAM, config });
}

const traffic = setInterval(() => connection.publish(STREAM, "x"), 5);
const counts = { starts: 0, mute: 0 };
for (let turn = 0, end = Date.now() + 300_000; Date.now() < end; counts.starts++) {
  if (await rejoins(turn % 3, turn % 2 ? "SIGTERM" : "SIGKILL")) turn++;
  else counts.mute++;
}
clearInterval(traffic);
console.log(counts);
