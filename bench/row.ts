// What a benchmark is made of, and the tools that its trials share.

/**
 * Trials by the name of their contender. Names in brackets are for scale, and are no rivals. A trial
 * that takes several figures in one run returns them with names of their own, in a fixed order.
 */
export type Trials = Record<string, () => Promise<number | Figure[]>>;

export type Figure = [contender: string, value: number];

/** One line of the results: the same work done by each contender, in a process of its own. */
export interface Row {
  work: string;
  unit: string;
  /** The trials that run Sluice. The first is the one under test, and the rest are its rivals. */
  ours: Trials;
  /** Rivals that do not run Sluice, and so are the same for every checkout. */
  peers?: Trials;
  goal?: Goal;
  /** Rounds, for work too long to repeat as often as the rest. */
  rounds?: number;
  /** Whether it is a panel of the chart. */
  charted?: boolean;
}

export interface Goal {
  text: string;
  /** Returns the figure that is judged, or nothing if that needs rivals and none ran. */
  score(ours: number, rivals: number[]): number | undefined;
  met(score: number): boolean;
}

function ratioToBest(ours: number, rivals: number[]): number | undefined {
  return rivals.length > 0 ? ours / Math.max(...rivals) : undefined;
}

export const timesTheBest = (ratio: number): Goal => ({
  text: `≥ ${ratio}×`,
  score: ratioToBest,
  met: (score) => score >= ratio,
});

/** Shows the ratio to the best rival without judging it. */
export const RATIO_ONLY: Goal = { text: "", score: ratioToBest, met: () => true };

export const atMostTimes = (ratio: number): Goal => ({
  text: `≤ ${ratio}×`,
  score: (ours, [rival]) => ours / rival!,
  met: (score) => score <= ratio,
});

export const atMost = (limit: number): Goal => ({
  text: `≤ ${limit}`,
  score: (ours) => ours,
  met: (score) => score <= limit,
});

export const atLeast = (limit: number): Goal => ({
  text: `≥ ${limit}`,
  score: (ours) => ours,
  met: (score) => score >= limit,
});

export interface Payload {
  n: number;
}

/** Sets up work on `count` messages, and returns the part of it that is timed. */
export type Job = (count: number) => Promise<() => Promise<unknown>> | (() => Promise<unknown>);

/** Messages a second, after a run of a quarter the size to warm up. */
export async function rate(count: number, job: Job): Promise<number> {
  const warmUp = await job(Math.ceil(count / 4));
  await warmUp();
  const run = await job(count);
  const start = performance.now();
  await run();
  return count / (performance.now() - start) * 1000;
}

/** Trials that time each job, in millions a second. Each message counts `copies` times. */
export function millions(count: number, jobs: Record<string, Job>, copies = 1): Trials {
  const trials: Trials = {};
  for (const [name, job] of Object.entries(jobs)) {
    trials[name] = async () => await rate(count, job) * copies / 1e6;
  }
  return trials;
}

export function expect(actual: unknown, expected: unknown): void {
  if (actual !== expected) throw new Error(`Expected ${expected}, got ${actual}`);
}

export function times<T>(count: number, make: (index: number) => T): T[] {
  return Array.from({ length: count }, (_, index) => make(index));
}

export function* payloads(count: number): Generator<Payload> {
  for (let n = 0; n < count; n++) yield { n };
}

/** Reads `count` messages, and throws unless they all come, in order. */
export async function readAll<T>(
  source: AsyncIterable<T>,
  count: number,
  numberOf: (item: T) => number,
): Promise<void> {
  let next = 0;
  for await (const item of source) {
    expect(numberOf(item), next);
    next++;
    if (next === count) break;
  }
  expect(next, count);
}

export function percentile(values: number[], share: number): number {
  return values.toSorted((a, b) => a - b)[Math.floor(values.length * share)]!;
}

/** Returns a new folder that is removed when this process ends. */
export function temporaryFolder(): string {
  const folder = Deno.makeTempDirSync({ prefix: "sluice-bench-" });
  addEventListener("unload", () => Deno.removeSync(folder, { recursive: true }));
  return folder;
}

/** Returns a function that returns the milliseconds since its last call, or since this one. */
export function stopwatch(): () => number {
  let last = performance.now();
  return () => {
    const now = performance.now();
    const elapsed = now - last;
    last = now;
    return elapsed;
  };
}

export function nextTurn(): Promise<void> {
  return new Promise((resolve) => setImmediate(resolve));
}

/** Bytes of heap in use after a collection. */
export async function heap(): Promise<number> {
  await new Promise((resolve) => setTimeout(resolve));
  // A timer can come first, while loops that let the event loop turn have yet to become idle.
  for (let turns = 0; turns < 10; turns++) await nextTurn();
  (globalThis as unknown as { gc(): void }).gc();
  return Deno.memoryUsage().heapUsed;
}

/** An uncaught error skips "unload", which would leave servers and temporary folders behind. */
export function exitOnError(): void {
  const exit = (error: unknown): never => {
    console.error(error);
    Deno.exit(1);
  };
  addEventListener("error", (event) => exit(event.error));
  addEventListener("unhandledrejection", (event) => exit(event.reason));
}
