// Members that die and freeze.

import { assert, assertEquals } from "@std/assert";
import { fail, record } from "../conformance/harness.ts";
import { range } from "../support/data.ts";
import { startDeno } from "../support/process.ts";
import { realDelay, track, until } from "../support/waiting.ts";
import { scenario } from "./harness.ts";

async function startWorker(site, ...args) {
  const script = "tests/brokers/worker.ts";
  const child = startDeno(["run", "-A", "--no-check", script, ...site.entrance, ...args]);
  await until(() => child.output.stdout.includes("ready"));
  return child;
}

scenario(
  "with one worker killed and one frozen, nothing is lost and keys keep order",
  async (site) => {
    await using main = await site.join({ defaults: { partitions: 6 } });
    await site.foundGroup();
    await using killed = await startWorker(site, "g");
    await using frozen = await startWorker(site, "g");
    await using healthy = await startWorker(site, "g");
    const linesOf = ({ output }) => [...output.stdout.matchAll(/^(k\d+) (\d+) (\d+)\n/gm)];
    const all = () => [killed, frozen, healthy].flatMap(linesOf);
    const lag = async () => (await main.broker.stats()).topics[0].subscriptions[0].lag;

    // There has to be work left when the loss is noticed.
    const count = site.is("remote") ? 1800 : 500;
    await main.broker.publishAll("t", range(count), { key: (n) => `k${n % 20}` });
    await until(() => linesOf(killed).length > 10 && linesOf(frozen).length > 10);
    await killed.kill();
    Deno.kill(frozen.pid, "SIGSTOP");
    await realDelay(site.noticesIn + (site.is("remote") ? 1000 : 0));
    Deno.kill(frozen.pid, "SIGCONT");
    await until(async () => await lag() === 0 && new Set(all().map(([, , n]) => n)).size === count);

    const firstSeen = [];
    for (const [, , n, time] of all()) firstSeen[n] = Math.min(firstSeen[n] ?? Infinity, time);
    for (const n of range(count - 20)) {
      assert(firstSeen[n] <= firstSeen[n + 20], `${n + 20} came before ${n}`);
    }
    assert(all().length < count + 30, "Only what was in hand comes twice");
  },
);

scenario("a long handler or backoff causes no redelivery", async (site) => {
  await using first = await site.join({ defaults: { partitions: 2 } });
  await using second = await site.join();
  await site.foundGroup();
  const long = Math.round(site.noticesIn * 7 / 3);
  const options = { group: "g", retry: { minTimeout: long, jitter: 0 } };
  const handler = ({ payload, attempt }) =>
    payload === "slow" ? realDelay(long) : attempt === 1 && fail();
  const members = [first, second].map(({ broker }) => record(broker, "t", options, handler));
  await first.broker.publishAll("t", ["slow", "flaky"]);
  await Promise.all([first, second].map(({ broker }) => broker.drain()));
  assertEquals(members.flatMap(({ seen }) => seen).sort(), ["flaky", "flaky", "slow"]);
});

scenario("a message whose member dies every time ends as a dead letter", async (site) => {
  await using main = await site.join();
  await site.foundGroup();
  await main.broker.publishAll("t", ["settled", "poison", "good"]);
  const options = { group: "g", retry: { maxAttempts: 2 } };
  // The first loss is not counted.
  for (const [round, attempt] of [1, 1, 2].entries()) {
    await using doomed = await site.joinDoomed();
    await doomed.subscribe(options);
    if (round === 0) await doomed.receive();
    assertEquals((await doomed.receive()).attempt, attempt);
    await doomed.stats(); // Purges what is settled, while the poison is out.
    await doomed.lose();
  }
  assertEquals((await main.broker.subscribe("t", options).receive()).payload, "good");
  const [{ message, attempts }] = await main.broker.deadLetters.list();
  assertEquals([message.payload, attempts], ["poison", 2]);
});

scenario(
  "a subscription holds publishers back in other processes, until its own dies",
  async (site) => {
    await using main = await site.join({ defaults: { capacity: 3 }, stallTimeout: 200 });
    await main.broker.createTopic("t");
    await using stuck = await startWorker(site);
    const publishing = track(main.broker.publishAll("t", range(10)));
    const { description } = await until(() => main.events.find(({ type }) => type === "stall"));
    assert(description.includes("in another broker"), description);
    assertEquals(publishing.state, "pending");
    await stuck.kill();
    assertEquals(await publishing.promise, 10);
  },
);
