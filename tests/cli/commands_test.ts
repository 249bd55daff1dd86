// Each command, as a process on a live file, and through `run` on NATS.

import { assert, assertEquals, assertMatch } from "@std/assert";
import { HOUR, payloads, record, subscriptionStats } from "../conformance/harness.ts";
import { range } from "../support/data.ts";
import { never, realDelay, shiftClock, until } from "../support/waiting.ts";
import { BOTH, printed, suspend, test } from "./support.ts";

const HISTORY = { defaults: { retention: { messages: 100 } } };

test("stats, pending and letters say what is stuck, and why", async ({ open, cli, json }) => {
  const broker = open();
  const error = Object.assign(new TypeError("no such user", { cause: new Error("404") }), {
    n: 1n,
  });
  await broker.createGroup("idle", "mail");
  await broker.subscribe("mail", ({ payload, deadLetter, nack }) => {
    if (payload.bad) deadLetter(error);
    else nack(new Error("connection refused"), { delay: 5.5 * HOUR });
  }, { group: "mailers" }).ready;
  const dead = await broker.publish("mail", { bad: new Set([1]) }, { key: "k" });
  const late = await broker.publish("mail", { to: "a" });
  await broker.schedule("mail", {}, { delay: HOUR });
  await until(async () => (await json("pending"))[0]?.error?.message === "connection refused");

  const [stats, pending, letters] = await Promise.all(
    ["stats", "pending", "letters"].map((c) => cli(c)),
  );
  assertMatch(stats, /^mail +1 +0 to 1 +2 +1$/m);
  assertMatch(stats, /^idle +mail +0 +2 +(just now|\d+ seconds? ago) +no members$/m);
  assertMatch(stats, /^mailers +mail +1 +1 .* running$/m);
  assertMatch(stats, /^1 dead letter\.$/m);
  assertMatch(
    pending,
    RegExp(`^${late.id} +mail +mailers +1 +in 5 hours\n.*connection refused`, "m"),
  );
  assertMatch(letters, RegExp(`^${dead.id} +mail +mailers +1 .*\n.*no such user.*404`, "m"));

  const [[letter], { topics: [topic] }] = await Promise.all([json("letters"), json("stats")]);
  const [{ failedAt }] = await broker.deadLetters.list();
  const payload = { bad: { $sluice: "Set", value: [1] } };
  assertEquals(letter, {
    message: { ...dead, key: "k", headers: {}, payload },
    subscription: "mailers",
    attempts: 1,
    failedAt,
    error: {
      name: "TypeError",
      message: "no such user",
      n: { $sluice: "bigint", value: "1" },
      stack: error.stack,
      cause: { name: "Error", message: "404", stack: error.cause.stack },
    },
  });
  assertEquals(topic.subscriptions.find(({ name }) => name === "idle").oldestAt, dead.timestamp);
}, BOTH);

test("redrive and remove take a filter, and a count of 0 says why", async ({ open, cli }) => {
  const broker = open();
  let mended = false;
  const handler = ({ deadLetter }) => mended || deadLetter("no");
  const gone = broker.subscribe("t", handler, { name: "gone" });
  const { seen, subscription } = record(broker, "t", { group: "g" }, handler);
  await subscription.ready;
  const receipts = await Promise.all(range(4).map((n) => broker.publish("t", n)));
  await broker.drain();
  gone.unsubscribe();
  mended = true;

  assertEquals(
    await cli("redrive", "--subscription", "g", "--limit", "2"),
    "Redrove 2 dead letters.\n",
  );
  await until(() => seen.length === 6);
  assertEquals(seen.slice(4), [0, 1]);
  const [idle, none] = await Promise.all([
    cli("redrive", "--subscription", "gone"),
    cli("remove", "--topic", "typo"),
  ]);
  assertMatch(idle, /^Redrove 0 dead letters\.\n.*"gone" stay until a running member/);
  assertEquals(none, 'Removed 0 dead letters.\nNo dead letter has --topic "typo".\n');
  assertEquals(await cli("remove", "--id", receipts[3].id), "Removed 2 dead letters.\n");
  assertMatch(await cli("redrive", "--all"), /^Redrove 1 dead letter\.\n.*"gone" stay/);
  await until(async () => (await broker.stats()).deadLetters === 3);
  await broker.drain();
  assertEquals(await cli("remove", "--all"), "Removed 3 dead letters.\n");
  assertEquals(seen.slice(4), [0, 1, 2]);
}, BOTH);

test("pause, seek and resume steer a group that is running", async ({ open, cli, refuses }) => {
  const broker = open(HISTORY);
  const { seen, subscription } = record(broker, "t", { group: "g" });
  await subscription.ready;
  await broker.publishAll("t", range(3));
  await broker.drain();
  await refuses(1, "pause it first", "seek", "g", "earliest");
  await cli("pause", "g");
  await broker.publish("t", 3);
  assertMatch(await cli("stats"), /^g +t +1 +1 .* paused$/m);
  await cli("seek", "g", "1", "--topic", "t");
  assertEquals(seen, [0, 1, 2]);
  await cli("resume", "g");
  await until(() => seen.length === 6);
  assertEquals(seen, [0, 1, 2, 1, 2, 3]);
}, BOTH);

test("seek takes an age, a time and either end", async ({ open, cli }) => {
  const broker = open(HISTORY);
  await broker.createGroup("g", "t");
  for (const hours of [50, 5, 0.5]) {
    using _ = shiftClock(-hours * HOUR);
    await broker.publish("t", hours);
  }
  const time = new Date(Date.now() - 6 * HOUR).toISOString();
  for (const [from, lag] of [["45m", 1], ["latest", 0], [time, 2], ["2.5d", 3]]) {
    await cli("seek", "g", from);
    assertEquals((await subscriptionStats(broker, "g")).lag, lag, from);
  }
});

test("tail prints history and then what comes", async ({ open, start }) => {
  const broker = open(HISTORY);
  const first = await broker.publish("t", new Date(0), { key: "k", headers: { a: "b" } });
  await using tail = start("tail", "t", "--from", "earliest");
  const payload = { $sluice: "Date", value: "1970-01-01T00:00:00.000Z" };
  assertEquals(await printed(tail, 1), [{ ...first, key: "k", headers: { a: "b" }, payload }]);
  await broker.publishAll("t", range(3));
  assertEquals(payloads(await printed(tail, 4)).slice(1), range(3));
}, BOTH);

test("a tail that has stopped holds no publisher back", async ({ open, start, path }) => {
  const broker = open({ defaults: { capacity: 100, retention: { messages: 1 } } });
  await broker.publish("t", "first");
  await using tail = start("tail", "t", "--from", "earliest");
  await printed(tail, 1);
  await suspend(tail, path ? "SIGTSTP" : "SIGSTOP");
  await broker.publishAll("t", range(3000));
  await broker.publish("t", "last");
  Deno.kill(tail.pid, "SIGCONT");
  await until(() => tail.output.stdout.includes("last"));
  const count = tail.output.stdout.trim().split("\n").length;
  const skipped = () => [...tail.output.stderr.replaceAll(",", "").matchAll(/^Skipped (\d+) /gm)];
  await until(() => skipped().reduce((sum, [, n]) => sum + Number(n), count) === 3002);
}, BOTH);

test("looking publishes no schedule, files no letter and makes no topic", async (t) => {
  const codec = { encode: (bytes) => bytes, decode: (bytes) => bytes };
  const broker = t.open(HISTORY, { codec });
  await broker.createGroup("g", "t");
  await broker.publish("t", new Uint8Array([0xff, 0x1b]));
  {
    // It is due by the real clock, and this broker closes before it is by its own.
    using _ = shiftClock(-HOUR);
    await broker.schedule("t", new Uint8Array(), { delay: HOUR / 2 });
    await broker.close();
  }
  await using tail = t.start("tail", "t", "--from", "0");
  assertEquals(payloads(await printed(tail, 1)), [{ $sluice: "Uint8Array", value: "/xs=" }]);
  await Promise.all([
    t.cli("letters"),
    t.refuses(1, 'no topic "typo"', "tail", "typo"),
    t.refuses(1, 'no topic "typo"', "pending", "--topic", "typo"),
    t.refuses(1, 'group "typo"', "pending", "--subscription", "typo"),
    t.refuses(1, 'group "typo"', "pause", "typo"),
  ]);
  const { topics, deadLetters } = await t.json("stats");
  assertEquals(topics.map(({ name, held, scheduled }) => [name, held, scheduled]), [["t", 1, 1]]);
  assertEquals(deadLetters, 0);
  assert(topics[0].subscriptions.some(({ name, lag }) => name === "g" && lag === 1));
}, BOTH);

test("Ctrl-Z never stops a tail inside a commit", async ({ open, start }) => {
  const broker = open(HISTORY);
  await broker.publish("t", 0);
  await using tail = start("tail", "t", "--from", "0");
  await printed(tail, 1);
  let done = false;
  const load = (async () => {
    while (!done) await broker.publish("t", "load").then(() => realDelay(1));
  })();
  for (const _ of range(40)) {
    await suspend(tail, "SIGTSTP");
    await broker.publish("t", "needs the lock");
    const before = tail.output.stdout.length;
    Deno.kill(tail.pid, "SIGCONT");
    await until(() => tail.output.stdout.length > before + 1000);
  }
  done = true;
  await load;
});

test("tail refuses an offset past the end, and prints large messages", async (t) => {
  await t.open(HISTORY).publishAll("t", range(3).map((n) => String(n).repeat(600_000)));
  await t.refuses(1, "--from 4 is past the end", "tail", "t", "--from", "4");
  await using tail = t.start("tail", "t", "--from", "0");
  assertEquals(payloads(await printed(tail, 3)).map((text) => text.at(599_999)), ["0", "1", "2"]);
}, BOTH);

test("pending shows the message that a handler hangs on", async ({ open, cli }) => {
  const broker = open();
  await broker.createGroup("idle", "t");
  const { seen } = record(
    broker,
    "t",
    { group: "g" },
    ({ payload }) => payload === "hangs" && never(),
  );
  const [, { id }] = await Promise.all(
    ["works", "hangs", "waits"].map((p) => broker.publish("t", p)),
  );
  await until(() => seen.length === 2);
  const table = await until(async () => (await cli("pending")).match(/^ID .*\n([^]*hangs[^]*)/m));
  assertMatch(table[1], RegExp(`^${id} +t +g +.*\\n +payload +'hangs'\\n$`));
  assertMatch(await cli("pending", "--subscription", "idle"), /^No message.*\n$/);
});

test("pending shows a message that hangs behind one that waits for a retry", async (t) => {
  const broker = t.open();
  const handler = ({ payload, nack }) =>
    payload === "hangs" ? never() : nack("no", { delay: HOUR });
  record(broker, "t", { group: "g", order: "none", concurrency: 1 }, handler);
  await broker.publishAll("t", ["fails", "hangs", "waits"]);
  const table = await until(async () => (await t.cli("pending")).match(/^ID[^]*'fails'([^]*)/));
  assertMatch(table[1], /^\n\nFirst in line.*\n.*\n.*\n +payload +'hangs'\n$/);
});

test("letters that are redriven to a paused group stay in sight", async (t) => {
  const broker = t.open();
  await broker.subscribe("t", ({ deadLetter }) => deadLetter(), { group: "g" }).ready;
  await broker.publish("t", 1);
  await broker.drain();
  await broker.pause("g");
  assertMatch(await t.cli("redrive", "--all"), /\n"g" is paused/);
  assertEquals((await t.json("letters")).length, 1);
  const { code, stderr } = await t.start("letters", "--topic", "typo").done;
  assertEquals([code, stderr], [0, 'There is no topic "typo"\n']);
}, BOTH);

test("a seek to a time says if it has dropped messages, and how to get them back", async (t) => {
  const broker = t.open(HISTORY);
  await broker.createGroup("g", "t");
  {
    using _ = shiftClock(-3.5 * HOUR);
    await broker.publish("t", 1);
  }
  const [, time] = (await t.cli("seek", "g", "1h")).match(/dropped.* 3 hours ago.\n.* to (\S+) /);
  assertMatch(await t.cli("seek", "g", time), /^Moved.*\n$/);
  assertEquals((await subscriptionStats(broker, "g")).lag, 1);
});
