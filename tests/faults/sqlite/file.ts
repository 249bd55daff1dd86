// What the run itself asks of the store: whether its write lock is held, and what is in it.

import { DatabaseSync } from "node:sqlite";
import { basename, dirname } from "node:path";

const GONE = "NOT IN (SELECT id FROM brokers)";
/** The ids of a broker's lone subscriptions are minus its own id times 2⁴⁰, and downwards. */
const LONE = `consumer < 0 AND -consumer >> 40 ${GONE}`;

/** Rows that belong to a broker that is no longer listed. */
const ORPHANS = {
  members: `members WHERE broker ${GONE}`,
  holds: `holds WHERE broker ${GONE}`,
  redrives: `redrives WHERE broker ${GONE}`,
  unsettled: `unsettled WHERE ${LONE}`,
  attempts: `attempts WHERE ${LONE}`,
  owners: `positions WHERE owner NOT NULL AND owner ${GONE}`,
  assignees: `positions WHERE assignee NOT NULL AND assignee ${GONE}`,
};

/** One statement, so that all its counts are of one moment. */
const CENSUS = "SELECT " + Object.entries({ brokers: "brokers", changes: "changes", ...ORPHANS })
  .map(([name, rows]) => `(SELECT count(*) FROM ${rows}) AS ${name}`).join(", ");

/** Returns `undefined` if `work` finds the file locked. */
function unlessLocked(work) {
  try {
    return work();
  } catch (error) {
    if (!/is locked|locking protocol/.test(error.message)) throw error;
  }
}

export function watchFile(path) {
  const db = new DatabaseSync(path);
  const isSideFile = ({ name }) => name.startsWith(`${basename(path)}-broker-`);
  return {
    isLocked: () => !unlessLocked(() => (db.exec("BEGIN IMMEDIATE; ROLLBACK"), true)),
    /** Changes with each commit. */
    version: () => unlessLocked(() => db.prepare("PRAGMA data_version").get().data_version),
    census: () =>
      unlessLocked(() => {
        const { brokers, changes, ...orphans } = db.prepare(CENSUS).get();
        const sideFiles = [...Deno.readDirSync(dirname(path))].filter(isSideFile).length;
        return { brokers, sideFiles, changes, orphans };
      }),
    [Symbol.dispose]: () => db.close(),
  };
}
