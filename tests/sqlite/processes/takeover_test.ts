import { assertEquals } from "@std/assert";
import { DatabaseSync } from "node:sqlite";
import { joinInThread } from "../../brokers/shared_file.ts";
import { record } from "../../conformance/harness.ts";
import { range } from "../../support/data.ts";
import { realDelay, until } from "../../support/waiting.ts";
import { heard, linesOf, sideFiles, startScript, test } from "./support.ts";

/** Each starts a member of "g" with a message in hand, and resolves with the way to end it. */
const HOLDERS = {
  async SIGKILL(path, stack) {
    const child = stack.use(startScript(`
      const member = open(${JSON.stringify(path)}).subscribe("t", { group: "g" });
      await member.receive();
      say("in hand");`));
    await heard(child, "in hand");
    return child.kill;
  },
  async "worker.terminate()"(address, stack) {
    const thread = stack.use(await joinInThread({ address }));
    await thread.subscribe({ group: "g" });
    await thread.receive();
    return thread.lose;
  },
};

for (const [death, startHolder] of Object.entries(HOLDERS)) {
  test(`after ${death} another takes over, and tidies up`, async ({ path, folder, open }) => {
    await using stack = new AsyncDisposableStack();
    const broker = open();
    await broker.createGroup("g", "t");
    await broker.publishAll("t", range(3));
    const own = sideFiles(folder);
    const kill = await startHolder(path, stack);
    const theirs = sideFiles(folder).filter((name) => !own.includes(name));
    assertEquals(theirs.map((name) => name.replace(/\d+$/, "N")), ["store.db-broker-N"]);
    const { seen } = record(broker, "t", { group: "g" });
    await broker.stats();
    assertEquals(seen, []);

    await kill();
    await until(() => seen.length === 3);
    assertEquals(seen, range(3));
    await until(() => !sideFiles(folder).includes(theirs[0]));
    await broker.close();
    assertEquals(sideFiles(folder), []);
  });
}

test("a frozen broker keeps its partition", async ({ path, open }) => {
  const broker = open();
  await broker.createGroup("g", "t");
  await broker.publish("t", 0);
  await using child = startScript(`
    open(${JSON.stringify(path)}).subscribe("t", ({ payload }) => say(payload), { group: "g" });`);
  await heard(child, "0");
  const { seen } = record(broker, "t", { group: "g" });
  await broker.drain();

  // It stops while this process has the write lock, so that it cannot take that lock with it.
  {
    using db = new DatabaseSync(path, { timeout: 30_000 });
    db.exec("BEGIN IMMEDIATE");
    Deno.kill(child.pid, "SIGSTOP");
    await realDelay(20);
  }
  await broker.publishAll("t", [1, 2]);
  await realDelay(1200); // A dead broker would have lost its partition within a second.
  assertEquals(seen, []);

  Deno.kill(child.pid, "SIGCONT");
  await broker.drain();
  await heard(child, "2");
  assertEquals([linesOf(child), seen], [["0", "1", "2"], []]);
});
