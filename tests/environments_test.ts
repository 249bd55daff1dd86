// Sluice under a test runner that takes globals away, or fakes them before anything is imported.

import { assertEquals } from "@std/assert";
import { runScript, runUnderFakeTimers, tempDir, WATCHDOG } from "./support/process.ts";

/** Jest's jsdom environment has none of these. */
const NOT_IN_JSDOM = [
  "TextEncoder",
  "TextDecoder",
  "setImmediate",
  "clearImmediate",
  "MessageChannel",
  "structuredClone",
];

/** Of 1,000 partitions, by the murmur2 of the key's UTF-8, where a lone surrogate is U+FFFD. */
const PARTITIONS = [
  ["", 681],
  ["plain", 911],
  ["é", 271],
  ["日本語", 170],
  ["a😀b", 929],
  ["\0\x7f\x80", 920],
  ["\u07ff\u0800", 735],
  ["\ud7ff\ue000\uffff", 867],
  ["\u{10000}\u{10ffff}", 10],
  ["\ufffd", 695],
  ["\ud800", 695],
  ["\udfff", 695],
  ["\ud83dx", 902],
  ["x\ude00", 784],
  ["\ude00\ud83d", 277],
  ["\ud83d\ud83d\ude00", 819],
  ["€".repeat(256), 411],
  ["€".repeat(257), 133],
  ["é😀\ud800".repeat(500), 699],
];

function runWithout(globals, source) {
  return runScript(
    `${WATCHDOG}
    for (const name of ${JSON.stringify(globals)}) delete globalThis[name];
    // The jsdom of Jest 29 lacks this too.
    if (${globals.length > 0}) delete AbortSignal.prototype.throwIfAborted;
    const { after, Broker, Channel, select } = await import("@sluice/broker");
    ${source}`,
  );
}

function assertPrints({ code, stdout, stderr }, expected) {
  assertEquals([stderr, code], ["", 0]);
  assertEquals(JSON.parse(stdout), expected);
}

for (const [where, globals] of [["with every global", []], ["as in jsdom", NOT_IN_JSDOM]]) {
  Deno.test(`${where}, any key goes to the partition of its UTF-8`, async () => {
    const result = await runWithout(
      globals,
      `await using broker = new Broker({ defaults: { partitions: 1000 } });
      const partitions = [];
      for (const key of ${JSON.stringify(PARTITIONS.map(([key]) => key))}) {
        partitions.push((await broker.publish("t", 0, { key })).partition);
      }
      console.log(JSON.stringify(partitions));`,
    );
    assertPrints(result, PARTITIONS.map(([, partition]) => partition));
  });
}

/** Publishes until a timer has fired, and then prints whether everything arrived. */
const FLOOD = `
  const broker = new Broker({ defaults: { capacity: 8, partitions: 3 } });
  let published = 0;
  let handled = 0;
  let fired = false;
  broker.subscribe("t", () => handled++);
  setTimeout(() => fired = true, 30);
  const giveUp = performance.now() + 10_000;
  while (!fired && performance.now() < giveUp) {
    await broker.publish("t", 0, { key: "é" + published++ });
  }
  const starved = !fired;
  await broker.close();
  console.log(JSON.stringify({ starved, lost: published - handled }));`;

Deno.test("as in jsdom, a flood lets a timer run and the script exits", async () => {
  assertPrints(await runWithout(NOT_IN_JSDOM, FLOOD), { starved: false, lost: 0 });
});

Deno.test("as in jsdom, retries, channels and select work", async () => {
  const result = await runWithout(
    NOT_IN_JSDOM,
    `await using broker = new Broker();
    const channel = new Channel();
    broker.subscribe("t", ({ attempt, nack }) => {
      return attempt === 1 ? nack("why", { delay: 1 }) : channel.send(attempt);
    });
    await broker.publishAll("t", [0]);
    console.log((await select({ channel, late: after(10_000) })).value);`,
  );
  assertPrints(result, 2);
});

Deno.test("as in jsdom, publishAll and close work under timers that were always fake", async () => {
  const result = await runUnderFakeTimers(
    `for (const name of ${JSON.stringify(NOT_IN_JSDOM)}) delete globalThis[name];
    const { Broker } = await import("@sluice/broker");
    const broker = new Broker({ defaults: { capacity: 8 } });
    let handled = 0;
    broker.subscribe("t", () => handled++);
    broker.subscribe("t", { slow: "skip" });
    await broker.publishAll("t", Array(100).fill(0));
    await broker.close();
    console.log(handled);`,
  );
  assertPrints(result, 100);
});

for (const where of ["memory", "sqlite"]) {
  Deno.test(`${where}: it runs under timers that were fake before the import`, async () => {
    using dir = tempDir();
    const path = JSON.stringify(`${dir.path}/store.db`);
    const result = await runUnderFakeTimers(
      `const { Broker } = await import("@sluice/broker");
      const { sqlite } = await import("@sluice/broker/sqlite");
      const engine = ${where === "sqlite" ? `sqlite(${path}, { sync: "normal" })` : "undefined"};
      const broker = new Broker({ engine, defaults: { capacity: 2 } });
      const start = Date.now();
      const seen = [];
      const failed = Promise.withResolvers();
      broker.subscribe("t", ({ payload, attempt, nack }) => {
        seen.push([payload, Date.now() - start]);
        if (payload !== "a" || attempt > 1) return;
        nack("why", { delay: 60_000 });
        failed.resolve();
      }, { group: "g" });
      broker.subscribe("t", () => {}, { slow: "skip" });
      await broker.publish("t", "a");
      await failed.promise;
      await realDelay(5);
      clock.tick(60_000);
      const rest = broker.publishAll("t", ["b", "c", "d"]);
      await broker.drain();
      await rest;
      await broker.close();
      console.log(JSON.stringify(seen));`,
    );
    assertPrints(result, [["a", 0], ...[..."abcd"].map((payload) => [payload, 60_000])]);
  });
}

Deno.test("a flood lets a timer run once the timers of the import are real again", async () => {
  const result = await runUnderFakeTimers(
    `const { Broker } = await import("@sluice/broker");
    clock.uninstall();
    ${FLOOD}`,
  );
  assertPrints(result, { starved: false, lost: 0 });
});
