// What the programs that these tests start have in common.

import { Broker } from "@sluice/broker";
import { sqlite } from "@sluice/broker/sqlite";

export const open = (path, options = {}) =>
  new Broker({ engine: sqlite(path, { shared: true, sync: "normal" }), ...options });

/** Prints at once, so that a kill loses no line. */
export const say = (line) => Deno.stdout.writeSync(new TextEncoder().encode(`${line}\n`));
