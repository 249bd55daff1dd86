// A broker on a shared file, in a thread that a test steers and then terminates.

import { actionsOf } from "./doomed.ts";
import { join } from "./shared_file.ts";

const { broker } = join({ address: self.name });
const actions = actionsOf(broker, (value) => {
  self.postMessage({ value });
  self.close();
});

self.onmessage = async ({ data: [action, ...args] }) => {
  self.postMessage({ value: await actions[action](...args) });
};
self.postMessage({});
