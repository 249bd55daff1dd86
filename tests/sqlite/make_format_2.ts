// Made format_2.tar.gz, which has three stores. Each has what `fill` and `fillMore` store.
//
//   closed.db        as a clean stop left it
//   owner_killed.db  after three SIGKILLs of its owner, with its WAL
//   pair_killed.db   after three SIGKILLs of two brokers that shared it, with all their files
//
//   deno run -A --import-map tests/offline/import_map.json tests/sqlite/make_format_2.ts

import { Broker } from "@sluice/broker";
import { sqlite } from "@sluice/broker/sqlite";
import { HOUR } from "../conformance/harness.ts";
import { range } from "../support/data.ts";
import { pack } from "../support/fixtures.ts";
import { startDeno, tempDir } from "../support/process.ts";
import { BACKOFF, BUSY, fill, publisherOf, stopClock, writeNotes } from "./format_2_contents.ts";

const KILLS = 3;

const open = (path, options) => new Broker({ engine: sqlite(path, options), onEvent() {} });

/** What only SQLite stores, and the backlogs for the brokers that are killed. */
async function fillMore(broker, publish) {
  const ledger = broker.subscribe("accounts", { group: "ledger", order: "key", ack: "manual" });
  for (const entry of ["a0", "b0", "a1", "b1"]) await publish("accounts", entry, { key: entry[0] });
  (await ledger.receive()).nack(BUSY, { delay: BACKOFF });
  for (const _ of range(2)) (await ledger.receive()).ack();
  ledger.unsubscribe();

  await broker.createGroup("archive", { match: "logs.*" });
  await publish("logs.web", "old topic");

  await broker.createTopic("readings", { retention: { messages: 10 } });
  {
    using _wrong = stopClock(Date.now() + 10 * HOUR);
    for (const n of range(2)) await publish("readings", n);
  }
  await publish("readings", 2);

  await broker.createGroup("victims", "poison");
  await publish("poison", "killer");
  await broker.createTopic("tasks", { partitions: 2 });
  await broker.createGroup("crew", "tasks");
  await broker.createTopic("news", { capacity: 3 });
}

async function makeClosed(path, receipts) {
  const broker = open(path);
  await fill(broker, publisherOf(broker, receipts));
  await fillMore(broker, publisherOf(broker, receipts));
  await broker.close({ drain: false });

  await using raw = open(path, { codec: { encode: (bytes) => bytes, decode: (bytes) => bytes } });
  await raw.createTopic("blobs", { retention: { messages: 10 } });
  await raw.publishAll("blobs", [Uint8Array.of(0, 255), Uint8Array.of()]);
}

/** Leaves work of every kind under way, with only `two` holding a message. */
async function getBusy(one, two) {
  const manual = { ack: "manual" };
  // Each member owns a partition. Its first task is settled, and its second has failed.
  const crew = [one, two].map((broker) => broker.subscribe("tasks", { group: "crew", ...manual }));
  for (const member of crew) await member.ready;
  await two.publishAll("tasks", range(6));
  for (const member of crew) {
    (await member.receive()).ack();
    (await member.receive()).nack(BUSY, { delay: BACKOFF });
  }

  // These take room in the topic for as long as their broker lives.
  const reader = two.subscribe("news", { name: "reader", order: "none", ...manual });
  await two.subscribe("news", { name: "skipper", slow: "skip" }).ready;
  await two.subscribe({ match: "news.*" }, { name: "matcher" }).ready;
  await one.publishAll("news", range(3));
  (await reader.receive()).nack(BUSY, { delay: BACKOFF });
  (await reader.receive()).ack();

  const billing = two.subscribe("invoices.eu", { group: "billing", ...manual });
  await billing.ready;
  await two.deadLetters.redrive({ subscription: "billing" });
  await billing.receive();
}

/** Both brokers are in one process, so that neither outlives the other and clears up. */
async function beKilled(path, shared, last) {
  const one = open(path, { shared });
  const two = shared ? open(path, { shared }) : one;
  if (shared && last) await getBusy(one, two);
  // It is alone in hand, so every kill but the first spends an attempt.
  await one.subscribe("poison", { group: "victims" }).receive();
  // A commit of each, which takes its verdicts along.
  for (const broker of [one, two]) await broker.publish("unread", null);
  Deno.kill(Deno.pid, "SIGKILL");
}

if (Deno.args.length > 0) {
  const [now, ...args] = JSON.parse(Deno.args[0]);
  stopClock(now);
  await beKilled(...args);
} else {
  stopClock(Date.now());
  using dir = tempDir();
  const receipts = [];
  await makeClosed(`${dir.path}/closed.db`, receipts);
  writeNotes(dir.path, receipts);
  for (const [name, shared] of [["owner_killed.db", false], ["pair_killed.db", true]]) {
    const path = `${dir.path}/${name}`;
    Deno.copyFileSync(`${dir.path}/closed.db`, path);
    for (const kill of range(KILLS, 1)) {
      const { signal, stderr } = await startDeno([
        ...["run", "-A", "--import-map", "tests/offline/import_map.json", import.meta.filename],
        JSON.stringify([Date.now(), path, shared, kill === KILLS]),
      ]).done;
      if (signal !== "SIGKILL") throw new Error(`It was not killed: ${stderr}`);
    }
  }
  const names = Array.from(Deno.readDirSync(dir.path), ({ name }) => name).sort();
  pack("tests/sqlite/format_2.tar.gz", dir.path, names);
}
