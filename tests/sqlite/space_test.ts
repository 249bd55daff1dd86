// What takes room in the file and in the heap, and what happens when there is none.

import { pathToFileURL } from "node:url";
import { assert, assertEquals, assertMatch, assertRejects } from "@std/assert";
import { FakeTime } from "@std/testing/time";
import { fail, HOUR, record } from "../conformance/harness.ts";
import { range } from "../support/data.ts";
import { runScript, startProcess } from "../support/process.ts";
import { turns, until } from "../support/waiting.ts";
import { execute, IMPORTS, LIMIT, NOT_LINUX, open, opener, test } from "./support.ts";

const DAY = 24 * HOUR;
const SMALL_HEAP = ["-A", "--v8-flags=--max-old-space-size=64"];

const count = (path, table) => execute(path, `SELECT count(*) AS n FROM ${table}`)[0].n;
const rowsOf = (path) => ["messages", "unsettled", "attempts"].map((table) => count(path, table));

/** Handles 500 messages, of which the five that are stuck back off. */
async function leaveStuck(broker, options) {
  const { seen, subscription } = record(
    broker,
    "t",
    { ...options, order: "none", retry: { minTimeout: HOUR } },
    ({ payload }) => payload % 100 || fail(),
  );
  await broker.publishAll("t", range(500));
  await until(() => seen.length === 500);
  await broker.stats(), await turns(2);
  return subscription;
}

test("the file keeps only unsettled messages, until their group is deleted", async (path) => {
  const first = open(path);
  await leaveStuck(first, { group: "g" });
  await first.close({ drain: false });
  assertEquals(rowsOf(path), [5, 5, 5]);
  const second = open(path);
  await second.deleteGroup("g");
  await second.close();
  assertEquals(rowsOf(path), [0, 0, 0]);
});

test("a group leaves no position behind on a topic that it has left", async (path) => {
  {
    await using broker = open(path);
    record(broker, ["a", "b"], { group: "g" });
    for (const topic of "ab") await broker.publish(topic, 1);
    await broker.drain();
    await broker.createGroup("g", "a");
  }
  assertEquals(count(path, "positions"), 1);
});

for (const ending of ["unsubscribing", "closing", "deleteTopic"]) {
  test(`what a lone subscription left unsettled goes after ${ending}`, async (path) => {
    const broker = open(path, { onEvent() {} });
    const subscription = await leaveStuck(broker, {});
    if (ending === "unsubscribing") subscription.unsubscribe();
    if (ending === "deleteTopic") await broker.deleteTopic("t");
    await broker.close({ drain: false });
    if (ending === "closing") await open(path).close();
    assertEquals(rowsOf(path), [0, 0, 0]);
  });
}

for (const restarts of [false, true]) {
  test(`topics past their age give up their space${restarts ? ", unopened" : ""}`, async (path) => {
    using time = new FakeTime();
    const options = { defaults: { retention: { age: DAY } } };
    let broker = open(path, options);
    await broker.createTopic("kept", { retention: { age: 100 * DAY } });
    await broker.publish("kept", 0);
    for (const day of range(20)) {
      if (restarts) await broker.close(), broker = open(path, options);
      await broker.publishAll(`log.${day}`, range(200).map(() => "x".repeat(1000)));
      await turns(4);
      time.tick(DAY + 1);
    }
    await broker.close();
    assertEquals(count(path, "messages"), 201);
    assert(Deno.statSync(path).size < 800_000, `${Deno.statSync(path).size}`);
  });
}

test("a topic that a broker does not use keeps the longer of two ages", async (path) => {
  using time = new FakeTime();
  const age = (days) => ({ retention: { age: days * DAY } });
  {
    await using first = open(path, { topics: { audit: age(365), extended: age(1), old: age(1) } });
    for (const topic of ["audit", "extended", "old"]) await first.publish(topic, topic);
  }
  time.tick(3 * DAY);
  {
    await using second = open(path, { defaults: age(2), topics: { extended: age(30) } });
    await second.publish("other", "other"), await turns(4);
  }
  const kept = execute(path, "SELECT payload FROM messages").map((row) => JSON.parse(row.payload));
  assertEquals(kept, ["audit", "extended", "other"]);
});

test("payloads that wait for a retry stay on disk", async (path) => {
  const script = `${opener(path)}
    let failed = 0;
    broker.subscribe("t", () => {
      failed++;
      throw new Error("down");
    }, { order: "none", retry: { minTimeout: 3_600_000 } });
    for (let n = 0; n < 40; n++) await broker.publishAll("t", Array(5).fill("x".repeat(500_000)));
    while (failed < 200) await new Promise(setImmediate);
    console.log((await broker.close({ drain: false })).abandoned);`;
  assertEquals((await runScript(script, ...SMALL_HEAP)).stdout, "200\n");
});

test("more letters than fit in the heap can be redriven and removed", async (path) => {
  const script = `${opener(path).replace("engine:", "onEvent() {}, engine:")}
    broker.subscribe("t", ({ deadLetter }) => deadLetter(), { group: "g" });
    for (let n = 0; n < 80; n++) await broker.publish("t", "x".repeat(2 ** 20));
    await broker.drain();
    const redriven = await broker.deadLetters.redrive();
    await broker.drain();
    console.log(redriven, await broker.deadLetters.remove());`;
  assertEquals((await runScript(script, ...SMALL_HEAP)).stdout, "80 80\n");
});

test("publishAll runs ahead of storage by a bounded number of bytes", async (path) => {
  // Under fake time nothing else makes it wait for a commit, as with storage that is slow.
  using _ = new FakeTime();
  await using broker = open(path);
  let pulled = 0;
  function* large() {
    while (pulled++ < 60) yield "x".repeat(500_000);
  }
  const all = broker.publishAll("t", large());
  for (const _ of range(200)) await null;
  assert(pulled <= 20, `${pulled}`);
  assertEquals(await all, 60);
});

test("a key or headers above the limit are refused, and the limit itself fits", async (path) => {
  await using broker = open(path);
  const subscription = broker.subscribe("t");
  const key = "é".repeat(2 ** 23);
  for (const options of [{ key: `${key}.` }, { headers: { big: key } }]) {
    await assertRejects(() => broker.publish("t", 1, options), RangeError, "16777216 bytes");
  }
  assertEquals((await broker.publish("t", 1, { key })).offset, 0);
  assert((await subscription.receive()).key === key);
});

test("large commits need no folder but the store's", async (path, folder) => {
  // Root may write anywhere, so the place for temporary files is watched rather than locked.
  const temporary = `${folder}/tmp`;
  Deno.mkdirSync(temporary);
  Deno.utimeSync(temporary, 0, 0);
  const script = `${opener(path)}
    const round = () => broker.publishAll("t", Array(2000).fill("x".repeat(4000)));
    broker.subscribe("t", () => {}, { group: "g" });
    console.log(await round(), await broker.drain(), await round());`;
  const env = { SQLITE_TMPDIR: temporary, NO_COLOR: "1" };
  const { stdout } = await startProcess(Deno.execPath(), ["eval", script], { env }).done;
  assertEquals([stdout, +Deno.statSync(temporary).mtime], ["2000 undefined 2000\n", 0]);
});

test("a dead letter that finds the disk full says so, and is stored later", async (path) => {
  const script = `${IMPORTS} ${LIMIT}
    await using broker = new Broker({
      engine: sqlite(${JSON.stringify(path)}),
      stallTimeout: 40,
      onEvent: ({ type, description }) => type === "stall" && (console.log(description), limit("unlimited")),
    });
    broker.subscribe("t", ({ deadLetter }) => (limit(0), deadLetter()));
    await broker.publish("t", 1);
    await broker.drain();
    console.log((await broker.deadLetters.list()).length);`;
  const args = ["-c", 'trap "" XFSZ; exec "$0" eval "$1"', Deno.execPath(), script];
  const { stdout } = await startProcess("sh", args).done;
  assertMatch(stdout, /its dead letter cannot be stored: .*Cannot write to .*disk.*\n1\n$/);
}, NOT_LINUX);

test('a string that starts with "file:" is a URL', async (_path, folder) => {
  const path = `${folder}/a b.db`;
  const { href } = pathToFileURL(path);
  await using first = open(href);
  await first.createGroup("g", "t");
  await first.publish("t", 1);
  await first.close();
  const script = (name) =>
    `Deno.chdir(${JSON.stringify(folder)}); ${opener(name)}
    console.log((await broker.stats()).topics[0].held);`;
  for (const name of [path, "file:a%20b.db", `${href}?mode=ro`]) {
    assertEquals((await runScript(script(name), "-A")).stdout, "1\n");
  }
});
