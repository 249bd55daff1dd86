// A place in a log, as an operator writes it.

import { show } from "../base/show.ts";
import type { StartPosition } from "../storage/engine.ts";
import { UsageError } from "./output.ts";

const UNITS = { s: 1000, m: 60_000, h: 3_600_000, d: 86_400_000 };
const AGE = /^(\d+(?:\.\d+)?)([smhd])$/;
const ISO_TIME = /^(\d{4}-\d\d-\d\d)(T\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d:\d\d)?)?$/;

export function parseFrom(text: string): StartPosition {
  if (text === "earliest" || text === "latest") return text;
  if (/^\d{1,15}$/.test(text)) return Number(text);
  const time = new Date(timeOf(text));
  if (isNaN(+time)) {
    throw new UsageError(
      `${show(text)} is no place in a log: give earliest, latest, an offset, ` +
        "an ISO time, or an age such as 90s, 15m, 1h or 2d",
    );
  }
  // The broker would take it for "latest", and a wrong time zone would drop a backlog.
  if (+time > Date.now()) throw new UsageError(`${show(text)} is in the future`);
  return time;
}

function timeOf(text: string): number {
  const [, count, unit] = AGE.exec(text) ?? [];
  if (unit) return Date.now() - Number(count) * UNITS[unit as keyof typeof UNITS];
  const [, day] = ISO_TIME.exec(text) ?? [];
  // `Date` would take the 31st of February for a day in March.
  return day && new Date(day).toJSON()?.startsWith(day) ? Date.parse(text) : NaN;
}
