import process from "node:process";
import { Interrupted } from "./output.ts";

/** As a shell reports a program that a signal has ended. */
const EXIT_CODES = { SIGHUP: 129, SIGINT: 130, SIGTERM: 143 };

/** Has the process take signals between turns of the event loop. Aborts when it is told to end. */
export function interruption(): AbortSignal {
  const controller = new AbortController();
  for (const [signal, code] of Object.entries(EXIT_CODES)) {
    process.once(signal, () => controller.abort(new Interrupted(code)));
  }
  // Ctrl-Z inside a commit would keep the file's lock, and so stop every writer.
  if (process.platform !== "win32") {
    process.on("SIGTSTP", () => process.kill(process.pid, "SIGSTOP"));
  }
  return controller.signal;
}
