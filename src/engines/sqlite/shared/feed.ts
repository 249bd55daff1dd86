// A commit adds a row to `changes` that names what it has changed. So a broker finds out what
// others have done with one query, and then reads only that again, however many topics there are.
//
// Steady traffic would add the same row again and again, at the cost of a page each time. So a row
// that names only partitions is not added twice in a row. To make up for that, after any commit a
// broker reads again the partitions that its last known row names.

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
  readonly items: Item[];
  /** By how many rows the table of scheduled messages has changed. */
  readonly scheduled: number;
}

type Row = [version: number, items: string, scheduled: number];

const repeatable = ([kind]: Item): boolean => kind === "work" || kind === "progress";

export class Feed {
  readonly #db: Database;
  /** SQLite's count, which changes when another connection commits. */
  #dataVersion: number;
  /** The newest row that this broker knows of, and its items once it has read or written it. */
  #version: number;
  #newest: string | undefined;
  /** For the next row, by their JSON. */
  readonly #items = new Map<string, Item>();
  /** The row that the commit under way has added. */
  #added: string | undefined;

  constructor(db: Database) {
    this.#db = db;
    this.#dataVersion = this.#readDataVersion();
    this.#version = db.tuples<[number | null]>("SELECT max(version) FROM changes")[0]![0] ?? 0;
  }

  #readDataVersion(): number {
    return this.#db.tuples<[number]>("PRAGMA data_version")[0]![0];
  }

  get hasNews(): boolean {
    return this.#readDataVersion() !== this.#dataVersion;
  }

  /**
   * If others have committed, calls `apply` and returns `true`. It passes no news if some is lost.
   */
  read(apply: (news: News | undefined) => void): boolean {
    const dataVersion = this.#readDataVersion();
    if (dataVersion === this.#dataVersion) return false;
    const sql = "SELECT version, items, scheduled FROM changes WHERE version >= ? ORDER BY version";
    const rows = this.#db.tuples<Row>(sql, this.#version);
    const [version, newest] = rows.at(-1) ?? [0];
    const known = rows[0]?.[0] === this.#version ? rows.shift() : undefined;
    // A broker that knows of no row has missed none if they still begin at 1.
    const complete = known !== undefined || version === rows.length;
    apply(complete ? newsOf(known, rows) : undefined);
    this.#dataVersion = dataVersion;
    this.#version = version;
    this.#newest = newest;
    return true;
  }

  /** Has the next row name `item`. */
  tell(...item: Item): void {
    this.#items.set(JSON.stringify(item), item);
  }

  /** Adds the row, if there is anything new to tell. It is the last write of a commit. */
  write(scheduled: number): void {
    const items = `[${[...this.#items.keys()].join()}]`;
    const repeats = items === this.#newest && scheduled === 0 &&
      [...this.#items.values()].every(repeatable);
    this.#added = repeats || this.#items.size === 0 ? undefined : items;
    if (this.#added) append(this.#db, items, scheduled);
  }

  /** The commit went through, and this broker had caught up before it. */
  committed(): void {
    if (this.#added) {
      this.#version++;
      this.#newest = this.#added;
    }
    this.#items.clear();
  }

  /** Adds a row that this broker, too, will read as news. It need not have caught up. */
  announce(items: readonly Item[]): void {
    append(this.#db, JSON.stringify(items), 0);
    this.#dataVersion = NaN; // Its own commits do not change the count, and this equals none.
  }
}

function newsOf(known: Row | undefined, rows: Row[]): News {
  const parse = (items: string): Item[] => JSON.parse(items);
  const distinct = [...new Set(rows.map(([, items]) => items))];
  return {
    items: [...parse(known?.[1] ?? "[]").filter(repeatable), ...distinct.flatMap(parse)],
    scheduled: rows.reduce((sum, [, , scheduled]) => sum + scheduled, 0),
  };
}

function append(db: Database, items: string, scheduled: number): void {
  const version = db.insert("INSERT INTO changes VALUES (NULL, ?, ?)", items, scheduled);
  if (version % TRIM_STEP === 0) db.run("DELETE FROM changes WHERE version <= ?", version - ROWS);
}
