// The part of the ledger that checks that nothing piles up. The run takes a census of the file now
// and then, and one with 0 `clients` after a last broker has opened and closed it.

import { ofType } from "../records.ts";

/** The ring has 4,096 rows, and is trimmed 256 at a time. */
const MAX_CHANGES = 4096 + 256;

export function* checkLeftovers(records) {
  const censuses = ofType(records, "census");
  if (!censuses.some(({ clients }) => clients === 0)) yield "leftovers: there was no last census";
  for (const { time, clients, brokers, sideFiles, changes, orphans } of censuses) {
    const when = clients === 0 ? "at the end" : `at ${time}`;
    // A client may be listed beside its last life, which has yet to be found dead.
    for (const [what, count] of [["brokers", brokers], ["side files", sideFiles]]) {
      if (count > 2 * clients) yield `leftovers: ${count} ${what} for ${clients} clients ${when}`;
    }
    if (changes > MAX_CHANGES) yield `leftovers: ${changes} rows of changes ${when}`;
    for (const [what, count] of Object.entries(orphans)) {
      if (count > 0) yield `leftovers: ${count} ${what} of brokers that are gone ${when}`;
    }
  }
}
