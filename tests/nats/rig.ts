// What the tests in tests/brokers need in order to run on NATS.

import { assertEquals } from "@std/assert";
import { actionsOf } from "../brokers/doomed.ts";
import { NATS_SERVER } from "../support/programs.ts";
import { join, startServer } from "./server.ts";
import { ACK_WAIT_MS, attemptIsRecorded, foundGroup } from "./support.ts";

/** To the server, a broker whose connection closes has died. */
async function joinDoomed(server) {
  const peer = await join(server);
  const lose = () => peer.connection.close();
  const actions = actionsOf(peer.broker, (value) => lose().then(() => value));
  return { ...actions, lose, [Symbol.asyncDispose]: peer[Symbol.asyncDispose] };
}

/** Each of `candidates` must have a consumer if the group's record lists it, and none otherwise. */
async function checkGroup({ api }, candidates) {
  const query = { last_by_subj: "sluice.records.group.g" };
  const { message } = await api("STREAM.MSG.GET.sluice_records", query);
  const topics = message ? JSON.parse(atob(message.data)).topics : [];
  for (const topic of candidates) {
    const { total } = await api(`CONSUMER.LIST.sluice_topic_${topic}`);
    assertEquals(total, Number(topics.includes(topic)));
  }
}

export const nats = {
  name: "nats",
  traits: ["remote", "pulled", "aside"],
  noticesIn: ACK_WAIT_MS,
  ignore: !NATS_SERVER,
  async prepare() {
    const server = await startServer();
    let first;
    const stateOf = async (stream) => (await first.api(`STREAM.INFO.${stream}`)).state;
    return {
      async join(options) {
        const peer = await join(server, options);
        first ??= peer;
        return peer;
      },
      joinDoomed: () => joinDoomed(server),
      entrance: [import.meta.resolve("./server.ts"), server.address],
      foundGroup: (order) => foundGroup(first, order),
      flush: () => first.connection.flush(),
      attemptIsRecorded: () => attemptIsRecorded(first),
      stored: async (topic) => (await stateOf(`sluice_topic_${topic}`)).messages,
      checkGroup: (topics) => checkGroup(first, topics),
      handedBack: async (topic) => (await stateOf(`sluice_waiting_${topic}`)).last_seq > 0,
      [Symbol.asyncDispose]: server[Symbol.asyncDispose],
    };
  },
};
