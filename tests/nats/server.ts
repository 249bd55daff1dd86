// Real nats-server processes, on free loopback ports and with temporary stores.

// deno-lint-ignore no-import-prefix -- the package itself must not map a client
import { connect, headers } from "npm:@nats-io/transport-node@3.4.0";
import { Broker } from "@sluice/broker";
import { jetstream } from "@sluice/broker/nats";
import { range } from "../support/data.ts";
import { NATS_SERVER } from "../support/programs.ts";
import { startProcess, tempDir } from "../support/process.ts";
import { until } from "../support/waiting.ts";

export { connect, headers };

/** A test that is left out where there is no server to run. */
export function natsTest(name, run) {
  Deno.test({ name: `nats: ${name}`, ignore: !NATS_SERVER, fn: run });
}

export async function startServer(flags = ["-js"]) {
  const dir = tempDir();
  let child;
  const server = {
    port: -1,
    async start() {
      child = startProcess(NATS_SERVER, [
        "-a",
        "127.0.0.1",
        "-p",
        `${server.port}`,
        "-sd",
        dir.path,
        ...flags,
      ]);
      await until(() => child.output.stderr.includes("Server is ready"));
      server.port = Number(child.output.stderr.match(/client connections on [\d.]+:(\d+)/)[1]);
      server.address = `127.0.0.1:${server.port}`;
    },
    kill: (signal?) => child.kill(signal),
    async [Symbol.asyncDispose]() {
      await child.kill();
      dir[Symbol.dispose]();
    },
  };
  await server.start();
  return server;
}

export async function startCluster() {
  const listeners = range(3).map(() => Deno.listen({ hostname: "127.0.0.1", port: 0 }));
  const routes = listeners.map((listener) => `nats://127.0.0.1:${listener.addr.port}`);
  for (const listener of listeners) listener.close();
  const nodes = await Promise.all(
    routes.map((route, n) =>
      startServer([
        "-js",
        "-n",
        `n${n}`,
        "--cluster_name",
        "c",
        "--cluster",
        route,
        "--routes",
        routes.join(),
      ])
    ),
  );
  return {
    nodes,
    [Symbol.asyncDispose]: () => Promise.all(nodes.map((node) => node[Symbol.asyncDispose]())),
  };
}

/** A broker on a connection of its own, as another process would have. */
export async function join(servers, options = {}, engineOptions = {}) {
  const connection = await connect({
    servers: [servers].flat().map(({ address }) => address),
    reconnectTimeWait: 100,
    maxReconnectAttempts: -1,
  });
  const events = [];
  const engine = jetstream({ connection, headers, ...engineOptions });
  const broker = new Broker({ engine, onEvent: (event) => events.push(event), ...options });
  const api = async (endpoint, body?) =>
    (await connection.request(`$JS.API.${endpoint}`, body && JSON.stringify(body))).json();
  return {
    broker,
    connection,
    events,
    api,
    async [Symbol.asyncDispose]() {
      await broker.close({ timeout: 0 });
      await connection.close();
    },
  };
}
