// The faults of a run on NATS. They come in four series at once: one for the nodes, so that only
// one is ever down, one for the schedulers, and one for each half of the other clients. Each series
// has a generator of its own, so the seed decides its faults and their order, however long each
// takes to heal.

import { seeded } from "../support/data.ts";
import { withinPatience } from "../support/waiting.ts";
import { BEAT_MS } from "./beat.ts";
import { lagsOf, leaderOf, nameOf } from "./cluster.ts";
import { poll, startPeriod, waitFor } from "./waiting.ts";

const HALF_OPEN = ["hold", "drop"].flatMap((fate) => [
  { up: fate },
  { down: fate },
  { up: fate, down: fate },
]);

/** The faults of a role, beyond those that every client has. */
const MORE = {
  ordered: ["kill"],
  unordered: ["kill"],
  scheduler: ["stop", "kill", "kill", "kill"],
};

/** A long fault outlasts the 10 s after which the server gives up on a member. */
function drawLength(random) {
  return random.chance(0.15) ? 11_000 + random.below(2000) : 200 + random.below(2300);
}

/** Applies faults for `ms`, and resolves once all are healed. `links` has each client's, by name. */
export async function applyFaults({ seed, ms, version, nodes, api, clients, links, timeline }) {
  const period = startPeriod(ms);

  /** `effect` is what the ledger goes by: "cut off", "down" or "slow". */
  async function record(kind, target, effect, detail, apply) {
    const fault = { kind, target, effect, detail, start: Date.now(), end: Infinity };
    timeline.push(fault);
    await apply();
    fault.end = Date.now();
  }

  /**
   * A 2.10 node now and then starts unable to answer its peers, as control_restart.ts shows. It is
   * restarted as an operator would, up to `spare` times.
   */
  async function caughtUp(index, spare = 0) {
    const [name, since] = [nameOf(index), Date.now()];
    let lags;
    if (await poll(30_000, async () => (lags = await lagsOf(name, since, api)).length === 0)) {
      return;
    }
    if (spare === 0) throw new Error(`${name} has not caught up in 30 s: ${lags.join(", ")}`);
    await restart("restart of a mute node", index, "SIGTERM", 0, spare - 1);
  }

  function restart(kind, index, signal, downtime, spare = version.startsWith("2.10.") ? 3 : 0) {
    return record(kind, "cluster", "down", `${nameOf(index)} ${signal}`, async () => {
      await withinPatience(nodes[index].kill(signal));
      await period.pause(downtime);
      await nodes[index].start();
      await caughtUp(index, spare);
    });
  }

  async function freeze(target, length) {
    target.freeze();
    await period.pause(length);
    target.thaw();
  }

  async function nodeFault(random) {
    const kind = random.pick([
      "restarts",
      "restarts",
      "stop",
      "stop",
      "stream",
      "consumer",
      "meta",
    ]);
    const first = random.below(3);
    if (kind === "restarts") {
      for (let turn = 0; turn < 3 && !period.over; turn++) {
        const signal = random.pick(["SIGTERM", "SIGKILL"]);
        await restart("restart", (first + turn) % 3, signal, random.below(500));
      }
    } else if (kind === "stop") {
      const stop = () => freeze(nodes[first], drawLength(random));
      await record("node stop", "cluster", "cut off", nameOf(first), stop);
      await caughtUp(first);
    } else {
      const share = random.next();
      const leader = await waitFor(`a ${kind} leader`, () => leaderOf(kind, share, nodes, api));
      const index = nodes.findIndex((_, index) => nameOf(index) === leader);
      await restart(`${kind} leader kill`, index, "SIGKILL", random.below(2500));
    }
  }

  function clientFault(random, some) {
    const client = random.pick(some);
    const kind = random.pick(["cut", "delay", "half open", "stop", ...MORE[client.role] ?? []]);
    const length = drawLength(random);
    const onLinks = (effect, change) =>
      record(kind, client.name, effect, JSON.stringify(change), async () => {
        for (const link of links[client.name]) change ? Object.assign(link, change) : link.cut();
        await period.pause(length);
        for (const link of links[client.name]) Object.assign(link, { delay: 0 }).resume();
      });
    if (kind === "cut") return onLinks("cut off", undefined);
    if (kind === "delay") return onLinks("slow", { delay: random.pick([10, 50, 300]) });
    if (kind === "half open") return onLinks("cut off", random.pick(HALF_OPEN));
    if (kind === "stop") {
      return record(kind, client.name, "cut off", "", () => freeze(client, length));
    }
    return record(kind, client.name, "down", "", async () => {
      await client.kill();
      await period.pause(random.below(1500));
      client.start();
    });
  }

  /** Strikes just after a beat, when messages are being claimed and keys recorded. */
  async function schedulerFault(random) {
    await period.pause(BEAT_MS - Date.now() % BEAT_MS + random.below(60));
    if (!period.over) await clientFault(random, schedulers);
  }

  /** A fault tests most when messages are on their way, so the next waits a little for some. */
  async function rest(random) {
    await period.pause(1000 + random.below(2000));
    const isActive = ({ role, records }) =>
      role === "publisher" && records.at(-1).time > Date.now() - 100;
    await poll(4000, () => period.over || clients.some(isActive));
  }

  const schedulers = clients.filter(({ role }) => role === "scheduler");
  const others = clients.filter(({ role }) => role !== "scheduler");
  const halves = [0, 1].map((half) => others.filter((_, index) => index % 2 === half));
  const series = [
    nodeFault,
    ...halves.map((half) => (random) => clientFault(random, half)),
    schedulerFault,
  ];
  // All must have ended before an error goes up, or one could start a process that no one ends.
  const results = await Promise.allSettled(series.map(async (fault, index) => {
    const random = seeded(seed * series.length + index);
    for (await rest(random); !period.over; await rest(random)) await fault(random);
  }));
  for (const result of results) if (result.status === "rejected") throw result.reason;
}
