// Schedules in a real process: what keeps it alive, a clock that jumps, and fake timers.

import { assert, assertEquals } from "@std/assert";
import { runScript, runUnderFakeTimers, tempDir, WATCHDOG } from "./support/process.ts";

/** Makes `open()`. It imports late, so that a script can change the timers first. */
const opener = (path) => `
  const { Broker } = await import("@sluice/broker");
  const { sqlite } = await import("@sluice/broker/sqlite");
  const path = ${JSON.stringify(path)};
  const open = () => new Broker({ engine: path && sqlite(path, { sync: "normal" }) });
  const DAY = 86_400_000;
`;

async function printedBy(running) {
  const { code, stdout, stderr } = await running;
  assertEquals([stderr, code], ["", 0]);
  return stdout.trim().split("\n");
}

const SUBSCRIBE = 'const subscription = broker.subscribe("t", () => {});';
const SCHEDULE = 'await broker.schedule("t", "never", { id: "far", delay: DAY });';
const STARTS = { "before": SCHEDULE + SUBSCRIBE, "after": SUBSCRIBE + SCHEDULE };
const ENDINGS = ["subscription.unsubscribe()", 'broker.unschedule("t", "far")'];

for (const where of ["memory", "sqlite"]) {
  const test = (name, run) =>
    Deno.test(`${where}: ${name}`, async () => {
      using dir = tempDir();
      await run(opener(where === "sqlite" ? `${dir.path}/store.db` : undefined));
    });

  for (const [when, start] of Object.entries(STARTS)) {
    test(`a schedule from ${when} subscribe keeps the process alive while both last`, async (prelude) => {
      for (const ending of ENDINGS) {
        const script = `${WATCHDOG} ${prelude}
          const broker = open();
          await broker.deleteTopic("t");
          await broker.createGroup("no members", "unread");
          await broker.schedule("unread", "never", { delay: DAY });
          broker.subscribe("no schedule", () => {});
          ${start}
          // This runs only if something else keeps the process alive.
          Deno.unrefTimer(setTimeout(async () => {
            await ${ending};
            console.log("alive");
          }, 100));`;
        assertEquals(await printedBy(runScript(script, "-A")), ["alive"]);
      }
    });
  }

  test("a process waits for its last scheduled message, which is not early", async (prelude) => {
    const script = `${WATCHDOG} ${prelude}
      const broker = open();
      broker.subscribe("t", ({ payload: at, timestamp }) => {
        console.log(timestamp >= at && Date.now() >= at);
      });
      for (const delay of [100, 1, 30]) {
        const at = Date.now() + delay;
        await broker.schedule("t", at, { at });
      }`;
    assertEquals(await printedBy(runScript(script, "-A")), ["true", "true", "true"]);
  });

  test("a schedule notices within a minute that the clock has jumped", async (prelude) => {
    const script = `${WATCHDOG}
      // Waits of a second to a minute take a thousandth of their time. Longer ones never end here.
      const { setTimeout: realSetTimeout } = globalThis;
      const realDelay = (ms) => new Promise((resolve) => realSetTimeout(resolve, ms));
      Object.assign(globalThis, {
        setTimeout: (callback, delay) =>
          realSetTimeout(callback, delay >= 1000 && delay <= 60_000 ? delay / 1000 : delay),
      });
      const { now } = Date;
      const setClock = (shift) => Date.now = () => now() + shift;
      ${prelude}
      const broker = open();
      broker.subscribe("t", ({ payload }) => console.log(payload));
      await broker.schedule("t", "tomorrow", { delay: DAY });
      const soon = broker.schedule("t", "soon", { delay: 50 });
      setClock(-DAY);
      await soon;
      await realDelay(150);
      console.log("set back");
      setClock(DAY + 1000);`;
    assertEquals(await printedBy(runScript(script, "-A")), ["set back", "soon", "tomorrow"]);
  });

  test("with fake timers from the start, a scheduled month takes two steps", async (prelude) => {
    const script = `${prelude}
      const broker = open();
      const subscription = broker.subscribe("t");
      const { at } = await broker.schedule("t", 0, { delay: 31 * DAY });
      let steps = 0;
      for (; Date.now() < at && steps < 10; steps++) await clock.nextAsync();
      const { timestamp, ack } = await subscription.receive();
      console.log(steps <= 2, timestamp - at);
      ack();
      await broker.close();
      console.log(clock.countTimers());`;
    assertEquals(await printedBy(runUnderFakeTimers(script)), ["true 0", "0"]);
  });
}

Deno.test("sqlite: a process that only subscribes waits for what an earlier one scheduled", async () => {
  using dir = tempDir();
  const run = (script) =>
    printedBy(runScript(`${WATCHDOG} ${opener(`${dir.path}/store.db`)} ${script}`, "-A"));
  await run('await open().schedule("t", "kept", { delay: 400 });');
  assertEquals(await run('open().subscribe("t", ({ payload }) => console.log(payload));'), [
    "kept",
  ]);
});

Deno.test("sqlite: scheduled messages cost no heap each", async () => {
  using dir = tempDir();
  const script = `${opener(`${dir.path}/store.db`)}
    await using broker = open();
    async function heapAfter(rounds) {
      while (rounds-- > 0) {
        const put = (_, n) => broker.schedule("t", n, { delay: DAY + n });
        await Promise.all(Array.from({ length: 1000 }, put));
      }
      gc();
      return Deno.memoryUsage().heapUsed;
    }
    const before = await heapAfter(5);
    console.log((await heapAfter(20) - before) / 20_000);`;
  const [bytes] = await printedBy(runScript(script, "-A", "--v8-flags=--expose-gc"));
  assert(Number(bytes) < 20, `Each takes ${bytes} bytes`);
});
