// What the command line prints, and how it ends.

import { DatabaseSync } from "node:sqlite";
import { Broker } from "@sluice/broker";
import { run } from "@sluice/broker/cli";
import { assert, assertEquals, assertMatch, assertRejects } from "@std/assert";
import { HOUR } from "../conformance/harness.ts";
import { range } from "../support/data.ts";
import { ROOT } from "../support/process.ts";
import { shiftClock, until } from "../support/waiting.ts";
import { CLI, commandLine, filesIn, printed, test } from "./support.ts";

const HOSTILE = "\x1b[2J\x9b31m\x07\r\n\u202e";
const widthOf = (line) => line.replace(/[注文🎉]/gu, "..").length;

test("users' text is never a control code, and tables fit 100 columns", async (t) => {
  const broker = t.open({ defaults: { retention: { messages: 10 } } });
  const [topic, group] = ["注文🎉\u202e".repeat(60), "g".repeat(255)];
  broker.subscribe(topic, ({ offset, deadLetter, nack }) => {
    const error = new Error(`${HOSTILE} ${"注文".repeat(500)}`);
    offset === 0 ? deadLetter(error) : nack(HOSTILE, { delay: Infinity });
  }, { group });
  const payload = { [HOSTILE]: HOSTILE.repeat(100) };
  const options = { key: HOSTILE, headers: { [HOSTILE]: HOSTILE } };
  const { id } = await broker.publish(topic, payload, options);
  await broker.publish(topic, payload, options);
  await until(async () => (await t.json("pending")).length === 1);

  const commands = ["stats", "pending", "letters"];
  const tables = await Promise.all(commands.map((command) => t.cli(command)));
  assertEquals(tables.join("").split("\n").filter((line) => widthOf(line) > 100), []);
  assert(tables[2].includes(id));
  const json = await Promise.all(commands.map((command) => t.cli(command, "--json")));
  await using tail = t.start("tail", topic, "--from", "earliest");
  assertEquals((await printed(tail, 2))[0].payload, payload);
  assertEquals(JSON.parse(json[2])[0].message.key, HOSTILE);
  const { stderr } = await t.start(`--${HOSTILE}`).done;
  assertMatch(stderr, /^.+\n$/);
  for (const text of [...tables, ...json, tail.output.stdout, stderr]) {
    assertEquals(text.replaceAll("\n", "").match(/[\p{Cc}\u202e]/gu), null);
  }
});

test("names that are cut keep their ends", async ({ open, cli }) => {
  for (const n of [1, 2]) await open().createGroup(`${"long.".repeat(30)}eu-west-${n}`, "t");
  assertEquals((await cli("stats")).match(/^long.*….*eu-west-\d/gm).map((name) => name.at(-1)), [
    "1",
    "2",
  ]);
});

test("a table has ages, bytes, and the oldest 20", async ({ open, cli, json }) => {
  const broker = open({}, { codec: { encode: (bytes) => bytes, decode: (bytes) => bytes } });
  broker.subscribe("t", ({ deadLetter }) => deadLetter(), { name: "s" });
  for (const hours of [75, 30.5, 0.501, ...range(18).fill(0)]) {
    using _ = shiftClock(-hours * HOUR);
    await broker.publish("t", new Uint8Array([0xff, 0]));
    await broker.drain();
  }
  const table = await cli("letters");
  assertMatch(table, /3 days ago\n.*\n.* 30 hours ago\n.*\n.* 30 minutes ago\n/);
  assertEquals(table.match(/payload +2 bytes: ff 00\n/g).length, 20);
  assertMatch(table, /raise --limit\.\n$/);
  assertEquals((await json("letters")).length, 21);
  assertEquals((await json("letters", "--limit", "2")).length, 2);
});

test("a mistake gets one line that names it, and changes nothing", async ({ folder, refuses }) => {
  const bare = commandLine(...CLI);
  // A few at a time, since each is a process.
  await Promise.all([
    bare.refuses(2, "--help"),
    bare.refuses(2, "file first", "stats"),
    refuses(2, "Give a command"),
    refuses(2, '"constructor"', "constructor"),
  ]);
  await Promise.all([
    refuses(2, "--topik", "letters", "--topik", "t"),
    refuses(2, "--topic", "letters", "--topic"),
    refuses(2, "only once", "remove", "--id", "a", "--id", "b"),
    refuses(2, "--id", "pending", "--id", "a"),
  ]);
  await Promise.all([
    refuses(2, "--all", "remove", "--limit", "1"),
    refuses(2, '"1e3"', "letters", "--limit", "1e3"),
    refuses(2, '"now"', "stats", "now"),
    refuses(2, "<from>", "seek", "g"),
  ]);
  await Promise.all([
    refuses(2, '"2020-02-31"', "seek", "g", "2020-02-31"),
    refuses(2, "future", "seek", "g", "2999-01-01T00:00Z"),
    refuses(1, "events.db", "stats"),
    refuses(1, "no such file", "pause", "g"),
  ]);
  assertEquals(filesIn(folder), []);
});

Deno.test("cli: --help has every command, within 100 columns", async () => {
  const help = await commandLine(...CLI).cli("--help");
  const commands = "stats pending letters tail backup redrive remove pause resume seek";
  assertEquals(help.match(/(?<=^ {2})[a-z]+/gm).join(" "), commands);
  assert(help.split("\n").every((line) => line.length <= 100));
});

Deno.test("cli: run refuses what is not a broker, or not arguments", async () => {
  await assertRejects(() => run({}, []), TypeError, "must be a Broker");
  await assertRejects(() => run(new Broker(), "stats"), TypeError, "an array of strings");
});

/** Starts a `tail` that has more to print than a pipe holds, and reads the first of it. */
async function startFlooded({ open, path }) {
  const broker = open({ defaults: { retention: { messages: 1000 } } });
  await broker.publishAll("t", range(1000).fill("x".repeat(1000)));
  await broker.close();
  const args = [...CLI, path, "tail", "t", "--from", "earliest"];
  const options = { args, cwd: ROOT, stdout: "piped", stderr: "piped" };
  const child = new Deno.Command(Deno.execPath(), options).spawn();
  const reader = child.stdout.getReader();
  await reader.read();
  const ended = Promise.all([child.status.then(({ code }) => code), child.stderr.text()]);
  return { child, reader, ended };
}

test("it ends quietly when its reader goes", async (t) => {
  const { reader, ended } = await startFlooded(t);
  await reader.cancel();
  assertEquals(await ended, [0, ""]);
  assertEquals(filesIn(t.folder), ["events.db"]);
});

test("it ends quietly on Ctrl-C, though another writer is stuck", async (t) => {
  const { child, reader, ended } = await startFlooded(t);
  using writer = new DatabaseSync(t.path, { timeout: 10_000 });
  writer.exec("BEGIN IMMEDIATE");
  child.kill("SIGINT");
  assertEquals(await ended, [130, ""]);
  await reader.cancel();
});

test("it ends quietly on Ctrl-C, though its reader has stopped", async (t) => {
  const { child, reader, ended } = await startFlooded(t);
  child.kill("SIGINT");
  assertEquals(await ended, [130, ""]);
  await reader.cancel();
  assertEquals(filesIn(t.folder), ["events.db"]);
});
