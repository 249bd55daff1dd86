import { assert, assertEquals, assertStringIncludes } from "@std/assert";
import { range, seeded } from "../support/data.ts";
import { runDeno, runScript, startDeno } from "../support/process.ts";
import { realDelay, until } from "../support/waiting.ts";
import { execute, open, opener, test } from "./support.ts";

const KILLS = Number(Deno.env.get("SLUICE_KILLS") ?? 5);
const ORDERS = ["partition", "key", "none"];

/** Returns what each process printed. */
async function killRepeatedly(path, order) {
  const random = seeded(KILLS);
  const victim = (run) => ["run", "-A", "tests/sqlite/victim.ts", path, `${run}`, order];
  const outputs = [];
  for (const run of range(KILLS)) {
    await using child = startDeno(victim(run));
    // Some die as they start or recover, and the rest at work.
    if (run % 5 !== 4) await until(() => child.output.stdout.includes("put"));
    await realDelay(random.below(80));
    outputs.push(await child.kill());
  }
  return [...outputs, await runDeno(victim("last"))];
}

for (const order of ORDERS) {
  test(`order ${order}: ${KILLS} kills lose no publish that resolved, and keep order`, async (path) => {
    const published = [];
    /** By partition and offset. */
    const delivered = new Map();
    /** By partition or key, the offsets in the order that they first came. */
    const lanes = new Map();
    for (const { stdout, stderr } of await killRepeatedly(path, order)) {
      assertEquals(stderr, "");
      const previous = new Map();
      for (const line of stdout.split("\n").slice(0, -1)) {
        const [fact, partition, offset, key, payload] = line.split(" ");
        const place = `${partition} ${offset}`;
        if (fact === "put") {
          published.push([place, payload]);
          continue;
        }
        const name = { partition, key, none: place }[order];
        const lane = lanes.get(name) ?? lanes.set(name, []).get(name);
        if (!delivered.has(place)) {
          assert(+offset > (lane.at(-1) ?? -1), `${place} came after ${lane.at(-1)}`);
          lane.push(+offset);
          delivered.set(place, payload);
        }
        const index = lane.lastIndexOf(+offset);
        assertEquals(index, (previous.get(name) ?? index - 1) + 1, "Repeats come in order");
        assertEquals(delivered.get(place), payload, "An offset keeps its message");
        previous.set(name, index);
      }
    }
    assert(published.length >= KILLS * 4);
    for (const [place, payload] of published) assertEquals(delivered.get(place), payload);
    const [{ stored }] = execute(path, "SELECT sum(frontier) AS stored FROM positions");
    assertEquals([delivered.size, execute(path, "SELECT * FROM unsettled")], [stored, []]);
  });
}

async function fill(path, order, count, options = {}) {
  await using broker = open(path, options);
  await broker.createGroup("g", "t", { order });
  await broker.publishAll("t", range(count), { key: String });
}

/** Restarts a worker until it lives to the end. Returns the crashes, and the letters. */
async function restartUntilDone(path, worker, preamble = "") {
  // An import of its own, so that it runs before the package is loaded.
  const script = `import "data:text/javascript,${encodeURIComponent(preamble)}";
    ${opener(path)}
    const die = () => Deno.kill(Deno.pid, "SIGKILL");
    const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
    ${worker}`;
  let crashes = 0;
  while ((await runScript(script, "-A")).signal) assert(++crashes < 12, "It never ends");
  await using broker = open(path);
  assertEquals((await broker.stats()).topics[0].subscriptions[0].lag, 0);
  const letters = await broker.deadLetters.list();
  for (const { error } of letters) assertStringIncludes(error.message, "The process ended");
  return [crashes, letters.map(({ message, attempts }) => [message.payload, attempts])];
}

for (const order of ORDERS) {
  const options = (maxAttempts) => JSON.stringify({ group: "g", order, retry: { maxAttempts } });

  test(`order ${order}: a message that kills its process ends as a dead letter`, async (path) => {
    await fill(path, order, 1500);
    const worker = `broker.subscribe("t", (m) => m.payload === 1200 && die(), ${options(2)});`;
    // The first crash is what makes it a suspect, and is not counted.
    assertEquals(await restartUntilDone(path, worker), [3, [[1200, 2]]]);
  });

  test(`order ${order}: the 15 beside a killer spend no attempt`, async (path) => {
    await fill(path, order, 60, { defaults: { partitions: order === "partition" ? 16 : 1 } });
    const worker = `broker.subscribe("t", async ({ payload }) => {
      await sleep(2);
      if (payload === 7 || payload === 40) die();
      await sleep(4);
    }, ${options(1)});`;
    const [, letters] = await restartUntilDone(path, worker);
    assertEquals(letters.sort(), [[40, 1], [7, 1]]);
  });
}

test("a message that is done is not blamed for the killer after it", async (store) => {
  // The first crash leaves only a few suspect, and one of these is the first past those.
  for (const killer of [6, 7, 8]) {
    const path = `${store}.${killer}`;
    await fill(path, "partition", 30);
    const options = '{ group: "g", retry: { maxAttempts: 1 } }';
    const first = `broker.subscribe("t", () => Deno.kill(Deno.pid, "SIGKILL"), ${options});`;
    await runScript(opener(path) + first, "-A");
    const worker = `broker.subscribe("t", (m) => m.payload === ${killer} && die(), ${options});`;
    assertEquals((await restartUntilDone(path, worker))[1], [[killer, 1]]);
  }
});

test("a killer is found though the file is opened cleanly between its crashes", async (path) => {
  await fill(path, "partition", 3);
  const worker = `await broker.close();
    await using second = new Broker({ engine: sqlite(${JSON.stringify(path)}) });
    second.subscribe("t", (m) => m.payload === 1 && die(), { group: "g", retry: { maxAttempts: 1 } });`;
  assertEquals(await restartUntilDone(path, worker), [2, [[1, 1]]]);
});

/** Shortens the time limits of solo runs, and the jobs with them. */
const fastClock = (factor) =>
  `const real = setTimeout;
  globalThis.setTimeout = (callback, ms) => real(callback, ms / ${factor});`;

for (
  const [name, [first, second], crashes] of [
    ["a slow killer before a slower job", ["await sleep(6000), die()", "await sleep(9000)"], 5],
    ["a quick killer after a long job", ["await sleep(20_000)", "await sleep(100), die()"], 4],
  ]
) {
  test(`of ${name}, only the killer is blamed`, async (path) => {
    await fill(path, "none", 2);
    const worker = `broker.subscribe("t", async ({ payload }) => {
      if (payload === 0) ${first};
      else ${second};
    }, { group: "g", order: "none", retry: { maxAttempts: 1 } });`;
    const killer = first.includes("die") ? 0 : 1;
    assertEquals(await restartUntilDone(path, worker, fastClock(50)), [crashes, [[killer, 1]]]);
  });
}

test("blame for a slow killer does not drift to its neighbour in later crashes", async (path) => {
  await fill(path, "none", 2);
  const worker = `broker.subscribe("t", async ({ payload }) => {
    await sleep(1500 + 2500 * payload);
    if (payload === 0) die();
  }, { group: "g", order: "none" });`;
  assertEquals(await restartUntilDone(path, worker, fastClock(20)), [8, [[0, 5]]]);
});

test("a killer that outlasts every solo run still ends as a dead letter", async (path) => {
  await fill(path, "none", 2);
  const worker = `broker.subscribe("t", async ({ payload }) => {
    await sleep(300_000 * (payload + 1));
    if (payload === 0) die();
  }, { group: "g", order: "none", retry: { maxAttempts: 1 } });`;
  const [crashes, letters] = await restartUntilDone(path, worker, fastClock(2000));
  assertEquals([crashes, letters[0]], [6, [0, 1]]);
});

test("a killer is found behind retries that are due at every start", async (path) => {
  await fill(path, "none", 41);
  const worker = `await sleep(200);
    broker.subscribe("t", async ({ payload, nack }) => {
      await new Promise(setImmediate);
      if (payload === 40) die();
      if ((await broker.deadLetters.list()).length > 0) return;
      nack("later", { delay: 200, countAttempt: false });
    }, { group: "g", order: "none", concurrency: 1, retry: { maxAttempts: 1 } });`;
  assertEquals((await restartUntilDone(path, worker))[1], [[40, 1]]);
});

test("a killer in a batch is found, and the rest of the batch is not blamed", async (path) => {
  await fill(path, "partition", 30);
  const worker = `const options = { group: "g", until: "end", retry: { maxAttempts: 1 } };
    for await (const batch of broker.subscribe("t", options).batches({ size: 10 })) {
      if (batch.some(({ payload }) => payload === 14)) die();
    }`;
  assertEquals(await restartUntilDone(path, worker), [3, [[14, 1]]]);
});

test("a suspect that waits for another message holds it up only for its solo run", async (path) => {
  await fill(path, "none", 2);
  const worker = (then) =>
    `${opener(path)}
    const both = Promise.withResolvers();
    broker.subscribe("t", async ({ payload, attempt }) => {
      if (payload === 1) both.resolve();
      await both.promise;
      ${then};
    }, { group: "g", order: "none" });`;
  for (const _ of range(2)) await runScript(worker('Deno.kill(Deno.pid, "SIGKILL")'), "-A");
  assertEquals((await runScript(worker("console.log(attempt)"), "-A")).stdout, "1\n1\n");
});

test("solo runs do not hold up a group that has no suspects", async (path) => {
  await fill(path, "none", 8);
  const worker = (then) =>
    `${opener(path)}
    let started = 0;
    broker.subscribe("t", () => (started++, new Promise(() => {})), { group: "g", order: "none" });
    ${then};`;
  const kill = 'setTimeout(() => Deno.kill(Deno.pid, "SIGKILL"), 20)';
  for (const _ of range(2)) await runScript(worker(kill), "-A");
  const other = `const other = broker.subscribe("u", { group: "h" });
    await broker.publish("u", 1);
    console.log((await other.receive()).payload, started);
    await broker.close({ timeout: 0 })`;
  assertEquals((await runScript(worker(other), "-A")).stdout, "1 1\n");
});

test("after a crash, only a few of a large backlog are noted before delivery", async (path) => {
  await fill(path, "partition", 16_000, { defaults: { partitions: 16 } });
  const worker = `broker.subscribe("t", () => Deno.kill(Deno.pid, "SIGKILL"), { group: "g" });`;
  await runScript(opener(path) + worker, "-A");
  const [{ suspect }] = execute(path, "SELECT sum(reach) AS suspect FROM positions");
  assert(suspect > 0 && suspect < 160, `${suspect}`);
});

test("a crash repeats only what was settled since the last commit", async (path) => {
  await fill(path, "none", 1000);
  const script = `${opener(path)}
    broker.subscribe("t", async ({ payload }) => {
      if (payload === 0) throw new Error("down");
      if (payload < 999) return;
      await new Promise((resolve) => setImmediate(() => setImmediate(resolve)));
      Deno.kill(Deno.pid, "SIGKILL");
    }, { group: "g", order: "none", retry: { minTimeout: 3_600_000 } });`;
  assertEquals((await runScript(script, "-A")).signal, "SIGKILL");
  const broker = open(path);
  const seen = [];
  broker.subscribe("t", (m) => seen.push([m.payload, m.attempt]), { group: "g", order: "none" });
  await until(() => seen.length > 0);
  await broker.close({ drain: false });
  assertEquals(seen, [[999, 1]]);
});
