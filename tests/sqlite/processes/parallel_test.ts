import { assertEquals } from "@std/assert";
import { range } from "../../support/data.ts";
import { startProcess } from "../../support/process.ts";
import { until } from "../../support/waiting.ts";
import { test } from "./support.ts";

const THREADS = 3;

/** With port 0, each thread would get a port of its own. */
function freePort() {
  using listener = Deno.listen({ hostname: "127.0.0.1", port: 0 });
  return listener.addr.port;
}

/** Collects the lines of a response, until its server is gone. */
async function follow(url) {
  const { body } = await fetch(url);
  let text = "";
  const reading = (async () => {
    for await (const part of body.pipeThrough(new TextDecoderStream())) text += part;
  })().catch(() => {});
  const lines = () => text.split("\n").slice(0, -1);
  return {
    thread: await until(() => lines()[0]),
    updates: () => lines().slice(1),
    [Symbol.asyncDispose]: () => reading,
  };
}

/** Uses a new connection, which the system may give to any thread. */
async function post(url, body) {
  using client = Deno.createHttpClient({});
  return await (await fetch(url, { method: "POST", body, client })).json();
}

test("under deno serve --parallel, updates reach the clients of every thread", async ({ path }) => {
  const port = freePort();
  const url = `http://127.0.0.1:${port}/`;
  const flags = ["-A", "--parallel", "--host=127.0.0.1", `--port=${port}`];
  await using stack = new AsyncDisposableStack();
  await using server = startProcess(
    Deno.execPath(),
    ["serve", ...flags, "tests/sqlite/processes/live_server.ts", path],
    { env: { NO_COLOR: "1", DENO_JOBS: `${THREADS}` } },
  );
  const greeting = await until(() => server.output.stderr.match(/.*\n/)?.[0]);
  assertEquals(greeting.includes("Listening"), true, greeting);

  const clients = [];
  await until(async () => {
    clients.push(stack.use(await follow(url)));
    return new Set(clients.map(({ thread }) => thread)).size === THREADS;
  });

  const published = [];
  const publishers = new Set();
  let count = 0;
  await until(async () => {
    await Promise.all(
      range(10).map(async () => {
        const update = `update ${count++}`;
        const { thread, offset } = await post(url, update);
        published[offset] = update;
        publishers.add(thread);
      }),
    );
    return publishers.size === THREADS;
  });
  for (const { updates } of clients) {
    await until(() => updates().length >= count);
    assertEquals(updates(), published);
  }
  assertEquals(server.output.stderr, greeting);
});
