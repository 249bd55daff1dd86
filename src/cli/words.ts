// Times and counts as people say them.

const UNITS = [["day", 86_400_000], ["hour", 3_600_000], ["minute", 60_000]] as const;

/** Such as "3 minutes ago", or "in 2 hours". Under two of a unit, it uses the next smaller. */
export function when(time: number): string {
  const ms = time - Date.now();
  if (Math.abs(ms) < 1000) return "just now";
  if (ms === Infinity) return "never";
  const [unit, size] = UNITS.find(([, size]) => Math.abs(ms) >= 2 * size) ?? ["second", 1000];
  return new Intl.RelativeTimeFormat("en").format(Math.trunc(ms / size), unit);
}

export function counted(count: number, noun: string): string {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}
