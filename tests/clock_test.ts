// A wait is a duration: setting the system's clock makes it neither longer nor shorter.

import { after, Broker, select, trySelect } from "@sluice/broker";
import { sqlite } from "@sluice/broker/sqlite";
import { assert, assertEquals } from "@std/assert";
import { tempDir } from "./support/process.ts";
import { realDelay, turns, withinPatience } from "./support/waiting.ts";

const WAIT_MS = 50;
/** A timer can run a little ahead of the clock. */
const SLACK_MS = 5;
const SHIFTS = { back: -3_600_000, forward: 3_600_000 };

/** Calls `run` with a function that sets the clock. It has to take WAIT_MS from `start()`. */
async function assertWaits(shift, run) {
  const realNow = Date.now;
  let started;
  const start = () => started = performance.now();
  const setClock = () => Date.now = () => realNow() + shift;
  try {
    await withinPatience(run({ start, setClock }));
  } finally {
    Date.now = realNow;
  }
  const waited = performance.now() - started;
  assert(waited >= WAIT_MS - SLACK_MS, `It waited for only ${waited} ms`);
}

async function backOff(broker, { start, setClock }, finish) {
  const failed = Promise.withResolvers();
  const attempts = [];
  broker.subscribe("t", ({ attempt, nack }) => {
    attempts.push(attempt);
    if (attempt > 1) return;
    start();
    nack("why", { delay: WAIT_MS });
    failed.resolve();
  });
  await broker.publish("t", 1);
  await failed.promise;
  await turns(1);
  setClock();
  await finish();
  assertEquals(attempts, [1, 2]);
}

const WAITS = {
  "a backoff during close": (broker, clock) => backOff(broker, clock, () => broker.close()),
  "a backoff during a drain": (broker, clock) => backOff(broker, clock, () => broker.drain()),
  "a backoff that a new member takes over": async (broker, { start, setClock }) => {
    const first = broker.subscribe("t", { group: "g" });
    await broker.publish("t", 1);
    const message = await first.receive();
    start();
    message.nack("why", { delay: WAIT_MS });
    first.unsubscribe();
    setClock();
    const again = await broker.subscribe("t", { group: "g" }).receive();
    assertEquals(again.attempt, 2);
  },
  "the linger of a batch that grows": async (broker, { start, setClock }) => {
    const next = broker.subscribe("t").batches({ size: 10, linger: WAIT_MS }).next();
    start();
    await broker.publish("t", 1);
    await turns(3);
    setClock();
    await broker.publish("t", 2);
    assertEquals((await next).value[0].payload, 1);
  },
};

for (const [direction, shift] of Object.entries(SHIFTS)) {
  for (const [name, wait] of Object.entries(WAITS)) {
    for (const where of ["memory", "sqlite"]) {
      Deno.test(`${where}: a clock set ${direction} does not change ${name}`, async () => {
        using dir = tempDir();
        const path = `${dir.path}/store.db`;
        const engine = where === "sqlite" ? sqlite(path, { sync: "normal" }) : undefined;
        const broker = new Broker({ engine, onEvent() {} });
        try {
          await assertWaits(shift, (clock) => wait(broker, clock));
        } finally {
          await broker.close({ timeout: 0 });
        }
      });
    }
  }

  Deno.test(`a clock set ${direction} does not change the wait for after()`, async () => {
    const stop = new AbortController();
    await assertWaits(shift, ({ start, setClock }) => {
      start();
      const timeout = after(WAIT_MS);
      setClock();
      return select({ timeout }, { signal: stop.signal });
    }).finally(() => stop.abort());
  });

  Deno.test(`a clock set ${direction} does not change whether after() is ready`, async () => {
    await assertWaits(shift, async ({ start, setClock }) => {
      start();
      const cases = { later: after(600_000), soon: after(WAIT_MS) };
      setClock();
      await realDelay(WAIT_MS + SLACK_MS);
      assertEquals(trySelect(cases, { priority: true })?.key, "soon");
    });
  });
}
