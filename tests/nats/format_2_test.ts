// A store of format 2, as its release wrote it. make_format_2.ts shows what is in it.

import { assertEquals } from "@std/assert";
import { DAY, payloads, take, topicStats } from "../conformance/harness.ts";
import {
  attemptsOf,
  BACKOFF,
  CHECKS,
  OTHER_DEFAULTS,
  readNotes,
  stopClock,
} from "../sqlite/format_2_contents.ts";
import { readAll, receiptOf } from "../support/fixtures.ts";
import { until, withinPatience } from "../support/waiting.ts";
import { startServerOn } from "./fixtures.ts";
import { join, natsTest } from "./server.ts";

/** Runs `run` on a copy of the store, `after` it was made. */
function check(name, after, run) {
  natsTest(`format 2: ${name}`, async () => {
    await using server = await startServerOn("tests/nats/format_2.tar.gz");
    const notes = readNotes(server.dir);
    using _clock = stopClock(notes.madeAt + after);
    await using main = await join(server, OTHER_DEFAULTS);
    await withinPatience(run(main.broker, notes));
    assertEquals(main.events.filter(({ type }) => type === "error"), []);
  });
}

for (const common of CHECKS) check(...common);

check("a key that was never recorded is found on its message", 0, async (broker) => {
  const [message] = await readAll(broker, "hooks", { from: "earliest" });
  const repeat = await broker.publish("hooks", 2, { idempotencyKey: "k" });
  assertEquals(repeat, { ...receiptOf(message), duplicate: true });
});

check("a cancel that was left half done stands", DAY, async (broker) => {
  const sleepers = broker.subscribe("alarms", { group: "sleepers" });
  assertEquals(payloads(await take(sleepers, 1)), ["kept"]);
});

check("a message that a lost broker had published leaves the schedule", 0, async (broker) => {
  // Its timer is still there, beside that of a later message.
  assertEquals(payloads(await readAll(broker, "bells", { group: "ringers" })), ["rung"]);
  await until(async () => (await topicStats(broker, "bells")).scheduled === 1);
});

check("a lost broker is not a member", 0, async (broker) => {
  await broker.pause("packers");
  const [{ members, paused, lag }] = (await topicStats(broker, "parcels")).subscriptions;
  assertEquals([members, paused, lag], [0, true, 1]);
});

check("a job that was long in hand counts as in hand until the ack wait", 0, async (broker) => {
  const [{ message, attempts, retryAt }] = await broker.pending({ topic: "videos" });
  assertEquals([message.payload, message.key, attempts, retryAt], ["long", "k", 0, null]);
});

check("what a lost broker had in hand comes again, unspent", BACKOFF, async (broker) => {
  const [jobs, parcels] = await Promise.all([
    readAll(broker, "videos", { group: "renderers", order: "none" }),
    readAll(broker, "parcels", { group: "packers" }),
  ]);
  assertEquals(attemptsOf([...jobs, ...parcels]), [["long", 1], ["in hand", 1]]);
});
