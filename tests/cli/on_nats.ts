// The command line on NATS, as docs/operations.md has it. Takes the server's address first.

import { Broker } from "@sluice/broker";
import { run } from "@sluice/broker/cli";
import { jetstream } from "@sluice/broker/nats";
// deno-lint-ignore no-import-prefix -- the package itself must not map a client
import { connect, headers } from "npm:@nats-io/transport-node@3.4.0";

const [servers, ...args] = Deno.args;
const connection = await connect({ servers });
const broker = new Broker({ engine: jetstream({ connection, headers }) });
Deno.exitCode = await run(broker, args);
await broker.close();
await connection.close();
