// Removes what brokers that are gone have in the file. All of it runs inside a commit.

import { countCrash } from "../crashes.ts";
import type { Database } from "../database.ts";
import { type Exact, fromExact, inPartition, ROWID } from "../schema.ts";
import { rebalance } from "./balance.ts";
import type { Item } from "./feed.ts";
import { SideFiles } from "./side_file.ts";

/** The ids of a broker's lone subscriptions are minus its own id times this, and downwards. */
export const LONE_IDS = 2 ** 40;

const OWNED = "WHERE partition = ? AND consumer = ? AND owner = ?";

/** For the first broker on a file, in either mode. */
export function clearUp(db: Database): void {
  for (const [id] of db.tuples<[number]>("SELECT id FROM brokers")) {
    removeDead(db, new SideFiles(db), id);
  }
  db.run("DELETE FROM unsettled WHERE consumer < 0");
  db.run("DELETE FROM attempts WHERE consumer < 0");
  countCrash(db);
}

/** Counts a crash for what the broker had in hand, and removes it. */
export function removeDead(db: Database, files: SideFiles, id: number): Item[] {
  const { inHand, reaches } = files.notesOf(id);
  for (const [partition, offset, consumer, standing] of inHand) {
    if (!db.get(`SELECT 1 FROM positions ${OWNED}`, partition, consumer, id)) continue;
    db.run(`REPLACE INTO in_hand VALUES (${ROWID}, ?, ?)`, partition, offset, consumer, standing);
  }
  countCrash(db);
  for (const [partition, consumer, reach] of reaches) {
    db.run(`UPDATE positions SET reach = max(reach, ?) ${OWNED}`, reach, partition, consumer, id);
  }
  files.remove(id);
  return removeBroker(db, id);
}

/** Returns what the others have to be told. */
export function removeBroker(db: Database, id: number): Item[] {
  const items: Item[] = [["brokers"]];
  type Row = [topic: Exact, number: number, partitionOrGroup: number];
  const held = db.tuples<Row>(
    "SELECT topic, number, id FROM holds JOIN partitions ON id = partition WHERE broker = ?",
    id,
  );
  for (const [topic, number, partition] of held) {
    items.push(["progress", fromExact(topic), number]);
    for (const table of ["unsettled", "attempts"]) {
      const sql = `DELETE FROM ${table}
        WHERE ${inPartition("message")} AND consumer BETWEEN ?2 AND ?3`;
      db.run(sql, partition, 1 - (id + 1) * LONE_IDS, -id * LONE_IDS);
    }
  }
  const owned = db.tuples<Row>(
    `SELECT topic, number, consumer FROM positions JOIN partitions ON id = partition
    WHERE ? IN (owner, assignee)`,
    id,
  );
  for (const [topic, number] of owned) items.push(["work", fromExact(topic), number]);
  db.run("UPDATE positions SET owner = NULL WHERE owner = ?", id);
  for (const table of ["members", "holds", "redrives"]) {
    db.run(`DELETE FROM ${table} WHERE broker = ?`, id);
  }
  db.run("DELETE FROM brokers WHERE id = ?", id);
  for (const group of new Set(owned.map(([, , group]) => group))) {
    for (const { topic, number } of rebalance(db, group)) items.push(["work", topic, number]);
  }
  return items;
}
