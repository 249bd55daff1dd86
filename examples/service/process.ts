// What both processes need in order to start and stop.

export function numberFlag<Name extends string>(flags: Record<Name, string>, name: Name): number {
  if (/^\d{1,12}$/.test(flags[name])) return Number(flags[name]);
  console.error(`--${name} must be a whole number, not ${JSON.stringify(flags[name])}`);
  Deno.exit(2);
}

const stop = new AbortController();
Deno.addSignalListener("SIGINT", () => stop.abort());
Deno.addSignalListener("SIGTERM", () => stop.abort());

export const stopSignal: AbortSignal = stop.signal;
export const stopRequested: Promise<unknown> = new Promise((done) => stopSignal.onabort = done);
