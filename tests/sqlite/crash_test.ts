import { Broker } from "@sluice/broker";
import { sqlite } from "@sluice/broker/sqlite";
import { assert, assertEquals, assertStringIncludes } from "@std/assert";
import { range, seeded } from "../support/data.ts";
import { runDeno, runScript, startDeno, tempDir } from "../support/process.ts";
import { realDelay, until } from "../support/waiting.ts";

const KILLS = Number(Deno.env.get("SLUICE_KILLS") ?? 6);

Deno.test(`sqlite: ${KILLS} kills lose no publish that resolved, and keep order`, async () => {
  using dir = tempDir();
  const random = seeded(KILLS);
  const victim = (run) => ["run", "-A", "tests/sqlite/victim.ts", `${dir.path}/store.db`, `${run}`];
  const outputs = [];
  for (const run of range(KILLS)) {
    await using child = startDeno(victim(run));
    // Some die as they start or recover, and the rest at work.
    if (run % 5 !== 4) await until(() => child.output.stdout.includes("put"));
    await realDelay(random.below(80));
    outputs.push(await child.kill());
  }
  outputs.push(await runDeno(victim("last")));

  const [published, delivered] = [[], [[], []]];
  for (const { stdout, stderr } of outputs) {
    assertEquals(stderr, "");
    const previous = [];
    for (const [, fact, partition, text, payload] of stdout.matchAll(/(\w+) (\d) (\d+) (.+)\n/g)) {
      const [offset, log] = [Number(text), delivered[partition]];
      if (fact === "put") published.push([log, offset, payload]);
      else {
        assert(offset <= log.length, `Offset ${offset} came before ${log.length}`);
        assertEquals(offset, (previous[partition] ?? offset - 1) + 1, "Repeats come in order");
        assertEquals(log[offset] ??= payload, payload, "An offset keeps its message");
        previous[partition] = offset;
      }
    }
  }
  assert(published.length >= KILLS * 4);
  for (const [log, offset, payload] of published) assertEquals(log[offset], payload);
});

for (const order of ["partition", "key"]) {
  Deno.test(`sqlite: a message that kills its process ends as a dead letter, by ${order}`, async () => {
    using dir = tempDir();
    const path = `${dir.path}/store.db`;
    const options = { group: "g", order, retry: { maxAttempts: 2 } };
    {
      await using broker = new Broker({ engine: sqlite(path) });
      broker.subscribe("t", options).unsubscribe();
      await broker.publishAll("t", range(1500), { key: (n) => `${n % 3}` });
    }
    const script = `import { Broker } from "@sluice/broker";
      import { sqlite } from "@sluice/broker/sqlite";
      await using broker = new Broker({ engine: sqlite(${
      JSON.stringify(path)
    }, { sync: "normal" }) });
      const handler = ({ payload }) => payload === 1200 && Deno.kill(Deno.pid, "SIGKILL");
      broker.subscribe("t", handler, ${JSON.stringify(options)});`;
    const ends = [];
    for (const _ of range(4)) ends.push((await runScript(script, "-A")).signal);
    // The first crash is what makes it a suspect, and is not counted.
    assertEquals(ends, ["SIGKILL", "SIGKILL", "SIGKILL", null]);

    await using broker = new Broker({ engine: sqlite(path) });
    const letters = await broker.deadLetters.list();
    assertEquals(letters.map(({ message, attempts }) => [message.payload, attempts]), [[1200, 2]]);
    assertStringIncludes(letters[0].error.message, "The process ended");
    assertEquals((await broker.stats()).topics[0].subscriptions[0].lag, 0);
  });
}
