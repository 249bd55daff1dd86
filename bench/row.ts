// What a benchmark is made of, and the tools that its trials share.

/** One line of the results: the same work done by each contender, in a process of its own. */
export interface Row {
  work: string;
  unit: string;
  /** The first is the one under test. Names in brackets are for scale, and are no rivals. */
  contenders: Record<string, () => Promise<number>>;
  goal?: Goal;
  /** Rounds, for work too long to repeat as often as the rest. */
  rounds?: number;
}

export interface Goal {
  text: string;
  /** The figure that is judged, from our median and those of the rivals. */
  score(ours: number, rivals: number[]): number;
  met(score: number): boolean;
}

export const timesTheBest = (ratio: number): Goal => ({
  text: `≥ ${ratio}×`,
  score: (ours, rivals) => ours / Math.max(...rivals),
  met: (score) => score >= ratio,
});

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

export interface Payload {
  n: number;
}

/** Sets up work on `count` messages, and gives the part of it that is timed. */
export type Job = (count: number) => Promise<() => Promise<unknown>> | (() => Promise<unknown>);

/** Messages a second, after a run of a quarter the size to warm up. */
export async function rate(count: number, job: Job): Promise<number> {
  await (await job(Math.ceil(count / 4)))();
  const run = await job(count);
  const start = performance.now();
  await run();
  return count / (performance.now() - start) * 1000;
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
    if (++next === count) break;
  }
  expect(next, count);
}

export function percentile(values: number[], share: number): number {
  return values.toSorted((a, b) => a - b)[Math.floor(values.length * share)]!;
}

/** Bytes of heap in use after a collection. */
export async function heap(): Promise<number> {
  await new Promise((resolve) => setTimeout(resolve));
  (globalThis as unknown as { gc(): void }).gc();
  return Deno.memoryUsage().heapUsed;
}
