// The NATS engine beside the official JetStream client doing the same job, on the server that
// SLUICE_NATS_SERVER names. Each trial warms up on one stream, and times about a second on another.

import { flags, scaled } from "../flags.ts";
import {
  type Contender,
  officialClient,
  openBroker,
  type Reader,
  sluice,
} from "../nats_clients.ts";
import { Servers, type Setting, start } from "../nats_servers.ts";
import type { Row } from "../row.ts";
import { expect, payloads, RATIO_ONLY, stopwatch, times, timesTheBest } from "../row.ts";

const TRIAL_MS = scaled(1000);

/** Returns messages a second. */
type Measure = (servers: Servers, contender: Contender) => Promise<number>;

async function publishFor(
  servers: Servers,
  contender: Contender,
  window: number,
  duration: number,
): Promise<number> {
  await using client = await contender(servers, "group");
  await servers.bringLeadersHome(client.stream);
  let [sent, stored] = [0, 0];
  const publish = async (): Promise<void> => {
    const n = sent++;
    expect(await client.publish({ n }), n);
    stored++;
  };
  await publish(); // The first also looks the topic up.

  const begin = performance.now();
  const work = async (): Promise<void> => {
    while (performance.now() < begin + duration) await Promise.all(times(window, publish));
  };
  // At one message a round trip, a single window can take many seconds.
  const cutOff = new Promise((resolve) => setTimeout(resolve, duration + 1000));
  await Promise.race([work(), cutOff]);
  const [elapsed, confirmed] = [performance.now() - begin, stored];

  const held = await servers.messagesIn(client.stream);
  if (held < confirmed || held > sent) throw new Error(`${confirmed} receipts, ${held} messages`);
  return (confirmed - 1) / elapsed * 1000;
}

const publishing = (window: number): Measure => async (servers, contender) => {
  await publishFor(servers, contender, window, TRIAL_MS / 4);
  return publishFor(servers, contender, window, TRIAL_MS);
};

/** Times from the first message to the last, or in a group until the server has the last ack. */
async function consume(
  servers: Servers,
  contender: Contender,
  reader: Reader,
  count: number,
): Promise<number> {
  await using client = await contender(servers, reader);
  await servers.bringLeadersHome(client.stream);
  await client.fill(count);
  expect(await servers.messagesIn(client.stream), count);

  // A lone reader's consumer is made on any node and cannot be moved, so it may take a few tries.
  while (true) {
    const seen = new Uint8Array(count);
    let [received, begin, end] = [0, 0, 0];
    let home = true;
    let placed: Promise<unknown> | undefined;
    await client.read(({ n }) => {
      if (received === 0) {
        begin = performance.now();
        if (reader === "lone") {
          placed = servers.newestConsumerIsHome(client.stream).then((is) => home = is);
        }
      }
      if (reader !== "unordered group") expect(n, received);
      expect(seen[n]!++, 0);
      if (++received === count) end = performance.now();
      return home && received < count;
    });
    await placed;
    if (!home) continue;
    expect(received, count);
    if (reader !== "lone") {
      end = await servers.allAcknowledged(client.stream).then(() => performance.now());
    }
    return count / (end - begin) * 1000;
  }
}

/** The rate of the warm-up says how many messages make a trial. */
const consuming = (reader: Reader, warmUp: number): Measure => async (servers, contender) => {
  // Without atomic batches, Sluice fills a replicated stream at one message a round trip.
  const most = scaled(servers.replicas === 1 || servers.isAtLeast("2.12.1") ? 100_000 : 10_000);
  const first = Math.min(warmUp, most / 4);
  const rate = await consume(servers, contender, reader, first);
  const count = Math.max(first, Math.min(most, Math.ceil(rate * TRIAL_MS / 1000)));
  return consume(servers, contender, reader, count);
};

function rowsFor(setting: Setting): Row[] {
  const local = setting.roundTrip === 0;
  const where = `${setting.replicas === 1 ? "1 replica" : "3 replicas"}, ` +
    (local ? "local" : `${setting.roundTrip} ms`);

  function versus(work: string, measure: Measure, others: Record<string, Contender> = {}): Row {
    const trial = (contender: Contender) => async () =>
      measure(await Servers.start(setting), contender);
    const peers = Object.entries({ "official client": officialClient(), ...others });
    return {
      work: `${work}, ${where}`,
      unit: "/s",
      ours: { Sluice: trial(sluice) },
      peers: Object.fromEntries(peers.map(([name, contender]) => [name, trial(contender)])),
      // The link sets the pace, so that rounds differ little.
      ...local ? { goal: timesTheBest(0.9) } : { goal: RATIO_ONLY, rounds: flags.quick ? 1 : 3 },
    };
  }

  // The client parses headers only when they are asked for, and Sluice always has to ask.
  const header = { "(official, reading a header)": officialClient({ readsHeader: true }) };
  // It asks for 100 messages at a time by default, which is what limits it over the link.
  const ahead = { "(official, 1,000 ahead)": officialClient({ ahead: 1000 }) };
  const [few, many] = local ? [scaled(1500), scaled(20_000)] : [10, 2000];
  return [
    versus("Publishing singly", publishing(1)),
    versus("Publishing 1,000 at a time", publishing(1000)),
    versus("A group consumes one partition", consuming("group", few), local ? header : {}),
    versus(
      "A group consumes without order",
      consuming("unordered group", many),
      local ? header : ahead,
    ),
    versus("A lone subscription consumes", consuming("lone", many), local ? header : ahead),
  ];
}

/** Messages a second through processes that each run one handler of 10 ms, over 16 partitions. */
async function workers(processes: number): Promise<number> {
  const { direct } = await Servers.start({ replicas: 1, roundTrip: 0 });
  const broker = openBroker(direct, "workers", { partitions: 16 });
  await broker.createGroup("g", "t");
  const script = import.meta.resolve("../nats_worker.ts");
  const config = Deno.env.get("SLUICE_BENCH_CONFIG")!;
  const args = ["run", "-A", "--config", config, script, direct.getServer(), "workers"];
  await Promise.all(times(processes, () => start(Deno.execPath(), args, "stdout", /ready/)));
  const watcher = broker.subscribe("t", { group: "g" });
  // With fewer messages, the partitions that finish last would decide the figure.
  const count = (flags.quick ? 160 : 400) * processes;
  const elapsed = stopwatch();
  await broker.publishAll("t", payloads(count));
  await watcher.drain();
  return count / elapsed() * 1000;
}

export const rows: Row[] = [
  ...rowsFor({ replicas: 1, roundTrip: 0 }),
  ...rowsFor({ replicas: 3, roundTrip: 0 }),
  ...rowsFor({ replicas: 1, roundTrip: 20 }),
  ...rowsFor({ replicas: 3, roundTrip: 20 }),
  {
    work: "A 10 ms handler in worker processes",
    unit: "/s",
    ours: { "4:": () => workers(4), "(2)": () => workers(2), "1:": () => workers(1) },
    goal: timesTheBest(3.5),
    rounds: flags.quick ? 1 : 3,
  },
];
