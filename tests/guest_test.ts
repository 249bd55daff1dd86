// Sluice as a guest in a process: it lets timers run, lets go of memory, and lets the process exit.

import { after, Broker, Channel, select } from "@sluice/broker";
import { assert, assertEquals, assertMatch } from "@std/assert";
import { range, watchedSignal } from "./support/data.ts";
import { runScript, WATCHDOG } from "./support/process.ts";
import { never, turn, until } from "./support/waiting.ts";

const quiet = { onEvent() {} };
const FLOODS = {
  "a publisher and a loop": async (broker, going) => {
    (async () => {
      for await (const _ of broker.subscribe("t"));
    })();
    while (going()) await broker.publish("t", 0);
  },
  "an endless publishAll and a handler": (broker, going) => {
    broker.subscribe("t", () => {});
    return broker.publishAll("t", {
      [Symbol.iterator]: () => ({ next: () => ({ done: !going() }) }),
    });
  },
  "a handler that feeds itself": async (broker, going) => {
    broker.subscribe("t", () => going() && broker.publish("t", 0), { order: "key" });
    await broker.publish("t", 0);
  },
  "retries without a delay": async (broker, going) => {
    const retry = { minTimeout: 0, maxAttempts: Infinity };
    broker.subscribe("t", ({ nack }) => going() && nack(), { retry });
    await broker.publish("t", 0);
  },
  "nacks in a loop of receives": async (broker, going) => {
    const subscription = broker.subscribe("t", { retry: { minTimeout: 0, maxAttempts: Infinity } });
    await broker.publish("t", 0);
    while (going()) (await subscription.receive()).nack();
  },
  "refused publishes": async (broker, going) => {
    broker.subscribe("t");
    while (going()) await broker.publish("t", 0, { wait: false }).catch(() => {});
  },
  "redrives that fail again": async (broker, going) => {
    broker.subscribe("t", ({ deadLetter }) => deadLetter());
    await broker.publish("t", 0);
    while (going()) await broker.drain().then(() => broker.deadLetters.redrive());
  },
};

/** How long a flood may go on past a timer that is due. */
const MAX_BUSY_MS = 50;

for (const [name, flood] of Object.entries(FLOODS)) {
  Deno.test(`a timer gets through ${name}`, async () => {
    const broker = new Broker({ ...quiet, defaults: { capacity: 8 } });
    let fired = false;
    const timer = new Promise((resolve) => setTimeout(() => resolve(fired = true), 10));
    const due = performance.now() + 10;
    // Only the milliseconds in which the flood ran count, so a loaded machine adds none.
    const busy = new Set();
    await flood(broker, () => {
      const now = performance.now();
      if (!fired && now > due) busy.add(Math.floor(now));
      return !fired && busy.size < MAX_BUSY_MS;
    });
    await broker.close();
    await timer;
    assert(busy.size < MAX_BUSY_MS, "The flood had to stop before the timer could fire");
  });
}

const READERS = {
  "a handler": (broker, work) => broker.subscribe("t", work),
  "a loop": async (broker, work) => {
    for await (const message of broker.subscribe("t")) work(message);
  },
};

for (const [name, read] of Object.entries(READERS)) {
  Deno.test(`a timer waits for at most eight slow messages of ${name}`, async () => {
    await using broker = new Broker({ defaults: { capacity: Infinity } });
    let sinceTimer = 0;
    let most = 0;
    read(broker, ({ payload: slow }) => {
      if (!slow) return;
      most = Math.max(most, ++sinceTimer);
      const end = performance.now() + 6;
      while (performance.now() < end);
    });
    const timer = setInterval(() => sinceTimer = 0, 1);
    // The slow ones follow runs of cheap ones, of several lengths.
    for (const cheap of range(6, 4000)) {
      await broker.publishAll("t", range(cheap + 12).map((n) => n >= cheap));
    }
    await broker.drain();
    clearInterval(timer);
    assert(most > 0 && most <= 8, `The timer waited for ${most} slow messages`);
  });
}

async function collected(refs) {
  await turn();
  gc();
  return refs.filter((ref) => ref.deref() === undefined).length;
}

Deno.test("settled payloads can be collected, however they were read", async () => {
  await using broker = new Broker(quiet);
  broker.subscribe("t", () => {});
  broker.subscribe("t", () => {}, { order: "key", group: "g" });
  const retry = { minTimeout: 0 };
  broker.subscribe("t", ({ attempt, nack }) => attempt === 1 && nack(), { retry });
  const subscription = broker.subscribe("t");
  const refs = await Promise.all(
    range(100).map(async (n) => {
      const payload = { n };
      await broker.publish("t", payload, { key: `${n % 7}` });
      return new WeakRef(payload);
    }),
  );
  for (const _ of refs) await subscription.receive().then(({ ack }) => ack());
  await broker.drain();
  // The compiler's threads can hold on to an object for a moment.
  await until(async () => await collected(refs) === 100);
});

Deno.test("a loop that has ended does not keep the message that it waited for", async () => {
  await using broker = new Broker(quiet);
  const loop = broker.subscribe("t")[Symbol.asyncIterator]();
  const read = loop.next().then(({ value }) => new WeakRef(value));
  await broker.publish("t", 0);
  const ref = await read;
  await loop.return();
  await until(async () => await collected([ref]) === 1);
  assertEquals((await loop.next()).done, true);
});

Deno.test("subscriptions that come and go beside a quiet one fit in a small heap", async () => {
  const { code, stdout } = await runScript(
    `import { Broker } from "@sluice/broker";
    const broker = new Broker();
    const quiet = broker.subscribe("t");
    await broker.publish("t", "kept");
    for (let n = 0; n < 50_000; n++) await broker.subscribe("t")[Symbol.asyncDispose]();
    console.log((await quiet.receive()).payload);`,
    "--v8-flags=--max-old-space-size=16",
  );
  assertEquals([code, stdout], [0, "kept\n"]);
});

Deno.test("a million messages and selects fit in a small heap", async () => {
  const { code, stdout } = await runScript(
    `import { Broker, Channel, select } from "@sluice/broker";
    const broker = new Broker();
    const [busy, silent, pending] = [broker.subscribe("t"), new Channel(), new Promise(() => {})];
    await broker.publishAll("t", [0, 0, 0, 0, 0]);
    let sum = 0;
    for (let n = 0; n < 1e6; n++) {
      await broker.publish("t", 1, { key: "k" + n });
      const picked = n % 10 ? undefined : await select({ busy, silent, pending });
      sum += (picked?.value ?? await busy.receive()).payload;
    }
    console.log(sum);`,
    "--v8-flags=--max-old-space-size=16",
  );
  assertEquals([code, stdout], [0, "999995\n"]);
});

Deno.test("10,000 waits on one signal leave no listener, however they end", async () => {
  const { signal, listeners } = watchedSignal();
  const broker = new Broker({ ...quiet, defaults: { capacity: 1 } });
  const channel = new Channel();
  broker.subscribe("t", () => {}, { signal });
  broker.subscribe("stuck", never, { signal });
  const waits = range(2000).flatMap(() => [
    broker.publish("t", 0, { signal }),
    broker.publishAll("stuck", [0], { signal }),
    broker.subscribe("idle", { signal }).receive({ signal }),
    select({ channel, timeout: after(1) }, { signal }),
    broker.drain({ signal }),
  ]);
  const settled = Promise.allSettled(waits);
  await waits.at(-5);
  await broker.close({ timeout: 0 });
  await settled;
  assertEquals(listeners.size, 0);
});

Deno.test("a script exits by itself after close, whatever timers were pending", async () => {
  const { code, stdout, stderr } = await runScript(
    `import { Broker } from "@sluice/broker";
    const broker = new Broker();
    const slow = { retry: { minTimeout: 1e7, maxTimeout: 1e7 }, ackTimeout: 1e7 };
    broker.subscribe("t", () => Promise.reject("no"), { ...slow, name: "failing" });
    const reader = broker.subscribe("t", slow);
    await broker.publish("t", 1);
    const message = await reader.receive();
    await broker.close({ timeout: 10 });
    console.log(message.nack());`,
  );
  assertEquals([code, stdout], [0, "true\n"]);
  assertEquals(stderr, '[sluice] Abandoned 1 unsettled message(s) of "failing"\n');
});

Deno.test("a script that never closes its broker exits once it is idle", async () => {
  const { code, stdout, stderr } = await runScript(
    `import { Broker } from "@sluice/broker";
    const broker = new Broker({ defaults: { capacity: 1, retention: { age: 1e7 } } });
    broker.subscribe("t", ({ payload }) => console.log(payload), { ackTimeout: 1e7 });
    broker.subscribe("t", ({ deadLetter }) => deadLetter("%c\\n"), { until: "end", from: 0 });
    broker.subscribe("%s", ({ deadLetter }) => deadLetter("%c\\n"));
    await broker.publishAll("t", [1, 2]);
    await broker.publish("%s", 3);`,
  );
  assertEquals([code, stdout], [0, "1\n2\n"]);
  assertMatch(stderr, /^\[sluice\] "%s#3" dead-lettered offset 0 of "%s" .*: "%c\\n"\n$/);
});

const SECOND_STALLS = {
  "on another topic": `broker.publishAll("b", [1, 2]);`,
  "of a drain": `subscription.drain();`,
};

for (const [name, stall] of Object.entries(SECOND_STALLS)) {
  Deno.test(`a script exits although a second stall ${name} goes unreported`, async () => {
    const { code, stderr } = await runScript(
      `import { Broker } from "@sluice/broker";
      ${WATCHDOG}
      const broker = new Broker({ stallTimeout: 20, defaults: { capacity: 1 } });
      const subscription = broker.subscribe(["a", "b"], { name: "s" });
      broker.publishAll("a", [1, 2]);
      ${stall}`,
    );
    assertMatch(stderr, /^\[sluice\] .* stuck for 20 ms .* behind "s" .*\n$/);
    assertEquals(code, 0);
  });
}
