import type { SQLInputValue } from "node:sqlite";
import type { Database } from "./database.ts";

/** The most rows that one commit deletes, so that dropping a backlog does not stop timers. */
export const DELETE_STEP = 10_000;

/** Inserting many rows with one statement costs a third as much for each. */
const ROWS_AT_ONCE = 32;

interface Insert {
  readonly one: string;
  readonly many: string;
}

export function insertOf(into: string, row: string): Insert {
  const one = `${into} VALUES ${row}`;
  return { one, many: one + `, ${row}`.repeat(ROWS_AT_ONCE - 1) };
}

/** Inserts `count` rows. `fill` adds the values of one of them to the list. */
export function insertRows(
  db: Database,
  { one, many }: Insert,
  count: number,
  fill: (index: number, values: SQLInputValue[]) => void,
): void {
  let done = 0;
  while (done < count) {
    const rows = count - done >= ROWS_AT_ONCE ? ROWS_AT_ONCE : 1;
    const values: SQLInputValue[] = [];
    for (let index = done; index < done + rows; index++) fill(index, values);
    db.run(rows === 1 ? one : many, ...values);
    done += rows;
  }
}
