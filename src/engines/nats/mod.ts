/**
 * Spreads a broker over many processes and machines, on NATS JetStream. The package has no
 * dependency on a client: you hand in the connection.
 *
 * @example
 * ```ts
 * import { Broker } from "@sluice/broker";
 * import { jetstream, type JetStreamOptions } from "@sluice/broker/nats";
 *
 * // With connect and headers from "npm:@nats-io/transport-node":
 * //   await work({ connection: await connect(), headers });
 * async function work(nats: JetStreamOptions): Promise<void> {
 *   await using broker = new Broker({ engine: jetstream(nats) });
 *   broker.subscribe("jobs", ({ payload }) => console.log(payload), { group: "workers" });
 *   await broker.publish("jobs", "resize");
 * }
 * ```
 *
 * @module
 */

import { check, checkOptions, type Rules } from "../../base/check.ts";
import { FUNCTION, integer } from "../../base/rules.ts";
import { type Engine, OPEN } from "../../storage/engine.ts";
import { CODEC, type Codec } from "../codec/codec.ts";
import { Api } from "./api.ts";
import type { NatsConnection, NatsHeaders } from "./client.ts";
import { NatsContext } from "./context.ts";
import { Link } from "./link.ts";
import { NatsStore } from "./store.ts";

export type { Codec };
export type { NatsConnection, NatsHeaders, NatsMessage, NatsSubscription } from "./client.ts";

/** Options of {@linkcode jetstream}. */
export interface JetStreamOptions {
  /** An open connection. It stays yours, and closing the broker leaves it open. */
  connection: NatsConnection;
  /** The `headers` function of the same client. */
  headers: () => NatsHeaders;
  /** Brokers with the same prefix share topics. `"sluice"` by default. */
  prefix?: string | undefined;
  /** How many servers keep each stream that this broker creates, from 1, the default, to 5. */
  replicas?: number | undefined;
  /** The JetStream domain, if JetStream is behind a leaf node. */
  domain?: string | undefined;
  /** Replaces the default JSON codec. */
  codec?: Codec | undefined;
}

const OPTIONS: Rules = {
  connection: {
    allowed: "an open NATS connection (await connect())",
    is: (value) =>
      ["publish", "subscribe", "isClosed"].every((name) => FUNCTION.is(Object(value)[name])),
  },
  headers: { ...FUNCTION, allowed: "the NATS client's headers function" },
  prefix: {
    allowed: "1 to 32 letters, digits and hyphens",
    is: (value) => typeof value === "string" && /^[a-z\d-]{1,32}$/i.test(value),
  },
  replicas: integer(1, 5),
  domain: {
    allowed: "a name without spaces, dots or wildcards",
    is: (value) => typeof value === "string" && /^[^\s.*>]+$/.test(value),
  },
  codec: CODEC,
};

/** An engine that keeps topics, groups and dead letters on a NATS server with JetStream. */
export function jetstream(options: JetStreamOptions): Engine {
  checkOptions(options, OPTIONS, "use NATS");
  for (const name of ["connection", "headers"] as const) {
    check(options?.[name], OPTIONS[name]!, name, "use NATS");
  }
  const { connection, headers, prefix = "sluice", replicas = 1, domain, codec } = options;
  return {
    [OPEN](host): NatsStore {
      const api = new Api(new Link(connection, headers), domain);
      return new NatsStore(new NatsContext(api, host, prefix, replicas, codec));
    },
  };
}
