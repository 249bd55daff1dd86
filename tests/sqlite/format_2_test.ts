// Files of format 2, as its release wrote them. make_format_2.ts shows what is in them.

import { Broker } from "@sluice/broker";
import { sqlite } from "@sluice/broker/sqlite";
import { assertEquals } from "@std/assert";
import { HOUR, payloads, topicStats } from "../conformance/harness.ts";
import { range } from "../support/data.ts";
import { readAll, unpack } from "../support/fixtures.ts";
import { withinPatience } from "../support/waiting.ts";
import {
  attemptsOf,
  BACKOFF,
  CHECKS,
  OTHER_DEFAULTS,
  readNotes,
  stopClock,
} from "./format_2_contents.ts";
import { test } from "./support.ts";

const KILLED = ["owner_killed.db", "pair_killed.db"];
const ALL = ["closed.db", ...KILLED];

/** Runs `run` on a copy of each of the `stores`, in both modes, `after` they were made. */
function check(stores, name, after, run, options = {}) {
  for (const store of stores) {
    for (const shared of [false, true]) {
      test(`format 2: ${store}, ${shared ? "shared" : "owned"}: ${name}`, async (_, dir) => {
        unpack("tests/sqlite/format_2.tar.gz", dir);
        const notes = readNotes(dir);
        using _clock = stopClock(notes.madeAt + after);
        const events = [];
        const broker = new Broker({
          ...OTHER_DEFAULTS,
          engine: sqlite(`${dir}/${store}`, { shared, sync: "normal", ...options }),
          onEvent: (event) => events.push(event),
        });
        try {
          await withinPatience(run(broker, notes));
        } finally {
          await broker.close({ timeout: 0 });
        }
        assertEquals(events.filter(({ type }) => type === "error"), []);
        const names = Array.from(Deno.readDirSync(dir), ({ name }) => name);
        assertEquals(names.filter((name) => name.startsWith(`${store}-broker`)), []);
      });
    }
  }
}

for (const common of CHECKS) check(ALL, ...common);

check(ALL, "a group in key order repeats only its unsettled key", BACKOFF, async (broker) => {
  const entries = await readAll(broker, "accounts", { group: "ledger", order: "key" });
  assertEquals(attemptsOf(entries), [["a0", 2], ["a1", 1]]);
});

check(ALL, "a group keeps its pattern", 0, async (broker) => {
  await broker.publish("logs.new", "new topic");
  const logs = await readAll(broker, { match: "logs.*" }, { group: "archive" });
  assertEquals(payloads(logs).sort(), ["new topic", "old topic"]);
});

check(ALL, "history remembers that the clock was set back", 2 * HOUR, async (broker, notes) => {
  const since = (time) => readAll(broker, "readings", { from: new Date(time) });
  assertEquals(payloads(await since(notes.madeAt)), range(3));
  assertEquals(payloads(await since(notes.madeAt + HOUR)), []);
});

check(ALL, "another codec gets its bytes back", 0, async (broker) => {
  const blobs = await readAll(broker, "blobs", { from: "earliest" });
  assertEquals(payloads(blobs), [[0, 255], []]);
}, { codec: { encode: (numbers) => Uint8Array.from(numbers), decode: (bytes) => [...bytes] } });

// One attempt is in `attempts`, and the other follows from `in_hand`, in the store or a side file.
check(KILLED, "the kills count against the message that was in hand", 0, async (broker) => {
  const [{ attempts, error }] = await broker.pending({ subscription: "victims" });
  assertEquals([attempts, error.message], [2, "The process ended while the message was in hand"]);
  assertEquals(attemptsOf(await readAll(broker, "poison", { group: "victims" })), [["killer", 3]]);
});

check(["pair_killed.db"], "the dead own and hold nothing", BACKOFF, async (broker) => {
  const tasks = await readAll(broker, "tasks", { group: "crew" });
  assertEquals(attemptsOf(tasks).sort(), [[2, 2], [3, 2], [4, 1], [5, 1]]);
  await broker.pause("crew");

  for (const n of range(4, 3)) {
    assertEquals((await broker.publish("news", n, { wait: false })).offset, n);
  }
  const { held, subscriptions } = await topicStats(broker, "news");
  assertEquals([held, subscriptions, await broker.pending({ topic: "news" })], [0, [], []]);
});
