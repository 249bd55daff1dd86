// The default codec, through a real file.

import { DatabaseSync } from "node:sqlite";
import { Broker, InvalidPayloadError } from "@sluice/broker";
import { sqlite } from "@sluice/broker/sqlite";
import { assert, assertEquals, assertRejects } from "@std/assert";
import { payloads, record, take } from "../conformance/harness.ts";
import { range, seeded } from "../support/data.ts";
import { tempDir } from "../support/process.ts";

const TEXTS = [
  "",
  "a",
  "$sluice",
  "value",
  "__proto__",
  "toJSON",
  "Date",
  "\0",
  "\ud800",
  "\ufeff😀",
];
const LEAVES = [undefined, null, true, 0, -0, 1.5, 1e300, NaN, Infinity, -Infinity, -(2n ** 70n)];

function anyValue(random, depth = 0) {
  const some = (make) => range(random.below(4)).map(make);
  const child = () => anyValue(random, depth + 1);
  return [
    () => random.pick(LEAVES),
    () => random.pick(TEXTS),
    () => new Date(random.below(2 ** 45) - 2 ** 44),
    () => Uint8Array.from(some(() => random.below(256))),
    () => some(child),
    () => new Set(some(child)),
    () => new Map(some(() => [child(), child()])),
    () => Object.fromEntries(some(() => [random.pick(TEXTS), child()])),
    () => ({ $sluice: random.pick(["undefined", "Date", "object"]), value: child() }),
  ][random.below(depth < 4 ? 9 : 4)]();
}

/** Tells apart all that the codec has to, order included. */
const print = (value) =>
  Deno.inspect(value, { depth: Infinity, iterableLimit: Infinity, sorted: false });

const nest = (depth) => range(depth).reduce((inner) => [inner], 0);

Deno.test("codec: seeded values come back as they were", async () => {
  using dir = tempDir();
  await using broker = new Broker({ engine: sqlite(`${dir.path}/store.db`) });
  const values = [...range(2000).map((seed) => anyValue(seeded(seed))), new Date(NaN), nest(256)];
  const subscription = broker.subscribe("t");
  await broker.publishAll("t", values);
  payloads(await take(subscription, values.length)).forEach((payload, seed) => {
    assertEquals(print(payload), print(values[seed]), `Seed ${seed}`);
  });
});

Deno.test("codec: what cannot come back is refused, with its path", async () => {
  using dir = tempDir();
  await using broker = new Broker({ engine: sqlite(`${dir.path}/store.db`) });
  const cycle = { list: [] };
  cycle.list.push(cycle);
  for (
    const [payload, text] of [
      [cycle, '"list.0": a cycle'],
      [{ a: new Map([["k", Symbol()]]) }, '"a.0": a symbol'],
      [{ url: new URL("file:///") }, '"url": an instance of "URL"'],
      [[new (class Stamp extends Date {})()], '"Stamp"'],
      [{ toJSON: () => 1 }, '"toJSON": a function'],
      [new Array(2), "holes"],
      [{ [Symbol()]: 1 }, "a symbol for a key"],
      [nest(257), "more than 256 deep"],
    ]
  ) await assertRejects(() => broker.publish("t", payload), InvalidPayloadError, text);
});

Deno.test("codec: JSON is stored as plain JSON, and garbage becomes dead letters", async () => {
  using dir = tempDir();
  const path = `${dir.path}/store.db`;
  const open = () => new Broker({ engine: sqlite(path, { sync: "normal" }), onEvent() {} });
  {
    await using broker = open();
    broker.subscribe("t", { group: "g" }).unsubscribe();
    await broker.publishAll("t", [{ a: [1, "é"] }, ...range(400).map((n) => anyValue(seeded(n)))]);
  }
  const db = new DatabaseSync(path);
  const rows = db.prepare("SELECT id, payload FROM messages").all();
  assertEquals(rows[0].payload, '{"a":[1,"é"]}');
  const random = seeded(1);
  const update = db.prepare("UPDATE messages SET payload = ? WHERE id = ?");
  db.exec("BEGIN");
  for (const { id, payload } of rows) {
    const bytes = new TextEncoder().encode(payload);
    bytes[random.below(bytes.length)] = random.below(random.pick([128, 256]));
    update.run(id === 0 ? `${"[".repeat(1e5)}"$sluice"${"]".repeat(1e5)}` : bytes, id);
  }
  db.exec("COMMIT");
  db.close();

  await using broker = open();
  const { seen } = record(broker, "t", { group: "g" });
  await broker.drain();
  const letters = await broker.deadLetters.list();
  assertEquals(seen.length + letters.length, rows.length);
  assert(
    letters.length > 100 && letters.every(({ message }) => message.payload instanceof Uint8Array),
  );
});
