// A TCP link to a server on loopback, which can be slow, cut or half open.

import { connect, createServer } from "node:net";
import { clearTimeout, setTimeout } from "node:timers";

/**
 * Its fields may be set at any time:
 *
 *   delay   milliseconds in each direction
 *   rate    bytes a second in each direction
 *   up      what becomes of bytes for the server: "pass", "hold" until `resume`, or "drop"
 *   down    the same for bytes from the server
 *
 * A connection that has dropped bytes is beyond repair, and so `resume` closes it.
 */
export async function startLink(server, settings = {}) {
  const pairs = new Set();
  const link = {
    delay: 0,
    rate: Infinity,
    up: "pass",
    down: "pass",
    ...settings,
    address: "",
    refusing: false,
    /** Closes all connections, and refuses new ones until `resume`. */
    cut() {
      link.refusing = true;
      for (const pair of pairs) pair.close();
    },
    resume() {
      Object.assign(link, { refusing: false, up: "pass", down: "pass" });
      for (const pair of pairs) pair.damaged ? pair.close() : pair.pumps.forEach((pump) => pump());
    },
    async [Symbol.asyncDispose]() {
      link.cut();
      await new Promise((resolve) => listener.close(resolve));
    },
  };

  function carry(pair, from, to, direction) {
    const queue = [];
    let freeAt = 0;
    let timer;
    const pump = () => {
      while (queue.length > 0 && link[direction] !== "hold" && !timer) {
        const wait = queue[0].due - performance.now();
        if (wait > 0) timer = setTimeout(() => (timer = undefined, pump()), wait).unref();
        else if (queue[0].bytes) to.write(queue.shift().bytes);
        else return pair.close();
      }
    };
    pair.stops.push(() => clearTimeout(timer));
    const send = (bytes?) => {
      if (!pairs.has(pair)) return;
      if (link[direction] === "drop") return pair.damaged = true;
      freeAt = Math.max(freeAt, performance.now()) + (bytes?.length ?? 0) / link.rate * 1000;
      queue.push({ bytes, due: freeAt + link.delay });
      pump();
    };
    from.setNoDelay(true).on("data", send).on("close", () => send()).on("error", () => {});
    return pump;
  }

  const listener = createServer((client) => {
    if (link.refusing) return client.destroy();
    const upstream = connect(server.port, "127.0.0.1");
    const pair = {
      damaged: false,
      stops: [],
      close() {
        pairs.delete(pair);
        for (const stop of pair.stops) stop();
        client.destroy(), upstream.destroy();
      },
    };
    pair.pumps = [carry(pair, client, upstream, "up"), carry(pair, upstream, client, "down")];
    pairs.add(pair);
  });
  await new Promise((resolve) => listener.listen(0, "127.0.0.1", resolve));
  link.address = `127.0.0.1:${listener.address().port}`;
  return link;
}
