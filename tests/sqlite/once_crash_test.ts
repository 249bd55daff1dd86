// Kills a process that schedules and repeats keys, and then compares what it said with the log.

import { assert, assertEquals } from "@std/assert";
import { range, seeded } from "../support/data.ts";
import { startDeno } from "../support/process.ts";
import { realDelay, until } from "../support/waiting.ts";
import { open, test } from "./support.ts";

const KILLS = Number(Deno.env.get("SLUICE_KILLS") ?? 5);
/** How far back a process starts, so that it repeats the keys that were under way at the kill. */
const OVERLAP = 6;

/** Returns the facts that the processes printed. */
async function killRepeatedly(path) {
  const random = seeded(KILLS);
  const facts = [];
  for (const run of range(KILLS)) {
    const newest = facts.findLast(({ fact }) => fact === "receipt")?.number ?? 0;
    const args = [path, `${run}`, `${Math.max(0, newest - OVERLAP)}`];
    await using child = startDeno(["run", "-A", "tests/sqlite/once_victim.ts", ...args]);
    const { output } = child;
    // Some die as they start or recover, and the rest at work.
    if (run % 5 !== 4) await until(() => output.stderr || output.stdout.includes('"cancelled"'));
    await realDelay(random.below(80));
    const { stdout, stderr, signal } = await child.kill();
    assertEquals([stderr, signal], ["", "SIGKILL"]);
    for (const line of stdout.split("\n").slice(0, -1)) facts.push(JSON.parse(line));
  }
  return facts;
}

function checkSchedule(facts, log) {
  const byName = new Map(log.map((message) => [message.payload.name, message]));
  assertEquals(byName.size, log.length, "No message is published twice");
  /** By name, with the last fact. One that was being cancelled at a kill may go either way. */
  const fates = new Map();
  for (const fact of facts.filter(({ number }) => number === undefined)) {
    fates.set(fact.name, { ...fates.get(fact.name), ...fact });
  }
  for (const { name, fact, at } of fates.values()) {
    if (fact !== "cancelling") assertEquals(byName.has(name), fact === "scheduled", name);
    assert(!(byName.get(name)?.timestamp < at), `${name} was published early`);
  }
  for (const messages of Map.groupBy(log, ({ partition }) => partition).values()) {
    const times = messages.flatMap(({ payload }) => fates.get(payload.name)?.at ?? []);
    assertEquals(times, times.toSorted((a, b) => a - b), "They are published by due time");
  }
  const count = (fate) => [...fates.values()].filter(({ fact }) => fact === fate).length;
  return { due: count("scheduled"), cancelled: count("cancelled"), inDoubt: count("cancelling") };
}

async function checkKeys(facts, log, broker) {
  const keyed = log.filter(({ payload }) => payload.number !== undefined);
  const byKey = new Map(keyed.map((message) => [message.payload.number, message]));
  assertEquals(byKey.size, keyed.length, "No key is stored twice");
  const receiptOf = ({ id, topic, partition, offset, timestamp }, duplicate) => {
    return { id, topic, partition, offset, timestamp, ...duplicate && { duplicate } };
  };
  const said = facts.filter(({ number }) => number !== undefined);
  for (const { name, number, receipt } of said) {
    const first = byKey.get(number);
    assert(first, `Key ${number} is not in the log`);
    if (receipt) assertEquals(receipt, receiptOf(first, first.payload.name !== name));
  }
  // A message is never there without its key, even if its publisher did not live to hear of it.
  await Promise.all(keyed.map(async (first) => {
    const idempotencyKey = `${first.payload.number}`;
    assertEquals(await broker.publish("t", {}, { idempotencyKey }), receiptOf(first, true));
  }));
  const names = new Set(said.map(({ name }) => name));
  return {
    keys: keyed.length,
    repeats: said.filter(({ name, number }) => byKey.get(number).payload.name !== name).length,
    storedUnheard: keyed.filter(({ payload }) => !names.has(payload.name)).length,
  };
}

test(`through ${KILLS} kills, what is due or has a key goes out once, and what is cancelled never`, async (path) => {
  {
    await using broker = open(path);
    await broker.createTopic("t", { partitions: 2, retention: { messages: Infinity } });
  }
  const facts = await killRepeatedly(path);
  await using broker = open(path);
  broker.subscribe("t", () => {});
  await until(async () => (await broker.stats()).topics[0].scheduled === 0);
  const log = await Array.fromAsync(broker.subscribe("t", { from: "earliest", until: "end" }));
  const counts = { ...checkSchedule(facts, log), ...await checkKeys(facts, log, broker) };
  if (Deno.env.has("SLUICE_KILLS")) console.log({ messages: log.length, ...counts });
  for (const kind of ["due", "cancelled", "keys", "repeats"]) assert(counts[kind] > 0, kind);
});
