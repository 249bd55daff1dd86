// What a broker without `onEvent` prints when events come in floods.

import { Broker } from "@sluice/broker";
import { assertEquals, assertMatch } from "@std/assert";
import { range } from "./support/data.ts";
import { runScript, runUnderFakeTimers, WATCHDOG } from "./support/process.ts";

const LETTER = /dead-lettered offset \d+/;
const ERROR = /after the ack/;

const SETUP = `
  const broker = new Broker({ deadLetters: { capacity: Infinity } });
  broker.subscribe("letters", ({ deadLetter }) => deadLetter("no"));
  broker.subscribe("errors", ({ ack }) => {
    ack();
    throw new Error("after the ack");
  });
  const flood = (topic, count) => broker.publishAll(topic, Array(count).fill(0));`;

function linesOf({ code, stderr }) {
  const lines = stderr.trimEnd().split("\n");
  assertEquals(code, 0, lines.at(-1));
  return lines;
}

async function printedBy(source) {
  return linesOf(
    await runScript(`import { Broker } from "@sluice/broker"; ${WATCHDOG} ${SETUP} ${source}`),
  );
}

/** Five events, a notice, and how many were left out. */
function assertSummary(lines, event, leftOut) {
  assertEquals(lines.length, 7);
  for (const line of lines) assertMatch(line, /^\[sluice\] /);
  for (const line of lines.slice(0, 5)) assertMatch(line, event);
  assertMatch(lines[6], new RegExp(`\\b${leftOut}\\b`));
}

Deno.test("console: of 50,000 dead letters five are printed, and close counts the rest", async () => {
  const lines = await printedBy(`
    await flood("letters", 50_000);
    await broker.close();`);
  assertSummary(lines, LETTER, 49995);
});

Deno.test("console: of 2,000 errors five are printed, and a drain counts the rest once", async () => {
  const lines = await printedBy(`
    await flood("errors", 2000);
    await broker.drain();
    await new Promise((resolve) => setTimeout(resolve));
    console.error("drained");
    await broker.close();`);
  assertEquals(lines.pop(), "drained");
  assertSummary(lines, ERROR, 1995);
});

Deno.test("console: a flood of one type hides no other, and keeps no script alive", async () => {
  const lines = await printedBy(`
    await flood("letters", 100);
    await new Promise((resolve) => setTimeout(resolve));
    await flood("errors", 3);`);
  const count = (event) => lines.filter((line) => event.test(line)).length;
  assertEquals([count(LETTER), count(ERROR)], [5, 3]);
});

Deno.test("console: after a minute the rest are counted, and events are printed again", async () => {
  const lines = linesOf(
    await runUnderFakeTimers(`
      const { Broker } = await import("@sluice/broker");
      ${SETUP}
      for (const [count, wait] of [[100, 59_000], [23, 2000], [1, 0]]) {
        await flood("letters", count);
        await realDelay(20);
        clock.tick(wait);
      }`),
  );
  assertMatch(lines.pop(), /dead-lettered offset 123\b/);
  assertSummary(lines, LETTER, 118);
});

Deno.test("a listener hears every event of a flood", async () => {
  let heard = 0;
  const broker = new Broker({ onEvent: () => heard++ });
  broker.subscribe("t", ({ deadLetter }) => deadLetter());
  await broker.publishAll("t", range(100));
  await broker.close();
  assertEquals(heard, 100);
});
