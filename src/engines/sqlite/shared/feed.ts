// Each commit adds a row to `changes` that names what it has changed. So a broker finds out what
// others have done with one query, and then reads only that again, however many topics there are.

import type { Database } from "../database.ts";

/** The table keeps about this many rows. A broker that is further behind reads everything again. */
const ROWS = 4096;
const TRIM_STEP = 256;

export type Item =
  | [kind: "brokers" | "members" | "letters" | "redrives"]
  | [kind: "topic" | "group" | "schedule", name: string]
  /** `"work"` is new messages or a change of hands, which matter even where the topic is not open. */
  | [kind: "progress" | "work" | "starved", topic: string, partition: number];

export interface News {
  /** Unset if some are lost. */
  readonly items: Item[] | undefined;
  /** By how many rows the table of scheduled messages has changed. */
  readonly scheduled: number;
}

export class Feed {
  readonly #db: Database;
  /** This broker knows of every commit up to this one. */
  #version: number;
  /** For the next row, as JSON. */
  readonly #items = new Set<string>();

  constructor(db: Database) {
    this.#db = db;
    this.#version = db.tuples<[number | null]>("SELECT max(version) FROM changes")[0]![0] ?? 0;
  }

  get hasNews(): boolean {
    return this.#db.get("SELECT 1 FROM changes WHERE version > ?", this.#version) !== undefined;
  }

  /** Calls `apply` with what others have committed, if anything. Returns whether they have. */
  read(apply: (news: News) => void): boolean {
    const sql = "SELECT version, items, scheduled FROM changes WHERE version > ? ORDER BY version";
    const rows = this.#db.tuples<[number, string, number]>(sql, this.#version);
    if (rows.length === 0) return false;
    const complete = rows[0]![0] === this.#version + 1;
    // Steady traffic repeats the same few rows.
    const distinct = [...new Set(rows.map(([, items]) => items))];
    apply({
      items: complete ? distinct.flatMap((items) => JSON.parse(items)) : undefined,
      scheduled: rows.reduce((sum, [, , scheduled]) => sum + scheduled, 0),
    });
    this.#version = rows.at(-1)![0];
    return true;
  }

  /** Has the next row name `item`. */
  tell(...item: Item): void {
    this.#items.add(JSON.stringify(item));
  }

  /** Adds the row, if there is anything to tell. It is the last write of a commit. */
  write(scheduled: number): void {
    if (this.#items.size > 0) append(this.#db, [...this.#items], scheduled);
  }

  /** The commit went through, and this broker had caught up before it. */
  committed(): void {
    if (this.#items.size === 0) return;
    this.#version++;
    this.#items.clear();
  }
}

/** Adds a row that this broker, too, will read as news. */
export function announce(db: Database, items: readonly Item[]): void {
  append(db, items.map((item) => JSON.stringify(item)), 0);
}

function append(db: Database, items: string[], scheduled: number): void {
  const sql = "INSERT INTO changes VALUES (NULL, ?, ?)";
  const version = db.insert(sql, `[${items.join()}]`, scheduled);
  if (version % TRIM_STEP === 0) db.run("DELETE FROM changes WHERE version <= ?", version - ROWS);
}
