import { DatabaseSync } from "node:sqlite";
import { assert, assertEquals } from "@std/assert";
import { execute, open as openFile } from "../sqlite/support.ts";
import { range, seeded } from "../support/data.ts";
import { runDeno, startDeno, tempDir } from "../support/process.ts";
import { realDelay, until, withinPatience } from "../support/waiting.ts";
import { importRecipe } from "./source.ts";
import { collect, test } from "./support.ts";

const { openOutbox } = await importRecipe("recipes", "An outbox");

const KILLS = Number(Deno.env.get("SLUICE_KILLS") ?? 5);
const POINTS = ["anywhere", "added", "COMMIT", "published", "anywhere"];

Deno.test(`recipes: through ${KILLS} kills, an outbox gives each row one message, in order`, async () => {
  using dir = tempDir();
  const random = seeded(KILLS);
  const victim = (...args) => ["run", "-A", "tests/recipes/outbox_victim.ts", dir.path, ...args];
  for (const run of range(KILLS)) {
    const point = POINTS[run % POINTS.length];
    await using child = startDeno(victim(point, `${1 + random.below(10)}`));
    if (point === "anywhere") {
      await until(() => child.output.stdout || child.output.stderr);
      await realDelay(random.below(80));
      child.kill();
    }
    const { signal, stderr } = await withinPatience(child.done);
    assertEquals([signal, stderr], ["SIGKILL", ""]);
  }
  const { code, stderr } = await runDeno(victim("finish"));
  assertEquals([code, stderr], [0, ""]);

  const rows = execute(`${dir.path}/app.db`, "SELECT id FROM orders ORDER BY rowid");
  await using broker = openFile(`${dir.path}/store.db`);
  const messages = collect(broker, "orders", { group: "shipping" });
  await broker.drain();
  assert(rows.length >= KILLS / 2);
  assertEquals(messages, rows.map(({ id }) => id));
});

test("an outbox publishes nothing from a transaction that is open", async ({ open, pass }) => {
  using db = new DatabaseSync(":memory:");
  const broker = await open();
  const got = collect(broker, "t");
  const outbox = openOutbox(db, broker);
  const stop = new AbortController();
  const relay = outbox.relay(stop.signal);
  for (const end of ["ROLLBACK", "COMMIT"]) {
    db.exec("BEGIN");
    outbox.add("t", { end });
    await pass(1000);
    assertEquals(got, []);
    db.exec(end);
  }
  await pass(250);
  assertEquals(got, [{ end: "COMMIT" }]);
  stop.abort();
  await pass(250);
  await relay;
});

test("an outbox keeps what is refused or finds no room, in order", async ({ open, pass }) => {
  using db = new DatabaseSync(":memory:");
  let issues = [{ message: "not yet" }];
  const schema = { "~standard": { validate: () => ({ issues }) } };
  const broker = await open({ topics: { t: { schema, capacity: 1 } } });
  await broker.createGroup("g", "t");
  const outbox = openOutbox(db, broker);
  for (const n of range(3)) outbox.add("t", n);
  const left = () => db.prepare("SELECT json FROM outbox").all().map(({ json }) => json);

  const logged = [];
  const { error } = console;
  using _ = { [Symbol.dispose]: () => console.error = error };
  console.error = ({ name }) => logged.push(name);

  const stop = new AbortController();
  const relay = outbox.relay(stop.signal);
  await pass(100);
  assertEquals(left(), ["0", "1", "2"]);
  issues = undefined;
  await pass(1000);
  stop.abort();
  await pass(250);
  await relay;
  assertEquals([left(), logged], [["1", "2"], ["InvalidPayloadError"]]);
});
