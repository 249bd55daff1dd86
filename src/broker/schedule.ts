import { cannot, check, checkOptions, number, type Rules } from "../base/check.ts";
import { pace } from "../base/pace.ts";
import { isDate, PLAIN_OBJECT, SOME_TEXT, TEXT } from "../base/rules.ts";
import { type Entry, NO_HEADERS } from "../storage/entry.ts";
import { brokerClosed } from "../storage/errors.ts";
import { randomToken } from "../storage/ids.ts";
import { copyHeaders, createEntry } from "./entries.ts";
import type { Parts } from "./parts.ts";
import type { ScheduleOptions, ScheduleReceipt } from "./types.ts";

const ACTION = "schedule for";
/** The last time that a `Date` can hold. */
const MAX_TIME = 8.64e15;

const OPTIONS: Rules = {
  delay: number("0 or more milliseconds, and finite", (delay) => delay >= 0 && delay <= MAX_TIME),
  at: {
    allowed: "a valid Date, or milliseconds since the epoch",
    is: (at) => typeof at === "number" || isDate(at),
    within: (at: number | Date) => Math.abs(+at) <= MAX_TIME,
  },
  id: SOME_TEXT,
  key: TEXT,
  headers: PLAIN_OBJECT,
  idempotencyKey: SOME_TEXT,
};

// Random bits are slow to draw, so generated ids share one token and differ by a count.
let token: string | undefined;
let generated = 0;

function generateId(): string {
  return `${token ??= randomToken()}-${generated++}`;
}

export async function schedule(
  { context, topics, timetable }: Parts,
  name: string,
  payload: unknown,
  options: ScheduleOptions | undefined,
  added: Entry["headers"] = NO_HEADERS,
): Promise<ScheduleReceipt> {
  checkOptions(options, OPTIONS, ACTION, name);
  const { delay, at: time, id = generateId(), key, headers, idempotencyKey } = options ?? {};
  if ((delay === undefined) === (time === undefined)) {
    const given = delay === undefined ? "neither" : "both";
    throw new TypeError(`${cannot(ACTION, name)}: give either delay or at, got ${given}`);
  }
  if (context.closed) throw brokerClosed(ACTION, name);
  const handle = topics.get(name, "schedule");
  const entry = createEntry(handle, payload, key, copyHeaders(ACTION, name, headers, added));
  if (idempotencyKey !== undefined) entry.idempotencyKey = idempotencyKey;
  const now = Date.now();
  const at = Math.ceil(time === undefined ? now + delay! : Math.max(now, +time));
  topics.use(handle);
  if (at === now) timetable.extendCutoff(now);
  await handle.topic.schedule.add({ id, at, entry });
  await pace();
  return { id, topic: name, at };
}

export async function unschedule(
  { context, topics }: Parts,
  name: string,
  id: string,
): Promise<boolean> {
  const action = "unschedule from";
  check(id, SOME_TEXT, "the id", action, name);
  if (context.closed) throw brokerClosed(action, name);
  const cancelled = await topics.get(name, "unschedule").topic.schedule.cancel(id);
  await pace();
  return cancelled;
}
