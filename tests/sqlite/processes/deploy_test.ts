import { assertEquals } from "@std/assert";
import { range } from "../../support/data.ts";
import { startDeno } from "../../support/process.ts";
import { realDelay, until } from "../../support/waiting.ts";
import { heard, sideFiles, test } from "./support.ts";

const KEYS = [..."abcdefgh"];

/** Each key is a client that sends its numbers in order, to the `ports` in turn. */
function startLoad(ports) {
  const load = { ports, sent: {}, failures: [] };
  const underWay = new Set();
  let running = true;
  async function post(key, number) {
    const url = `http://127.0.0.1:${load.ports[number % load.ports.length]}/`;
    const response = await fetch(url, { method: "POST", body: JSON.stringify({ key, number }) });
    assertEquals(await response.text(), "stored");
  }
  const clients = KEYS.map(async (key) => {
    for (load.sent[key] = 0; running; await realDelay(10)) {
      const request = post(key, load.sent[key]++).catch((error) => load.failures.push(error));
      underWay.add(request);
      await request;
      underWay.delete(request);
    }
  });
  return Object.assign(load, {
    answered: () => Promise.all(underWay),
    [Symbol.asyncDispose]: () => (running = false, Promise.all(clients)),
  });
}

async function stop(release) {
  const { code, stderr } = await release.kill("SIGTERM");
  assertEquals([code, stderr], [0, ""]);
}

test("an overlapping deploy fails, loses and repeats nothing", async ({ path, folder }) => {
  const log = `${folder}/handled.log`;
  Deno.writeTextFileSync(log, "");
  const handled = () =>
    Deno.readTextFileSync(log).split("\n").slice(0, -1).map((line) => line.split(" "));
  const handlesMore = (name) => {
    const count = () => handled().filter(([by]) => by === name).length;
    const before = count();
    return until(() => count() >= before + 30);
  };
  const start = (name) =>
    startDeno(["run", "-A", "tests/sqlite/processes/release.ts", path, log, name]);

  await using old = start("old");
  await using load = startLoad([await heard(old, "port ")]);
  await handlesMore("old");

  await using next = start("new");
  load.ports.push(await heard(next, "port "));
  await Promise.all([handlesMore("old"), handlesMore("new")]);

  // As a load balancer does, it sends the old release nothing more before that is stopped.
  load.ports.shift();
  await load.answered();
  await stop(old);
  await handlesMore("new");
  await load[Symbol.asyncDispose]();
  await stop(next);

  assertEquals(load.failures, []);
  const byKey = Object.groupBy(handled(), ([, key]) => key);
  for (const key of KEYS) {
    assertEquals(byKey[key].map(([, , number]) => Number(number)), range(load.sent[key]));
  }
  assertEquals(sideFiles(folder), []);
});
