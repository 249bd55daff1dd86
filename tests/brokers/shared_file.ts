// Brokers on a shared SQLite file. Other processes load this too, so it imports nothing of @std.

import { Broker } from "@sluice/broker";
import { sqlite } from "@sluice/broker/sqlite";
import { actionsOf } from "./doomed.ts";

export function join({ address }, options = {}) {
  const events = [];
  const engine = sqlite(address, { shared: true, sync: "normal" });
  const broker = new Broker({ engine, onEvent: (event) => events.push(event), ...options });
  return { broker, events, [Symbol.asyncDispose]: () => broker.close({ timeout: 0 }) };
}

/** Starts a broker in a thread of its own, and returns the actions of doomed.ts. */
export async function joinInThread({ address }) {
  const script = import.meta.resolve("./doomed_thread.ts");
  const worker = new Worker(script, { type: "module", name: address });
  const answer = () =>
    new Promise((resolve) => worker.onmessage = ({ data }) => resolve(data.value));
  await answer();
  const calls = Object.keys(actionsOf()).map((action) => [action, (...args) => {
    worker.postMessage([action, ...args]);
    return answer();
  }]);
  const lose = () => worker.terminate();
  return { ...Object.fromEntries(calls), lose, [Symbol.asyncDispose]: lose };
}
