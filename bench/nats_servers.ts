// What a NATS trial runs against: a server or a cluster on loopback, and perhaps a slow link to it.
// Their processes live as long as this one.

import { connect, type NatsConnection } from "@nats-io/transport-node";
import { temporaryFolder, times } from "./row.ts";

export interface Setting {
  /** One server, or a cluster of three. */
  replicas: 1 | 3;
  /** Milliseconds that a link adds to each round trip, or 0 for no link. */
  roundTrip: number;
}

interface Placed {
  name: string;
  cluster?: { leader?: string };
}

interface ConsumerInfo extends Placed {
  created: string;
  num_pending: number;
  num_ack_pending: number;
}

/** The node that clients connect to. */
const HOME = "n0";
const PATIENCE_MS = 30_000;

const children: Deno.ChildProcess[] = [];
const killAll = (): void => children.splice(0).forEach((child) => child.kill("SIGKILL"));
// Added before any folder's listener, so that servers are killed before their stores are removed.
addEventListener("unload", killAll);

/** Starts a program, and returns the match once it has printed `ready`. */
export async function start(
  program: string,
  args: string[],
  output: "stdout" | "stderr",
  ready: RegExp,
): Promise<RegExpMatchArray> {
  const child = new Deno.Command(program, { args, [output]: "piped" }).spawn();
  children.push(child);
  let text = "";
  let match = null;
  for await (const bytes of child[output].values({ preventCancel: true })) {
    text += new TextDecoder().decode(bytes);
    match = text.match(ready);
    if (match) break;
  }
  if (!match) {
    children.splice(children.indexOf(child), 1);
    throw new Error(`${program} ended before it was ready: ${text}`);
  }
  // A full pipe would stop it.
  child[output].pipeTo(new WritableStream());
  return match;
}

/** Returns the server's port. */
async function startServer(flags: string[] = []): Promise<number> {
  const program = Deno.env.get("SLUICE_NATS_SERVER") ?? "nats-server";
  const args = ["-js", "-a", "127.0.0.1", "-p", "-1", "-sd", temporaryFolder(), ...flags];
  const ready = /client connections on [\d.]+:(\d+).*Server is ready/s;
  return Number((await start(program, args, "stderr", ready))[1]);
}

/** Returns the port of the home node. */
async function startCluster(): Promise<number> {
  const listeners = times(3, () => Deno.listen({ hostname: "127.0.0.1", port: 0 }));
  const routes = listeners.map(({ addr }) => `nats://127.0.0.1:${addr.port}`);
  for (const listener of listeners) listener.close();
  const shared = ["--cluster_name", "c", "--routes", routes.join()];
  const nodes = routes.map((route, n) =>
    startServer(["-n", `n${n}`, "--cluster", route, ...shared])
  );
  return (await Promise.all(nodes))[0]!;
}

/** Runs the tests' link in a process of its own, and returns its port. */
async function startLink(port: number, roundTrip: number): Promise<number> {
  const script = `import { startLink } from "${import.meta.resolve("../tests/nats/link.ts")}";
    console.log((await startLink({ port: ${port} }, { delay: ${roundTrip / 2} })).address);`;
  return Number((await start(Deno.execPath(), ["eval", script], "stdout", /:(\d+)\n/))[1]);
}

export async function until(
  what: string,
  condition: () => Promise<boolean>,
  pause = 20,
): Promise<void> {
  const deadline = performance.now() + PATIENCE_MS;
  while (!await condition()) {
    if (performance.now() > deadline) throw new Error(`Gave up waiting for ${what}`);
    await new Promise((resolve) => setTimeout(resolve, pause));
  }
}

export class Servers {
  private constructor(
    readonly replicas: number,
    /** For the work that is timed. It goes through the link, if there is one. */
    readonly measured: NatsConnection,
    /** For setting up and checking. */
    readonly direct: NatsConnection,
  ) {}

  /** Now and then a new cluster of 2.10 never forms, so it gets a few tries. */
  static async start(setting: Setting, tries = 5): Promise<Servers> {
    const { replicas, roundTrip } = setting;
    const open = (port: number) => connect({ servers: `127.0.0.1:${port}`, reconnect: false });
    const port = replicas === 1 ? await startServer() : await startCluster();
    const measured = await open(roundTrip > 0 ? await startLink(port, roundTrip) : port);
    const servers = new Servers(replicas, measured, await open(port));
    // A cluster that has just started has no leader, or may not know all its peers yet.
    const probe = { name: "probe", num_replicas: replicas };
    try {
      await until("JetStream", () => servers.#succeeds("STREAM.CREATE.probe", probe));
      return servers;
    } catch (error) {
      if (tries === 1) throw error;
      killAll();
      return Servers.start(setting, tries - 1);
    }
  }

  isAtLeast(version: string): boolean {
    return this.direct.info!.version.localeCompare(version, "en", { numeric: true }) >= 0;
  }

  async #api<T>(endpoint: string, body?: object, timeout = PATIENCE_MS): Promise<T> {
    const request = body && JSON.stringify(body);
    const reply = await this.direct.request(`$JS.API.${endpoint}`, request, { timeout });
    const result = reply.json<T & { error?: { description: string } }>();
    if (result.error) throw new Error(`${endpoint} failed: ${result.error.description}`);
    return result;
  }

  /** During an election, a request may get an error or no answer. */
  #tryApi<T>(endpoint: string, body?: object): Promise<T | undefined> {
    return this.#api<T>(endpoint, body, 250).catch(() => undefined);
  }

  async #succeeds(endpoint: string, body: object): Promise<boolean> {
    return await this.#tryApi(endpoint, body) !== undefined;
  }

  async #consumersOf(stream: string): Promise<ConsumerInfo[]> {
    return (await this.#api<{ consumers: ConsumerInfo[] }>(`CONSUMER.LIST.${stream}`)).consumers;
  }

  /**
   * Makes the clients' node the leader of a stream and of its consumers. A leader elsewhere costs a
   * hop each way, so the luck of an election would otherwise decide between the contenders.
   */
  async bringLeadersHome(stream: string): Promise<void> {
    if (this.replicas === 1) return;
    const consumers = await this.#consumersOf(stream);
    await this.#bringHome("STREAM", stream);
    for (const { name } of consumers) await this.#bringHome("CONSUMER", `${stream}.${name}`);
  }

  #bringHome(kind: "STREAM" | "CONSUMER", name: string): Promise<void> {
    // Older servers choose the successor themselves.
    const wish = this.isAtLeast("2.11") ? { placement: { preferred: HOME } } : undefined;
    return until(`${HOME} to lead ${name}`, async () => {
      const leader = (await this.#tryApi<Placed>(`${kind}.INFO.${name}`))?.cluster?.leader;
      if (leader && leader !== HOME) await this.#tryApi(`${kind}.LEADER.STEPDOWN.${name}`, wish);
      return leader === HOME;
    });
  }

  async newestConsumerIsHome(stream: string): Promise<boolean> {
    if (this.replicas === 1) return true;
    const consumers = await this.#consumersOf(stream);
    consumers.sort((a, b) => Date.parse(b.created) - Date.parse(a.created));
    return consumers[0]!.cluster?.leader === HOME;
  }

  async messagesIn(stream: string): Promise<number> {
    const { state } = await this.#api<{ state: { messages: number } }>(`STREAM.INFO.${stream}`);
    return state.messages;
  }

  /** Resolves once the stream's consumers have every message acknowledged. */
  allAcknowledged(stream: string): Promise<void> {
    const isDone = (info: ConsumerInfo) => info.num_pending + info.num_ack_pending === 0;
    return until("the last acks", async () => (await this.#consumersOf(stream)).every(isDone), 1);
  }
}
