// Sluice and the official JetStream client, behind one interface so that the same code times both.

import { AckPolicy, jetstream as official, jetstreamManager } from "@nats-io/jetstream";
import { headers, type NatsConnection } from "@nats-io/transport-node";
import { Broker } from "@sluice/broker";
import { jetstream } from "@sluice/broker/nats";
import { type Servers, until } from "./nats_servers.ts";
import { expect, type Payload, payloads } from "./row.ts";

export type Reader = "group" | "unordered group" | "lone";

/** A new stream, with a group that keeps every message stored until it reads. */
export interface Client extends AsyncDisposable {
  stream: string;
  /** Resolves with the message's offset. */
  publish(payload: Payload): Promise<number>;
  /** Stores messages without going through the link. */
  fill(count: number): Promise<unknown>;
  /** Reads and acknowledges, until `handle` returns false. */
  read(handle: (payload: Payload) => boolean): Promise<void>;
}

export type Contender = (servers: Servers, reader: Reader) => Promise<Client>;

let streams = 0;

export function openBroker(
  connection: NatsConnection,
  prefix: string,
  { replicas = 1, partitions = 1 },
): Broker<{ t: Payload }> {
  return new Broker({
    engine: jetstream({ connection, headers, prefix, replicas }),
    defaults: { capacity: 1_000_000, partitions, retention: {} },
  });
}

export const sluice: Contender = async ({ measured, direct, replicas }, reader) => {
  const prefix = `b${streams++}`;
  const order = reader === "unordered group" ? "none" : "partition";
  const broker = openBroker(measured, prefix, { replicas });
  const filler = openBroker(direct, prefix, { replicas });
  await filler.createGroup("g", "t", { order });
  return {
    stream: `${prefix}_topic_t`,
    publish: (payload) => broker.publish("t", payload).then(({ offset }) => offset),
    fill: (count) => filler.publishAll("t", payloads(count)).then(() => filler.close()),
    async read(handle): Promise<void> {
      const options = reader === "lone" ? { from: "earliest" as const } : { group: "g" };
      for await (const message of broker.subscribe("t", { ...options, order })) {
        if (handle(message.payload)) continue;
        message.ack();
        break;
      }
    },
    async [Symbol.asyncDispose](): Promise<void> {
      await Promise.all([broker.close({ timeout: 0 }), filler.close({ timeout: 0 })]);
    },
  };
};

/** Stores what `publish` would, but sooner, by waiting for only one receipt in 1,000. */
async function fillQuickly(direct: NatsConnection, subject: string, count: number): Promise<void> {
  for (const payload of payloads(count)) {
    const options = { headers: headers() };
    options.headers.set("Nats-Msg-Id", `${payload.n}`);
    const data = JSON.stringify(payload);
    if ((count - 1 - payload.n) % 1000 > 0) direct.publish(subject, data, options);
    else await direct.request(subject, data, { ...options, timeout: 30_000 });
  }
}

/** With the client's defaults, unless `ahead` says how many messages it is to ask for at a time. */
export function officialClient({ readsHeader = false, ahead = 0 } = {}): Contender {
  return async ({ measured, direct, replicas }, reader) => {
    const stream = `o${streams++}`;
    const client = official(measured);
    const manager = await jetstreamManager(direct);
    const create = async (): Promise<void> => {
      await manager.streams.add({ name: stream, subjects: [stream], num_replicas: replicas });
      await manager.consumers.add(stream, {
        durable_name: "g",
        ack_policy: AckPolicy.Explicit,
        ...reader === "unordered group" ? {} : { max_ack_pending: 1 },
      });
    };
    // A new cluster may refuse these calls or leave them unanswered, and the client asks only once.
    await until("a stream and its consumer", () => create().then(() => true, () => false));
    return {
      stream,
      // Ids make a publish safe to retry, as ours are.
      publish: (payload) =>
        client.publish(stream, JSON.stringify(payload), { msgID: `${payload.n}` })
          .then(({ seq }) => seq - 1),
      fill: (count) => fillQuickly(direct, stream, count),
      async read(handle): Promise<void> {
        // Without a name, it is an ordered consumer.
        const consumer = await client.consumers.get(stream, reader === "lone" ? undefined : "g");
        for await (const message of await consumer.consume(ahead ? { max_messages: ahead } : {})) {
          if (readsHeader) expect(message.headers!.get("Sluice-Key"), "");
          const more = handle(message.json());
          if (reader !== "lone") message.ack();
          if (!more) break;
        }
      },
      async [Symbol.asyncDispose](): Promise<void> {},
    };
  };
}
