// One worker of the NATS suite. It runs until it is killed.

import { connect, headers } from "@nats-io/transport-node";
import { Broker } from "@sluice/broker";
import { jetstream } from "@sluice/broker/nats";

const [servers, prefix] = Deno.args as [string, string];
const engine = jetstream({ connection: await connect({ servers }), headers, prefix });
const work = (): Promise<void> => new Promise((resolve) => setTimeout(resolve, 10));
const broker = new Broker({ engine });
await broker.subscribe("t", work, { group: "g", concurrency: 1 }).ready;
console.log("ready");
