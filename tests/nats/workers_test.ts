// Members in processes of their own, which die and freeze.

import { assert, assertEquals } from "@std/assert";
import { fail, record } from "../conformance/harness.ts";
import { range } from "../support/data.ts";
import { startDeno } from "../support/process.ts";
import { realDelay, track, until } from "../support/waiting.ts";
import { startLink } from "./link.ts";
import { join, natsTest, startServer } from "./server.ts";
import { foundGroup } from "./support.ts";

async function startWorker(server, ...args) {
  const child = startDeno([
    "run",
    "-A",
    "--no-check",
    "tests/nats/worker.ts",
    server.address,
    ...args,
  ]);
  await until(() => child.output.stdout.includes("ready"));
  return child;
}

natsTest("with one worker killed and one frozen, nothing is lost and keys keep order", async () => {
  await using server = await startServer();
  await using main = await join(server, { defaults: { partitions: 6 } });
  await foundGroup(main);
  await using killed = await startWorker(server, "g");
  await using frozen = await startWorker(server, "g");
  await using healthy = await startWorker(server, "g");
  const linesOf = ({ output }) => [...output.stdout.matchAll(/^(k\d+) (\d+) (\d+)\n/gm)];
  const all = () => [killed, frozen, healthy].flatMap(linesOf);
  const lag = async () => (await main.broker.stats()).topics[0].subscriptions[0].lag;

  await main.broker.publishAll("t", range(1800), { key: (n) => `k${n % 20}` });
  await until(() => linesOf(killed).length > 10 && linesOf(frozen).length > 10);
  await killed.kill();
  Deno.kill(frozen.pid, "SIGSTOP");
  await realDelay(2500);
  Deno.kill(frozen.pid, "SIGCONT");
  await until(async () => await lag() === 0 && new Set(all().map(([, , n]) => n)).size === 1800);

  const firstSeen = [];
  for (const [, , n, time] of all()) firstSeen[n] = Math.min(firstSeen[n] ?? Infinity, time);
  for (const n of range(1780)) {
    assert(firstSeen[n] <= firstSeen[n + 20], `${n + 20} came before ${n}`);
  }
  assert(all().length < 1830, "Only what was in hand comes twice");
});

natsTest("a handler or a backoff that outlasts the ack wait causes no redelivery", async () => {
  await using server = await startServer();
  await using first = await join(server, { defaults: { partitions: 2 } });
  await using second = await join(server);
  await foundGroup(first);
  const options = { group: "g", retry: { minTimeout: 3500, jitter: 0 } };
  const handler = ({ payload, attempt }) =>
    payload === "slow" ? realDelay(3500) : attempt === 1 && fail();
  const members = [first, second].map(({ broker }) => record(broker, "t", options, handler));
  await first.broker.publishAll("t", ["slow", "flaky"]);
  await Promise.all([first, second].map(({ broker }) => broker.drain()));
  assertEquals(members.flatMap(({ seen }) => seen).sort(), ["flaky", "flaky", "slow"]);
});

natsTest("a message whose member dies every time ends as a dead letter", async () => {
  await using server = await startServer();
  await using main = await join(server);
  await foundGroup(main);
  await main.broker.publishAll("t", ["settled", "poison", "good"]);
  const options = { group: "g", retry: { maxAttempts: 2 } };
  // The first loss is not counted.
  for (const [round, attempt] of [1, 1, 2].entries()) {
    await using doomed = await join(server);
    const member = doomed.broker.subscribe("t", options);
    if (round === 0) await member.receive();
    assertEquals((await member.receive()).attempt, attempt);
    await doomed.broker.stats(); // Purges what is settled, while the poison is out.
    await doomed.connection.close();
  }
  assertEquals((await main.broker.subscribe("t", options).receive()).payload, "good");
  const [{ message, attempts }] = await main.broker.deadLetters.list();
  assertEquals([message.payload, attempts], ["poison", 2]);
});

natsTest(
  "a subscription holds publishers back in other processes, until its own dies",
  async () => {
    await using server = await startServer();
    await using main = await join(server, { defaults: { capacity: 3 }, stallTimeout: 200 });
    await main.broker.createTopic("t");
    await using stuck = await startWorker(server);
    const publishing = track(main.broker.publishAll("t", range(10)));
    const { description } = await until(() => main.events.find(({ type }) => type === "stall"));
    assert(description.includes("in another broker"), description);
    assertEquals(publishing.state, "pending");
    await stuck.kill();
    assertEquals(await publishing.promise, 10);
  },
);

natsTest("a call does not count the time that its process is frozen", async () => {
  await using server = await startServer();
  await using link = await startLink(server);
  await using main = await join(link);
  link.up = "drop";
  const { ready } = main.broker.subscribe("t", { group: "g" });
  await realDelay(2000); // The broker has noticed the silence by now.
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 15_000);
  await realDelay(5000); // Two more tries go unanswered.
  link.resume();
  await ready;
  assertEquals((await main.api("CONSUMER.NAMES.sluice_topic_t")).total, 1);
});
