import { assertEquals } from "@std/assert";
import { DatabaseSync } from "node:sqlite";
import { joinInThread } from "../../brokers/shared_file.ts";
import { payloads, record, take } from "../../conformance/harness.ts";
import { range } from "../../support/data.ts";
import { realDelay, turns, until } from "../../support/waiting.ts";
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
    const { seen, subscription } = record(broker, "t", { group: "g" });
    await subscription.ready, await turns(5);
    assertEquals(seen, []);

    await kill();
    await until(() => seen.length === 3);
    assertEquals(seen, range(3));
    await until(() => !sideFiles(folder).includes(theirs[0]));
    await broker.close();
    assertEquals(sideFiles(folder), []);
  });
}

/** It stops while this process has the write lock, so that it cannot take that lock with it. */
async function freeze({ pid }, path) {
  using db = new DatabaseSync(path, { timeout: 30_000 });
  db.exec("BEGIN IMMEDIATE");
  Deno.kill(pid, "SIGSTOP");
  await realDelay(20);
}

test("a partition that a frozen broker fails to claim goes to another", async ({ path, open }) => {
  const broker = open({ defaults: { partitions: 2 } });
  const member = broker.subscribe("t", { group: "g", ack: "manual" });
  await broker.publishAll("t", range(2));
  const inHand = [await member.receive(), await member.receive()];
  await using child = startScript(`
    await open(${JSON.stringify(path)}).subscribe("t", () => {}, { group: "g" }).ready;
    say("joined");`);
  await heard(child, "joined");
  await freeze(child, path);
  for (const message of inHand) message.ack();
  await broker.createTopic("t"); // It commits the acks, and with them gives up a partition.
  await broker.publishAll("t", [2, 3]);
  assertEquals(payloads(await take(member, 2)).sort(), [2, 3]);
});

test("a worker that starts beside a frozen one gets what that has not claimed", async ({ path, open }) => {
  const first = open();
  record(first, "t", { group: "g" });
  await first.publish("t", 0), await first.drain();
  await using child = startScript(`
    await open(${JSON.stringify(path)}).subscribe("t", () => {}, { group: "g" }).ready;
    say("joined");`);
  await heard(child, "joined");
  await freeze(child, path);
  await first.close();
  const next = open();
  const member = next.subscribe("t", { group: "g" });
  await next.publish("t", 1);
  assertEquals(payloads(await take(member, 1)), [1]);
});

test("a frozen broker keeps its partition", async ({ path, open }) => {
  const broker = open();
  await broker.createGroup("g", "t");
  await broker.publish("t", 0);
  await using child = startScript(`
    open(${JSON.stringify(path)}).subscribe("t", ({ payload }) => say(payload), { group: "g" });`);
  await heard(child, "0");
  const { seen } = record(broker, "t", { group: "g" });
  await broker.drain();

  await freeze(child, path);
  await broker.publishAll("t", [1, 2]);
  await realDelay(1200); // A dead broker would have lost its partition within a second.
  assertEquals(seen, []);

  Deno.kill(child.pid, "SIGCONT");
  await broker.drain();
  await heard(child, "2");
  assertEquals([linesOf(child), seen], [["0", "1", "2"], []]);
});
