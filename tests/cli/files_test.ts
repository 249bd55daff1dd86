// The states that a file can be in, and `backup`.

import { DatabaseSync } from "node:sqlite";
import { assert, assertEquals, assertMatch } from "@std/assert";
import { HOUR, record } from "../conformance/harness.ts";
import { execute, IMPORTS, open as own } from "../sqlite/support.ts";
import { heard, startScript } from "../sqlite/processes/support.ts";
import { range } from "../support/data.ts";
import { ROOT, runScript } from "../support/process.ts";
import { shiftClock, until } from "../support/waiting.ts";
import { filesIn, printed, test } from "./support.ts";

const look = ({ cli }) =>
  Promise.all(["stats", "pending", "letters"].map((command) => cli(command)));

const rowsOf = (path, ...tables) => tables.map((table) => execute(path, `SELECT * FROM ${table}`));

async function tailOnce({ start }) {
  await using tail = start("tail", "t", "--from", "earliest");
  await printed(tail, 1);
  Deno.kill(tail.pid, "SIGINT");
  assertEquals((await tail.done).code, 130);
}

test("looking at a file that is not in use leaves every byte", async (t) => {
  {
    using _ = shiftClock(-HOUR);
    await using broker = own(t.path, { defaults: { retention: { age: HOUR / 2 } } });
    await broker.createGroup("g", "t");
    await broker.publish("t", 1);
    await broker.publish("too old", 1);
  }
  const before = Deno.readFileSync(t.path);
  for (const command of ["pending", "letters"]) await t.cli(command);
  assertMatch(await t.cli("stats"), /^g +t +0 +1 +6\d minutes ago/m);
  assertEquals([Deno.readFileSync(t.path), filesIn(t.folder)], [before, ["events.db"]]);
});

test("tail deletes nothing, not even what is too old", async (t) => {
  {
    using _ = shiftClock(-HOUR);
    const defaults = { retention: { age: HOUR / 2 }, idempotency: { age: HOUR / 2 } };
    await using broker = own(t.path, { defaults });
    await broker.createGroup("g", "t");
    await broker.publish("t", 1, { idempotencyKey: "k" });
    await broker.publish("too old", 1, { idempotencyKey: "k" });
  }
  const rows = () => rowsOf(t.path, "messages", "partitions", "idempotency_keys", "positions");
  const before = rows();
  await tailOnce(t);
  assertEquals(rows(), before);
});

test("a file of format 1 is looked at and copied, and never upgraded", async (t) => {
  Deno.copyFileSync(`${ROOT}tests/sqlite/format_1.db`, t.path);
  const before = Deno.readFileSync(t.path);
  assertMatch(await t.cli("stats"), /^billing +orders +0 +3 /m);
  await t.refuses(1, "format 1", "pause", "billing");
  await t.cli("backup", `${t.folder}/copy.db`);
  assertEquals([Deno.readFileSync(t.path), filesIn(t.folder)], [before, ["copy.db", "events.db"]]);
  assertEquals(execute(`${t.folder}/copy.db`, "PRAGMA user_version"), [{ user_version: 1 }]);
});

test("what is no store, or has an owner, is refused and left alone", async ({ path, refuses }) => {
  for (const [content, reason] of [["", "empty"], ["some text", "not a database"]]) {
    Deno.writeTextFileSync(path, content);
    await refuses(1, reason, "pause", "g");
    assertEquals(Deno.readTextFileSync(path), content);
  }
  Deno.removeSync(path);
  await using _ = own(path);
  await refuses(1, "{ shared: true }", "stats");
});

test("looking needs no lock, so it works while a writer is stuck", async (t) => {
  await t.open().createGroup("g", "t");
  using writer = new DatabaseSync(t.path);
  writer.exec("BEGIN IMMEDIATE");
  assertMatch((await look(t))[0], /^g +t /m);
  await t.cli("backup", `${t.folder}/copy.db`);
});

test("a broker that was killed is not shown, and looking spends no attempt", async (t) => {
  const broker = t.open({ defaults: { retention: { messages: 1 } } });
  await broker.createGroup("g", "t");
  await broker.publish("t", 1);
  await broker.close();
  await using child = startScript(`const broker = open(${JSON.stringify(t.path)});
    await broker.subscribe("t", { name: "lone" }).ready;
    const group = broker.subscribe("t", { group: "g" });
    (await group.receive()).nack("once", { delay: 0 });
    await group.receive();
    await broker.publish("flush", 0);
    say("in hand");`);
  await heard(child, "in hand");
  const readers = async () =>
    (await t.json("stats")).topics.find(({ name }) => name === "t").subscriptions.map((
      { name, members },
    ) => [name, members]);
  assertEquals(await readers(), [["g", 1], ["lone", 1]]);
  await child.kill();
  assertEquals(await readers(), [["g", 0]]);
  const before = rowsOf(t.path, "attempts");
  await look(t);
  assertEquals(rowsOf(t.path, "attempts"), before);
  await tailOnce(t);
  assertEquals((await t.open().subscribe("t", { group: "g" }).receive()).attempt, 2);
});

test("tail leaves no message behind when it clears up after a killed broker", async (t) => {
  await using child = startScript(`const broker = open(${JSON.stringify(t.path)},
      { topics: { t: { retention: { messages: 1 } } }, onEvent() {} });
    await broker.publish("t", "kept");
    const lone = broker.subscribe("jobs", { order: "none" });
    await broker.publishAll("jobs", [1, 2]);
    (await lone.receive()).nack("later", { delay: 1e7 });
    (await lone.receive()).ack();
    await broker.publish("t", "flush");
    say("waiting");`);
  await heard(child, "waiting");
  // Rows that nothing needs are deleted a little later, and no call waits for that.
  await until(() => rowsOf(t.path, "messages")[0].length === 2);
  await child.kill();
  assertEquals(rowsOf(t.path, "messages")[0].length, 2);
  await tailOnce(t);
  assertEquals(rowsOf(t.path, "messages")[0].length, 1);
});

test("a backup that is made under load opens whole", async ({ open, path, folder, cli }) => {
  const broker = open({ defaults: { capacity: Infinity } });
  await broker.createGroup("slow", "t");
  const { seen } = record(broker, "t", { group: "quick" });
  const padding = "x".repeat(1000);
  await broker.publishAll("t", range(5000).map((n) => ({ n, padding })));
  let [count, copied] = [5000, false];
  const load = (async () => {
    while (!copied) await broker.publish("t", { n: count++, padding });
  })();
  Deno.chmodSync(path, 0o600);
  const target = `${folder}/copy.db`;
  const before = count - 1;
  assertMatch(await cli("backup", target).finally(() => copied = true), /^Copied [\d,]+ bytes/);
  await load;
  assert(count > before + 1 && seen.length > 0);

  assertEquals(Deno.statSync(target).mode & 0o777, 0o600);
  assertEquals(execute(target, "PRAGMA integrity_check"), [{ integrity_check: "ok" }]);
  await using copy = own(target);
  const restored = record(copy, "t", { group: "slow" });
  await copy.drain();
  assert(restored.seen.length >= before);
  assertEquals(restored.seen.map(({ n }) => n), range(restored.seen.length));
});

test("a backup overwrites nothing", async ({ open, path, folder, refuses }) => {
  await open().publish("t", 1);
  for (const name of ["taken", "stale-wal", "cut.partial"]) {
    Deno.writeTextFileSync(`${folder}/${name}`, "mine");
  }
  Deno.symlinkSync(`${folder}/nowhere`, `${folder}/link`);
  const before = filesIn(folder);
  await Promise.all([
    ...["taken", "stale", "cut", "link"].map((name) =>
      refuses(1, "exists", "backup", `${folder}/${name}`)
    ),
    refuses(1, "exists", "backup", path),
    refuses(1, "belong to the store", "backup", `${path}-journal`),
    refuses(1, "<file> is empty", "backup", ""),
    refuses(1, "missing/copy.db", "backup", `${folder}/missing/copy.db`),
  ]);
  assertEquals([filesIn(folder), Deno.readTextFileSync(`${folder}/taken`)], [before, "mine"]);
});

test("a damaged file does not pass for a backup", async ({ path, folder, refuses }) => {
  {
    await using broker = own(path, { defaults: { retention: { messages: 1000 } } });
    await broker.publishAll("t", range(1000).fill("x".repeat(1000)));
  }
  Deno.writeFileSync(path, Deno.readFileSync(path).fill(7, 500_000, 600_000));
  await refuses(1, "events.db", "backup", `${folder}/copy.db`);
  assertEquals(filesIn(folder), ["events.db"]);
});

test("through run, an owner backs up its own file, and memory says that it has none", async (t) => {
  const [path, target] = [t.path, `${t.folder}/copy.db`].map((text) => JSON.stringify(text));
  const { stdout, stderr } = await runScript(
    `${IMPORTS}
    import { run } from "@sluice/broker/cli";
    await using broker = new Broker({ engine: sqlite(${path}) });
    await broker.createGroup("g", "t");
    await broker.publish("t", "kept");
    const args = ["backup", ${target}];
    console.log(await run(new Broker(), args), await run(broker, args));`,
    "-RW",
  );
  assertMatch(stdout + stderr, /^Copied .*\n1 0\n.*only a SQLite store is a file.*\n$/);
  await using copy = own(`${t.folder}/copy.db`);
  assertEquals((await copy.subscribe("t", { group: "g" }).receive()).payload, "kept");
});
