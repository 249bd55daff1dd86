import { join } from "../nats/server.ts";

export async function openBroker({ servers, pingInterval }, onEvent) {
  const { broker } = await join(servers, { onEvent }, { replicas: 3 }, {
    pingInterval,
    // A frozen node accepts a connection and never greets it.
    timeout: 2000,
    waitOnFirstConnect: true,
  });
  return broker;
}
