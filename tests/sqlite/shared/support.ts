import { DatabaseSync } from "node:sqlite";
import { Broker } from "@sluice/broker";
import { sqlite } from "@sluice/broker/sqlite";
import { assertEquals } from "@std/assert";
import { tempDir } from "../../support/process.ts";
import { withinPatience } from "../../support/waiting.ts";

/** A test of brokers in this process, on one file. It must leave no error event untaken. */
export function test(name, run) {
  Deno.test(`shared sqlite: ${name}`, async () => {
    using dir = tempDir();
    const path = `${dir.path}/store.db`;
    const [brokers, events] = [[], []];
    let other;
    const connection = () => other ??= new DatabaseSync(path, { timeout: 30_000 });
    const t = {
      path,
      folder: dir.path,
      open(options = {}, file = path) {
        const engine = sqlite(file, { shared: true, sync: "normal" });
        brokers.push(new Broker({ engine, onEvent: (event) => events.push(event), ...options }));
        return brokers.at(-1);
      },
      /** Takes the events of one type. */
      events: (type) =>
        events.filter((event) => event.type === type)
          .map((event) => events.splice(events.indexOf(event), 1)[0].description),
      /** Reads the live file, as another program would. */
      count: (rows) => connection().prepare(`SELECT count(*) AS n FROM ${rows}`).get().n,
      /** Changes with each commit of a broker. */
      version: () => connection().prepare("PRAGMA data_version").get().data_version,
      /** Has commits fail at that statement, such as "INSERT ON messages", until disposed. */
      fail(statement) {
        connection().exec(
          `CREATE TRIGGER f BEFORE ${statement} BEGIN SELECT raise(FAIL, 'fault'); END`,
        );
        return { [Symbol.dispose]: () => other.exec("DROP TRIGGER f") };
      },
      /** Keeps the write lock, as another program would, until disposed. */
      lock() {
        connection().exec("BEGIN IMMEDIATE");
        return { [Symbol.dispose]: () => other.exec("ROLLBACK") };
      },
    };
    try {
      await withinPatience(run(t));
    } finally {
      other?.close();
      for (const broker of brokers) await broker.close({ timeout: 0 });
    }
    assertEquals(t.events("error"), []);
  });
}
