// The run's side of a client in a worker thread. It is used like one in a process of its own.

import { forLife, programOf } from "../processes.ts";

export function startThread(settings, host) {
  const { name, role } = settings;
  let starts = 0;
  const tell = (action, fields = {}) =>
    host.command({ action, client: name, life: thread.life, ...fields });

  const thread = {
    life: "",
    start() {
      const own = forLife(settings, starts++);
      thread.life = own.life;
      tell("start", { program: programOf(role), settings: own });
    },
    kill: () => tell("terminate"),
    command: (word) => tell("command", { word }),
  };
  thread.start();
  return thread;
}
