import { pathToFileURL } from "node:url";
import { InvalidPayloadError } from "@sluice/broker";
import { sqlite } from "@sluice/broker/sqlite";
import {
  assert,
  assertEquals,
  assertMatch,
  assertRejects,
  assertStringIncludes,
  assertThrows,
} from "@std/assert";
import { payloads } from "../conformance/harness.ts";
import { range } from "../support/data.ts";
import { runScript, startProcess } from "../support/process.ts";
import { execute, LIMIT, NOT_LINUX, open, opener, test } from "./support.ts";

async function fill(path) {
  await using broker = open(path);
  broker.subscribe("t", { group: "g" }).unsubscribe();
  await broker.publishAll("t", range(2000).map((n) => `${n}`.padEnd(100)));
}

const UNUSABLE = {
  "a text file": ["not a database", (path) => Deno.writeTextFileSync(path, "notes\n".repeat(50))],
  "a file of one byte": ["not a Sluice store", (path) => Deno.writeTextFileSync(path, "\n")],
  "another program's database": [
    "not a Sluice store",
    (path) => execute(path, "CREATE TABLE a(b)"),
  ],
  "a truncated store": ["truncated", (path) => fill(path).then(() => Deno.truncate(path, 100_000))],
  "a newer format": [
    "it has format 3",
    (path) => fill(path).then(() => execute(path, "PRAGMA user_version = 3")),
  ],
};

for (const [name, [reason, make]] of Object.entries(UNUSABLE)) {
  test(`${name} is refused and left as it is`, async (path, folder) => {
    await make(path);
    const before = Deno.readFileSync(path);
    const { message } = assertThrows(() => open(path), Error, reason);
    assertStringIncludes(message, path);
    assertEquals(Deno.readFileSync(path), before);
    assertEquals([...Deno.readDirSync(folder)].length, 1);
  });
}

test("a missing folder or permission, or a bad argument, is named", async (path) => {
  assertThrows(() => open(`${path}/a.db`), Error, `${path}/a.db": unable to open`);
  const { stderr } = await runScript(opener(path), "--allow-read");
  assertMatch(stderr, /Cannot open ".*store.db": .*--allow-write/);
  assertThrows(() => sqlite(""), TypeError, "the path must be");
  assertThrows(() => sqlite(path, { sync: "off" }), TypeError, '"full" or "normal"');
  assertThrows(() => sqlite(path, { codec: JSON }), TypeError, "encode and decode");
});

test("a read-only folder or file is named, and undamaged", async (path, folder) => {
  await fill(path);
  const before = Deno.readFileSync(path);
  // Root may write anywhere, so it gives that up once the modules are loaded.
  const script = opener(path).replace(
    "await using",
    "if (Deno.uid() === 0) process.seteuid(65534); await using",
  );
  for (const [folderMode, fileMode] of [[0o555, 0o666], [0o777, 0o444]]) {
    Deno.chmodSync(path, fileMode);
    Deno.chmodSync(folder, folderMode);
    const { stderr } = await runScript(script, "-A");
    Deno.chmodSync(folder, 0o700);
    assertMatch(stderr, /Cannot open ".*store.db": .*writable/);
    assertEquals(Deno.readFileSync(path), before);
  }
});

test(
  "a second opener is refused, here or elsewhere, until the first closes",
  async (path, folder) => {
    const first = open(pathToFileURL(path));
    assertThrows(() => open(path), Error, "another broker or program has it open");
    const scoped = [`--allow-read=${folder}`, `--allow-write=${folder}`];
    assertMatch((await runScript(opener(path), ...scoped)).stderr, /store.db": .*has it open/);
    assertEquals((await first.publish("t", 1)).offset, 0);
    await first.close();
    assertEquals((await runScript(opener(path), ...scoped)).stderr, "");
  },
);

test("a write that does not fit is rejected whole, and the broker carries on", async (path) => {
  const script = `${opener(path)}
    const member = broker.subscribe("t", { group: "g" });
    const results = await Promise.allSettled(["a", "x".repeat(9e6)].map((p) => broker.publish("t", p)));
    console.log(results.map(({ reason }) => reason.message).join("\\n"));
    await broker.publish("t", "b");
    console.log((await member.receive()).offset);`;
  const limited = 'trap "" XFSZ; ulimit -f 8000; exec "$0" eval "$1"';
  const { stdout, stderr } = await startProcess("sh", ["-c", limited, Deno.execPath(), script])
    .done;
  assertEquals(stderr, "");
  assertMatch(stdout, /^(Cannot write to ".*store.db": .*disk.*\n){2}0\n$/);
  await using broker = open(path);
  assertEquals((await broker.stats()).topics[0].partitions, [{ start: 0, end: 1 }]);
});

test("a damaged page fails the member that reads it, and the group keeps its place", async (path) => {
  await fill(path);
  execute(path, "DELETE FROM messages WHERE id = 3");
  await using broker = open(path);
  for (const _ of range(2)) {
    const read = async () => {
      for await (const _ of broker.subscribe("t", { group: "g" }));
    };
    await assertRejects(read, Error, `Cannot read "${path}": offset 3 is missing`);
  }
  assertEquals((await broker.stats()).topics[0].partitions, [{ start: 3, end: 2000 }]);
});

test("a payload above the limit is refused before it is encoded whole", async (path) => {
  await using broker = open(path);
  let huge = ["x"];
  for (const _ of range(60)) huge = [huge, huge];
  for (const payload of [huge, "é".repeat(2 ** 23), new Uint8Array(2 ** 24)]) {
    await assertRejects(() => broker.publish("t", payload), InvalidPayloadError, "16777216 bytes");
  }
});

test("steady traffic reuses the file's space, as do forgotten topics", async (path) => {
  const sizes = [];
  for (const round of range(4)) {
    const broker = open(path, { maxTopics: 3, topics: { t: { capacity: 500 } } });
    const publish = (count) => broker.publishAll("t", range(count).map(() => "x".repeat(200)));
    // Full once in every round, so that the peak does not depend on timing.
    broker.subscribe("t", { group: "g" }).unsubscribe();
    await publish(500);
    broker.subscribe("t", () => {}, { group: "g" });
    await publish(2500);
    for (const n of range(20)) await broker.publish(`${round}.${n}`.padEnd(200), 0);
    await broker.close();
    sizes.push(Deno.statSync(path).size);
  }
  assert(sizes[3] < 400_000 && sizes[3] <= sizes[0] * 1.2, `${sizes}`);
});

test("restoring groups over more topics than maxTopics loses no backlog", async (path) => {
  {
    await using broker = open(path);
    broker.subscribe({ match: ">" }, () => {}, { group: "audit" });
    broker.subscribe("jobs", { group: "workers" }).unsubscribe();
    await broker.publishAll("jobs", range(3));
    for (const topic of "xyz") await broker.publish(topic, 0);
  }
  await using broker = open(path, { maxTopics: 2 });
  const backlog = broker.subscribe("jobs", { group: "workers", until: "end" });
  assertEquals(payloads(await Array.fromAsync(backlog)), range(3));
});

test("a deletion that could not be written takes nothing that is published later", async (path) => {
  const script = `${opener(path)}
    await broker.createTopic("t", { retention: {} });
    await broker.publish("t", "old");
    ${LIMIT}
    limit(0);
    console.log(await broker.deleteTopic("t").catch(() => "failed"));
    limit("unlimited");
    await broker.createTopic("t", { retention: {} });
    await broker.publish("t", "new");`;
  const { stdout } = await startProcess("sh", [
    "-c",
    'trap "" XFSZ; exec "$0" eval "$1"',
    Deno.execPath(),
    script,
  ]).done;
  assertEquals(stdout, "failed\n");
  await using broker = open(path);
  assertEquals(payloads(await Array.fromAsync(broker.subscribe("t", { from: 0, until: "end" }))), [
    "new",
  ]);
}, NOT_LINUX);

test("a backlog behind one key stays on disk", async (path) => {
  const script = `${opener(path)}
    await broker.createTopic("t", { capacity: Infinity });
    const gate = Promise.withResolvers();
    let inOrder = 0;
    broker.subscribe("t", async ({ key, offset }) => {
      if (key === "last") return gate.resolve();
      await gate.promise;
      if (offset === inOrder) inOrder++;
    }, { order: "key" });
    for (let n = 0; n < 20; n++) {
      await broker.publishAll("t", Array(50).fill("x".repeat(40_000)), { key: () => "k" });
    }
    await broker.publish("t", 0, { key: "last" });
    await broker.drain();
    console.log(inOrder);`;
  const { stdout } = await runScript(script, "-A", "--v8-flags=--max-old-space-size=32");
  assertEquals(stdout, "1000\n");
});
