import { Broker } from "../../mod.ts";
import { sqlite } from "../../src/engines/sqlite/mod.ts";

export function openBroker({ path }, onEvent) {
  return new Broker({ engine: sqlite(path, { shared: true }), onEvent });
}
