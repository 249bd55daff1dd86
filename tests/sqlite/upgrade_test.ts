// Files of format 1, as its release wrote them: one after a clean stop, and one after a SIGKILL.

import { assert, assertEquals } from "@std/assert";
import { payloads, take } from "../conformance/harness.ts";
import { range } from "../support/data.ts";
import { readAll } from "../support/fixtures.ts";
import { runScript } from "../support/process.ts";
import { execute, IMPORTS, LIMIT, NOT_LINUX, open, test } from "./support.ts";

const FIXTURES = {
  async "format_1.db"(broker) {
    const history = await readAll(broker, "orders", { from: "earliest" });
    assertEquals(payloads(history), range(5).map((id) => ({ id, at: new Date(id), total: 10n })));
    assertEquals([history[0].key, history[0].headers], ["a\0b", { source: "web" }]);
    const [{ message, error, attempts, subscription }] = await broker.deadLetters.list();
    assertEquals(
      [message.id, message.payload.id, error.name, error.message, attempts, subscription],
      [history[1].id, 1, "RangeError", "no stock", 1, "billing"],
    );
    const backlog = await take(broker.subscribe("orders", { group: "billing" }), 3);
    assertEquals(backlog.map(({ offset, attempt }) => [offset, attempt]), [[2, 2], [3, 1], [4, 1]]);
    assertEquals((await broker.publish("orders", null)).offset, 5);
  },

  // All that it holds is in its WAL.
  async "format_1_killed.db"(broker) {
    const history = await readAll(broker, "orders", { from: "earliest" });
    assertEquals(
      history.map(({ payload, partition, headers }) => [payload.id, partition, headers]).sort(),
      range(6).map((id) => [id, id % 2, { source: "web" }]),
    );
    assertEquals((await readAll(broker, { match: ">" }, { group: "audit" })).length, 11);
    const [{ message, error }] = await broker.deadLetters.list();
    assertEquals([message.payload, error.name, error.message], ["dead", "RangeError", "no stock"]);
    // Format 1 has only the oldest unsettled offset, so what was settled after that comes again.
    const jobs = await readAll(broker, "jobs", { group: "workers", order: "key" });
    assertEquals(
      jobs.map(({ payload, attempt }) => [payload, attempt]),
      [["failed", 2], ["in hand", 1], ["done too", 1]],
    );
    assertEquals((await broker.publish("jobs", null)).offset, 5);
  },
};

function copy(fixture, path) {
  Deno.copyFileSync(new URL(fixture, import.meta.url), path);
  if (!fixture.includes("killed")) return;
  Deno.copyFileSync(new URL(`${fixture}-wal`, import.meta.url), `${path}-wal`);
}

const schemaOf = (path) =>
  execute(path, "SELECT name, sql FROM sqlite_schema ORDER BY name")
    .map(({ name, sql }) => [name, sql?.replace(/\s+/g, " ")]);

for (const [fixture, checkWhole] of Object.entries(FIXTURES)) {
  test(`${fixture} opens whole, and gets the tables of a new file`, async (path) => {
    copy(fixture, path);
    {
      await using broker = open(path);
      await checkWhole(broker);
    }
    await open(`${path}.new`).close();
    assertEquals(schemaOf(path), schemaOf(`${path}.new`));
  });

  test(`${fixture} opens whole after a kill in the middle of its upgrade`, async (store) => {
    const walSize = (path) => Deno.statSync(`${path}-wal`).size;
    const before = fixture.includes("killed") ? (copy(fixture, store), walSize(store)) : 0;
    const formats = [];
    // The system kills the process at the write that would take the WAL past the limit.
    for (const bytes of [3000, 30_000, 90_000, 1_000_000]) {
      const path = `${store}.${bytes}`;
      copy(fixture, path);
      const script = `${IMPORTS} ${LIMIT} limit(${before + bytes});
        new Broker({ engine: sqlite(${JSON.stringify(path)}) });
        Deno.kill(Deno.pid, "SIGKILL");`;
      assert((await runScript(script, "-A")).signal && walSize(path) > before);
      for (const end of ["", "-wal"]) Deno.copyFileSync(path + end, `${path}.look${end}`);
      formats.push(execute(`${path}.look`, "PRAGMA user_version")[0].user_version);
      await using broker = open(path);
      await checkWhole(broker);
    }
    assertEquals(formats, [1, 1, 1, 2]);
  }, NOT_LINUX);
}
