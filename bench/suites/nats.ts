// The NATS engine beside the official JetStream client doing the same job, on a local server.

import { AckPolicy, jetstream as official, jetstreamManager } from "@nats-io/jetstream";
import { connect, headers, type NatsConnection } from "@nats-io/transport-node";
import { Broker } from "@sluice/broker";
import { jetstream } from "@sluice/broker/nats";
import { flags, scaled } from "../flags.ts";
import type { Payload, Row } from "../row.ts";
import { expect, type Job, payloads, rate, readAll, times, timesTheBest } from "../row.ts";

type Jobs = Broker<{ t: Payload }>;

/** Returns a connection to a server that lives as long as this process. */
async function startServer(): Promise<NatsConnection> {
  const store = Deno.makeTempDirSync({ prefix: "sluice-bench-" });
  const child = new Deno.Command(Deno.env.get("SLUICE_NATS_SERVER") ?? "nats-server", {
    args: ["-js", "-a", "127.0.0.1", "-p", "-1", "-sd", store],
    stderr: "piped",
  }).spawn();
  addEventListener("unload", () => {
    child.kill("SIGKILL");
    Deno.removeSync(store, { recursive: true });
  });
  const log = await readUntil(child.stderr, "Server is ready");
  return await connect({ servers: log.match(/client connections on (\S+)/)![1]! });
}

async function readUntil(stream: ReadableStream<Uint8Array>, wanted: string): Promise<string> {
  let text = "";
  for await (const bytes of stream.values({ preventCancel: true })) {
    text += new TextDecoder().decode(bytes);
    if (text.includes(wanted)) return text;
  }
  throw new Error(`It ended before it said "${wanted}": ${text}`);
}

let streams = 0;

/** With a group that is not reading, so that every message stays stored. */
async function open(connection: NatsConnection, partitions = 1): Promise<Jobs> {
  const broker: Jobs = new Broker({
    engine: jetstream({ connection, headers, prefix: `b${streams++}` }),
    defaults: { capacity: 1_000_000, partitions, retention: {} },
  });
  const member = broker.subscribe("t", { group: "g" });
  await member.ready;
  member.unsubscribe();
  return broker;
}

/** The same with the official client. Ids make a publish safe to retry, as ours are. */
async function openOfficial(connection: NatsConnection): Promise<{
  publish(payload: Payload): Promise<unknown>;
  read(count: number, grouped: boolean, withHeaders: boolean): Promise<void>;
}> {
  const name = `o${streams++}`;
  const client = official(connection);
  const manager = await jetstreamManager(connection);
  await manager.streams.add({ name, subjects: [name] });
  await manager.consumers.add(name, {
    durable_name: "g",
    ack_policy: AckPolicy.Explicit,
    max_ack_pending: 1,
  });
  return {
    publish: (payload) => client.publish(name, JSON.stringify(payload), { msgID: `${payload.n}` }),
    async read(count, grouped, withHeaders): Promise<void> {
      const consumer = await client.consumers.get(name, grouped ? "g" : undefined);
      const messages = await consumer.consume();
      await readAll(messages, count, (message) => {
        if (grouped) message.ack();
        if (withHeaders) expect(message.headers!.get("Sluice-Key"), "");
        return message.json<Payload>().n;
      });
    },
  };
}

async function publishing(
  publish: (payload: Payload) => Promise<unknown>,
  count: number,
  window: number,
): Promise<void> {
  for (let first = 0; first < count; first += window) {
    await Promise.all(times(Math.min(window, count - first), (n) => publish({ n: first + n })));
  }
}

function versus(
  work: string,
  count: number,
  ours: (connection: NatsConnection) => Job,
  theirs: (connection: NatsConnection) => Job,
): Row {
  const trial = (job: typeof ours) => async () => rate(count, job(await startServer()));
  return {
    work,
    unit: "/s",
    ours: { Sluice: trial(ours) },
    peers: { "official client": trial(theirs) },
    goal: timesTheBest(0.9),
  };
}

function publishes(work: string, total: number, window: number): Row {
  return versus(work, total, (connection) => async (count) => {
    const broker = await open(connection);
    return async () => {
      await publishing((payload) => broker.publish("t", payload), count, window);
      expect((await broker.publish("t", { n: count })).offset, count);
    };
  }, (connection) => async (count) => {
    const { publish } = await openOfficial(connection);
    return () => publishing(publish, count, window);
  });
}

function consumes(work: string, total: number, grouped: boolean): Row {
  const theirs = (withHeaders: boolean) => (connection: NatsConnection): Job => async (count) => {
    const { publish, read } = await openOfficial(connection);
    await publishing(publish, count, 1000);
    return () => read(count, grouped, withHeaders);
  };
  const row = versus(work, total, (connection) => async (count) => {
    const broker = await open(connection);
    await broker.publishAll("t", payloads(count));
    const options = grouped ? { group: "g" } : { from: "earliest" as const };
    return () => readAll(broker.subscribe("t", options), count, ({ payload }) => payload.n);
  }, theirs(false));
  // The client parses headers only when they are asked for, and Sluice always has to ask.
  row.peers!["(official, reading a header)"] = async () =>
    rate(total, theirs(true)(await startServer()));
  return row;
}

/** Messages a second through processes that each run one handler of 10 ms, over 16 partitions. */
async function workers(processes: number): Promise<number> {
  const connection = await startServer();
  const broker = await open(connection, 16);
  const script = new URL("../nats_worker.ts", import.meta.url).href;
  const children = times(processes, () =>
    new Deno.Command(Deno.execPath(), {
      args: [
        "run",
        "-A",
        "--config",
        Deno.env.get("SLUICE_BENCH_CONFIG")!,
        script,
        connection.getServer(),
        "b0",
      ],
      stdout: "piped",
    }).spawn());
  addEventListener("unload", () => children.forEach((child) => child.kill("SIGKILL")));
  for (const child of children) await readUntil(child.stdout, "ready");
  const watcher = broker.subscribe("t", { group: "g" });
  // With fewer messages, the partitions that finish last would decide the figure.
  const count = (flags.quick ? 160 : 400) * processes;
  const start = performance.now();
  await broker.publishAll("t", payloads(count));
  await watcher.drain();
  return count / (performance.now() - start) * 1000;
}

export const rows: Row[] = [
  publishes("One awaited publish at a time", scaled(10_000), 1),
  publishes("1,000 publishes at a time", scaled(100_000), 1000),
  consumes("A group consumes one partition", scaled(10_000), true),
  consumes("A lone subscription consumes", scaled(100_000), false),
  {
    work: "A 10 ms handler in worker processes",
    unit: "/s",
    ours: { "4:": () => workers(4), "(2)": () => workers(2), "1:": () => workers(1) },
    goal: timesTheBest(3.5),
    rounds: flags.quick ? 1 : 3,
  },
];
