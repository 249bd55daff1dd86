// Takes a UTF-8 file of any size through two topics to a report, in flat memory.
//
//   deno run --allow-read examples/log_pipeline.ts app.log
//   journalctl | deno run examples/log_pipeline.ts
//
// Ctrl-C stops reading, lets the pipeline finish what it has, and prints the report so far.

import { Broker } from "@sluice/broker";

/** Longer lines are cut, so that a file without line ends cannot fill the heap. */
const MAX_LINE = 10_000;
/** Kinds of problem beyond this many are counted by level only. */
const MAX_KINDS = 1000;

const LEVELS = {
  error: /\b(error|err|fatal|crit(ical)?|fail(ed|ure)?)\b/i,
  warning: /\bwarn(ing)?\b/i,
  other: /^/,
};
type Level = keyof typeof LEVELS;

/** Reads UTF-8, and leaves out blank lines. */
async function* linesOf(bytes: ReadableStream<BufferSource>): AsyncGenerator<string> {
  let rest = "";
  for await (const text of bytes.pipeThrough(new TextDecoderStream())) {
    const lines = (rest + text).split(/[\r\n]/);
    rest = lines.pop()!.slice(0, MAX_LINE);
    for (const line of lines) if (line.trim()) yield line.slice(0, MAX_LINE).trim();
  }
  if (rest.trim()) yield rest.trim();
}

const broker = new Broker<{ lines: string; records: { level: Level; line: string } }>({
  defaults: { capacity: 2000 },
});

broker.subscribe("lines", ({ payload: line }) => {
  const level = (Object.keys(LEVELS) as Level[]).find((level) => LEVELS[level].test(line))!;
  return broker.publish("records", { level, line });
}, { name: "parser" });

const counts = { error: 0, warning: 0, other: 0 };
const kinds = new Map<string, number>();

// A batch is where a real pipeline would make its one insert or request.
async function write(): Promise<void> {
  const records = broker.subscribe("records", { name: "report" });
  for await (const batch of records.batches({ size: 500, linger: 50 })) {
    for (const { payload: { level, line } } of batch) {
      counts[level]++;
      if (level === "other") continue;
      const kind = line.replace(/\d+/g, "#").replace(/[\p{Cc}\s]+/gu, " ").slice(0, 100);
      if (kinds.size < MAX_KINDS || kinds.has(kind)) kinds.set(kind, (kinds.get(kind) ?? 0) + 1);
    }
  }
}

const [path = "-"] = Deno.args;
const stop = new AbortController();
Deno.addSignalListener("SIGINT", () => stop.abort());
const writing = write();
try {
  const input = path === "-" ? Deno.stdin : await Deno.open(path);
  await broker.publishAll("lines", linesOf(input.readable), { signal: stop.signal });
} catch (error) {
  if (!stop.signal.aborted) {
    const reason = error instanceof Deno.errors.NotFound ? "no such file" : String(error);
    console.error(`Cannot read ${JSON.stringify(path)}: ${reason}`);
    Deno.exit(1);
  }
}
await broker.close();
await writing;

const { topics } = await broker.stats();
const read = topics.find(({ name }) => name === "lines")!.published;
console.log(`${stop.signal.aborted ? "Stopped after" : "Read"} ${read} lines`);
for (const [level, count] of Object.entries(counts)) {
  console.log(`${`${count}`.padStart(9)} ${level}`);
}
if (kinds.size > 0) console.log("Most frequent problems");
for (const [kind, count] of [...kinds].sort((a, b) => b[1] - a[1]).slice(0, 5)) {
  console.log(`${`${count}`.padStart(9)} ${kind}`);
}
// A read of standard input cannot be cancelled, and would keep the process alive.
if (stop.signal.aborted) Deno.exit(130);
