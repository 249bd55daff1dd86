import { jetstream } from "@sluice/broker/nats";
import { conform } from "../conformance/mod.ts";
import { NATS_SERVER } from "../support/programs.ts";
import { realDelay } from "../support/waiting.ts";
import { connect, headers, startServer } from "./server.ts";

/** The real connection, with a count of the requests that have not been answered. */
function counted(connection, open) {
  return {
    get info() {
      return connection.info;
    },
    isClosed: () => connection.isClosed(),
    publish(subject, data, options) {
      if (options?.reply && !/MSG\.NEXT|\.redrive$/.test(subject)) open.add(options.reply);
      connection.publish(subject, data, options);
    },
    subscribe: (subject, { callback }) =>
      connection.subscribe(subject, {
        callback: (error, message) => (open.delete(message?.subject), callback(error, message)),
      }),
  };
}

conform({
  name: "nats",
  traits: ["durable", "shared"],
  ignore: !NATS_SERVER,
  async prepare() {
    const server = await startServer();
    const real = await connect({ servers: server.address });
    const open = new Set();
    const connection = counted(real, open);
    return {
      engine: (options) => jetstream({ connection, headers, ...options }),
      // Quiet is when no request is open, and a ping has had nothing come in before its answer.
      async quiet() {
        for (let calm = 0, tries = 0; calm < 3 && tries < 500; tries++) {
          const before = real.stats().inMsgs;
          await realDelay(3), await real.flush();
          calm = open.size === 0 && real.stats().inMsgs === before ? calm + 1 : 0;
        }
      },
      async dispose() {
        await real.close();
        await server[Symbol.asyncDispose]();
      },
    };
  },
});
