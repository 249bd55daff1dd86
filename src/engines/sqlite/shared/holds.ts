// What lone subscriptions hold of one partition. A broker may have thousands, so it stores only the
// least of their places: one row of `holds` for those that publishers wait for, and one for those that
// skip.

import type { LocalCursor } from "../../../log/cursor.ts";
import { type Exact, fromExact, toExact } from "../schema.ts";
import { SharedCursor } from "./cursor.ts";
import type { SharedPartition } from "./partition.ts";
import { type Standby, type StandbyPlace, standIn } from "./standby.ts";

interface Row extends StandbyPlace {
  readonly broker: number;
  readonly skips: number;
  readonly name: Exact;
}

const INSERT = "INSERT OR IGNORE INTO holds VALUES (?, ?, ?, ?, ?, ?)";
const OWN = "WHERE partition = ? AND broker = ?";

export class Holds {
  readonly #log: SharedPartition;
  /** By broker, kind, and the name of the slowest. */
  readonly #others = new Map<string, Standby>();
  /** The least frontier in this broker's rows, as of the last `follow`. */
  #own: number | undefined;
  /** Whether this broker may have rows. */
  #written = false;

  constructor(log: SharedPartition) {
    this.#log = log;
  }

  get own(): number | undefined {
    return this.#own;
  }

  /** The slowest lone subscription of each other broker. */
  get others(): Standby[] {
    return [...this.#others.values()];
  }

  /** Reads the rows again. */
  follow(): void {
    const log = this.#log;
    const { db, brokers } = log.topic.store;
    const gone = new Map(this.#others);
    this.#own = undefined;
    for (const row of db.all<Row>("SELECT * FROM holds WHERE partition = ?", log.id)) {
      if (row.broker === brokers.id) {
        this.#own = Math.min(this.#own ?? Infinity, row.frontier);
        this.#written = true;
      } else {
        const name = fromExact(row.name);
        const key = `${row.broker} ${row.skips} ${name}`;
        if (gone.delete(key)) this.#others.get(key)!.follow(row);
        else this.#others.set(key, standIn(log, name, row.skips === 1, row));
      }
    }
    for (const [key, standby] of gone) {
      this.#others.delete(key);
      standby.close();
    }
  }

  /** The partition is new, so it holds its messages for those who have yet to hear of it. */
  seed(): void {
    const { id, topic: { name, store: { db, brokers, members } } } = this.#log;
    for (const reader of members.readersOf(0, name)) {
      if (reader.broker === brokers.id) continue;
      db.run(INSERT, id, reader.broker, reader.skips, 0, 0, reader.name);
    }
    this.follow();
  }

  /** Writes this broker's rows, inside a commit. */
  save(): void {
    const log = this.#log;
    const { db, brokers } = log.topic.store;
    const key = [log.id, brokers.id];
    if (log.topic.evicted) {
      // It had settled everything, and its patterns go on holding whatever comes.
      const sql =
        `UPDATE holds SET frontier = max(frontier, ?), progress = max(progress, ?) ${OWN}`;
      db.run(sql, log.end, log.end, ...key);
    }
    if (!log.topic.open) return;
    if (this.#written) db.run(`DELETE FROM holds ${OWN}`, ...key);
    for (const skips of [false, true]) {
      let frontier = Infinity;
      let slowest: LocalCursor | undefined;
      for (const cursor of log.cursors()) {
        const { group, skips: itSkips } = cursor.subscriber;
        if (!(cursor instanceof SharedCursor) || group || itSkips !== skips) continue;
        frontier = Math.min(frontier, cursor.hold);
        if (cursor.progress < (slowest?.progress ?? Infinity)) slowest = cursor;
      }
      if (slowest === undefined) continue;
      const { progress, subscriber: { name } } = slowest;
      db.run(INSERT, ...key, Number(skips), frontier, progress, toExact(name));
      this.#written = true;
    }
  }
}
