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

const version = NATS_SERVER &&
  new TextDecoder().decode(new Deno.Command(NATS_SERVER, { args: ["-v"] }).outputSync().stdout);

/** Whether the server is of that version or a later one. */
export function serverIsAtLeast(wanted) {
  const [actual] = version?.match(/\d+\.\d+\.\d+/) ?? [""];
  return actual.localeCompare(wanted, "en", { numeric: true }) >= 0;
}

/** `config` is the text of a configuration file, in which `$DIR` is the server's own folder. */
export async function startServer(flags = ["-js"], config = "") {
  const dir = tempDir();
  Deno.writeTextFileSync(`${dir.path}/conf`, config.replaceAll("$DIR", dir.path));
  let child;
  const server = {
    port: -1,
    dir: dir.path,
    /** What it has logged, over all its starts. */
    get log() {
      return earlierLog + child.output.stderr;
    },
    async start() {
      earlierLog += child?.output.stderr ?? "";
      child = startProcess(NATS_SERVER, [
        ...["-a", "127.0.0.1", "-p", `${server.port}`],
        ...config ? ["-c", `${dir.path}/conf`] : [],
        ...config.includes("$DIR") ? [] : ["-sd", dir.path],
        ...flags,
      ]);
      await until(() => child.output.stderr.includes("Server is ready"));
      server.port = Number(child.output.stderr.match(/client connections on [\d.]+:(\d+)/)[1]);
      server.address = `127.0.0.1:${server.port}`;
    },
    kill: (signal?) => child.kill(signal),
    freeze: () => Deno.kill(child.pid, "SIGSTOP"),
    thaw: () => Deno.kill(child.pid, "SIGCONT"),
    async [Symbol.asyncDispose]() {
      await child.kill();
      dir[Symbol.dispose]();
    },
  };
  let earlierLog = "";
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
export async function join(servers, options = {}, engineOptions = {}, connectOptions = {}) {
  const connection = await connect({
    servers: [servers].flat().map(({ address }) => address),
    reconnectTimeWait: 100,
    maxReconnectAttempts: -1,
    ignoreClusterUpdates: true,
    ...connectOptions,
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
