// A process that runs clients in worker threads, as the run commands. They log to its output.

import { log, nextCommand } from "../contact.ts";

const workers = new Map();

function start(life, { program, settings }) {
  const worker = new Worker(program, { type: "module", name: JSON.stringify(settings) });
  worker.onerror = (event) => {
    event.preventDefault();
    log("crashed", { client: settings.name, life, message: event.message });
  };
  workers.set(life, worker);
}

while (true) {
  const { action, client, life, ...rest } = await nextCommand();
  if (action === "start") start(life, rest);
  else if (action === "command") workers.get(life).postMessage(rest.word);
  else {
    // Only here is it known when the thread was told to end.
    log("killed", { client, life });
    workers.get(life).terminate();
    workers.delete(life);
  }
}
