// Judges a run on a shared file by its logs alone.
//
//   records   see ../records.ts
//   faults    `{ kind, target, effect, start, end }`
//   stderr    what each process printed there

import { checkLosses, judgeAnyEngine, publishersHaveFinished } from "../checks.ts";
import { ofType } from "../records.ts";
import { checkLateAttempts, checkOverlaps, checkRepeats } from "./groups.ts";
import { checkLeftovers } from "./leftovers.ts";
import { GROUPS, livesOf } from "./lives.ts";
import { checkLoneLosses } from "./lone.ts";
import { judgeTakeovers } from "./takeovers.ts";

function* checkAllLosses(records, lives) {
  yield* checkLosses(records, GROUPS);
  yield* checkLoneLosses(records, lives);
}

/** No fault here touches the disk, so a call may have to wait, and has no reason to fail. */
function* checkErrors(records, stderr) {
  for (const { life = "the run", type, message } of ofType(records, "error", "rejected", "threw")) {
    yield `error: ${life} logged ${type} "${message}"`;
  }
  for (const [name, text] of Object.entries(stderr)) {
    const line = text.match(/^.*database is locked.*$/m)?.[0];
    if (line) yield `error: ${name} printed ${line}`;
  }
}

/** Counts what the checks had to go by. */
function countFaults(faults, lives, takeovers) {
  const all = [...lives.values()];
  return {
    kills: faults.filter(({ effect }) => effect === "down").length,
    "killed brokers": all.filter(({ killed }) => killed < Infinity).length,
    "clean leaves": all.filter(({ closed }) => closed < Infinity).length,
    "frozen writers": faults.filter(({ kind }) => kind === "writer stop").length,
    takeovers: takeovers.length,
  };
}

/** Whether the publishers have finished, and all that they stored is handled. */
export function isDrained({ records }) {
  return publishersHaveFinished(records) && checkAllLosses(records, livesOf(records)).next().done;
}

export function judge({ records, faults, stderr }) {
  const lives = livesOf(records);
  const verdict = judgeAnyEngine(records, [...GROUPS, "lone"]);
  const { times, violations: slow } = judgeTakeovers(records, faults, lives);
  const counts = Object.entries(countFaults(faults, lives, times));
  return {
    ...verdict,
    violations: [
      ...checkErrors(records, stderr),
      ...checkOverlaps(records, lives),
      ...checkRepeats(records, lives),
      ...checkLateAttempts(records, lives),
      ...checkAllLosses(records, lives),
      ...slow,
      ...checkLeftovers(records),
      ...verdict.violations,
      ...counts.filter(([, count]) => count === 0).map(([name]) => `idle: the run has 0 ${name}`),
    ],
    figures: [
      counts.map(([name, count]) => `${count} ${name}`).join(", "),
      `takeover in ${times[times.length >> 1] ?? 0} ms, at worst ${times.at(-1) ?? 0}`,
    ],
  };
}
