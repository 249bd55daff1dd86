// The surroundings of examples/service: its processes, their clients, and a mail API.

import { createHmac } from "node:crypto";
import { DatabaseSync } from "node:sqlite";
import { Broker } from "@sluice/broker";
import { sqlite } from "@sluice/broker/sqlite";
import { seeded } from "../support/data.ts";
import { startDeno, tempDir } from "../support/process.ts";
import { track, until, withinPatience } from "../support/waiting.ts";

export function signed(id, payment) {
  const body = JSON.stringify(payment);
  const signature = createHmac("sha256", "demo-secret").update(`${id}.${body}`).digest("hex");
  return [body, { "webhook-id": id, "webhook-signature": signature }];
}

/** A data folder, in which processes are started and which the test can look into. */
export function openService() {
  const stack = new AsyncDisposableStack();
  const data = `${stack.use(tempDir()).path}/data`;

  async function start(name, greeting, flags) {
    const child = stack.use(startDeno([
      "run",
      "--no-prompt",
      `--allow-read=${data}`,
      `--allow-write=${data}`,
      "--allow-net=127.0.0.1",
      `examples/service/${name}.ts`,
      ...Object.entries({ data, ...flags }).map(([flag, value]) => `--${flag}=${value}`),
    ]));
    const exit = track(child.done);
    const [greeted] = await until(() => {
      if (exit.state !== "pending") throw new Error(`${name} ended: ${child.output.stderr}`);
      return child.output.stdout.match(greeting);
    });
    return { ...child, greeted, stop: (signal) => withinPatience(child.kill(signal)) };
  }

  function openFile(name) {
    const db = stack.use(new DatabaseSync(`${data}/${name}`));
    db.exec("PRAGMA busy_timeout = 40000");
    return db;
  }

  return {
    openFile,
    openBroker() {
      const engine = sqlite(`${data}/broker.db`, { shared: true });
      const broker = new Broker({ engine, onEvent() {} });
      stack.defer(() => broker.close({ drain: false, timeout: 0 }));
      return broker;
    },
    startWorker: (flags) => start("worker", /Working/, { backoff: 5, ...flags }),
    async startWeb(flags) {
      const web = await start("web", /http:\S+(?=\/\n)/, { port: 0, ...flags });
      const url = web.greeted;
      /** Returns the status, or 0 if the process died first. */
      async function post(path, content, headers = {}) {
        const body = typeof content === "string" ? content : JSON.stringify(content);
        const response = await fetch(url + path, { method: "POST", body, headers }).catch(() => {});
        await response?.text().catch(() => {});
        return response?.status ?? 0;
      }
      return { ...web, url, post };
    },
    [Symbol.asyncDispose]: () => stack.disposeAsync(),
  };
}

/** Resumes after the last of `updates`, and adds to them until the web process ends. */
export async function listen(web, updates) {
  const headers = updates.length > 0 ? { "last-event-id": updates.at(-1).id } : {};
  const response = await fetch(`${web.url}/updates`, { headers });
  async function read() {
    let rest = "";
    for await (const chunk of response.body.pipeThrough(new TextDecoderStream())) {
      const events = (rest + chunk).split("\n\n");
      rest = events.pop();
      for (const event of events) {
        const [, id, json] = event.match(/^id: (.*)\ndata: (.*)$/) ?? [];
        if (id) updates.push({ id, ...JSON.parse(json) });
      }
    }
  }
  return { ended: read().then(() => "cleanly", () => "cut off") };
}

/**
 * Sends one mail for each idempotency key. Each mail first fails up to twice, by its address and
 * template. `answers` overrides that for an address, with a status or "hang".
 */
export function startMailApi() {
  const calls = [];
  const sent = new Map();
  const answers = new Map();
  const closed = Promise.withResolvers();
  const callsTo = (address) => calls.filter(({ to }) => to === address);

  const server = Deno.serve({ hostname: "127.0.0.1", port: 0, onListen() {} }, async (request) => {
    const key = request.headers.get("idempotency-key");
    const mail = await request.json().catch(() => null);
    if (!mail) return new Response(null, { status: 400 }); // The caller was killed half way.
    const earlier = callsTo(mail.to).filter(({ template }) => template === mail.template).length;
    calls.push(mail);

    const seed = [...mail.to + mail.template].reduce((sum, c) => sum * 31 + c.charCodeAt(0) | 0, 0);
    const random = seeded(seed);
    const failures = [0, 1].map(() => random.pick([200, 200, 200, 408, 429, 500, 503, "lost"]));
    const answer = answers.get(mail.to) ?? failures[earlier] ?? 200;
    // The worst failures are those that come after the mail has gone out.
    if ([200, "lost", "hang"].includes(answer)) sent.set(key, mail);
    if (answer === "hang") await closed.promise;
    return new Response(null, { status: typeof answer === "number" ? answer : 502 });
  });

  return {
    url: `http://127.0.0.1:${server.addr.port}/`,
    calls,
    callsTo,
    answers,
    sent: (template) => [...sent.values()].filter((mail) => mail.template === template),
    async [Symbol.asyncDispose]() {
      closed.resolve();
      await server.shutdown();
    },
  };
}
