// A process's or thread's side of its contact with the run: settings and commands in, records out.

const inThread = "WorkerGlobalScope" in globalThis;

export const settings = JSON.parse(inThread ? self.name : Deno.args[0]);

/** Writes at once, so that a client that is killed has logged all that it did. */
export function log(type, fields = {}) {
  const { name: client, life } = settings;
  const line = JSON.stringify({ time: Date.now(), client, life, type, ...fields });
  let bytes = new TextEncoder().encode(`${line}\n`);
  while (bytes.length > 0) bytes = bytes.subarray(Deno.stdout.writeSync(bytes));
}

async function* readCommands() {
  let rest = "";
  for await (const text of Deno.stdin.readable.pipeThrough(new TextDecoderStream())) {
    const lines = (rest + text).split("\n");
    rest = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
  // The run is gone, and this must not outlive it.
  Deno.exit(1);
}

function receiveCommands() {
  const start = (queue) => addEventListener("message", ({ data }) => queue.enqueue(data));
  return new ReadableStream({ start }).values();
}

const commands = inThread ? receiveCommands() : readCommands();

/** Resolves with the next word from the run. */
export async function nextCommand() {
  return (await commands.next()).value;
}
