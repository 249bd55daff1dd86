// A group's stored place in one partition, and the attempts it has spent there.
//
// A message that kills its process never reports a failure, and a commit before every delivery
// would be slow. So the file has a `reach`, an offset some way ahead that no delivery passes, and a
// clean stop resets it. If it is still ahead on opening, the process crashed, and any message below
// it may be the cause. Only those have their attempts committed before they are delivered.

import type { Entry } from "../../storage/entry.ts";
import { packThrown, unpackThrown } from "../codec/thrown.ts";
import type { SqlitePartition } from "./partition.ts";
import { type Exact, toExact } from "./schema.ts";
import type { Change } from "./writer.ts";

/** How far the reach is set ahead. */
const REACH_AHEAD = 1000;
const WHERE = "WHERE topic = ? AND number = ? AND group_name = ?";
const CRASH = JSON.stringify(
  { name: "Error", message: "The process ended while the message was in hand", stack: "" },
);

interface Spent {
  spent: number;
  /** As JSON. */
  error: string;
}

function load(log: SqlitePartition, group: string): { settled: number; reach: number } | undefined {
  const { store: { db }, exact } = log.topic;
  return db.get(`SELECT settled, reach FROM positions ${WHERE}`, exact, log.index, toExact(group));
}

export function storedPosition(log: SqlitePartition, group: string): number {
  return Math.min(Math.max(load(log, group)?.settled ?? 0, log.start), log.end);
}

export class Position implements Change {
  readonly #log: SqlitePartition;
  readonly #group: string;
  readonly #key: [Exact, number, Exact];
  readonly #attempts = new Map<number, Spent>();
  /** The offsets whose attempts the file has yet to learn of. */
  readonly #changed = new Set<number>();
  /** Messages before this may have been in hand in a crash. */
  readonly #suspectBefore: number = 0;
  #settled: number;
  #reach = 0;
  #unsaved = false;
  #closed = false;

  constructor(log: SqlitePartition, group: string, settled: number) {
    const { store, exact } = log.topic;
    this.#log = log;
    this.#group = group;
    this.#key = [exact, log.index, toExact(group)];
    this.#settled = settled;
    if (!store.hasGroup(group) || log.end === 0) {
      this.#markUnsaved();
      return;
    }
    this.#reach = Math.min(load(log, group)?.reach ?? 0, log.end);
    this.#suspectBefore = this.#reach;
    const sql = `SELECT offset, spent, error FROM attempts ${WHERE}`;
    for (const row of store.db.all<Spent & { offset: number }>(sql, ...this.#key)) {
      if (row.offset >= settled) this.#attempts.set(row.offset, row);
      else this.#changed.add(row.offset);
    }
  }

  withAttempts(entry: Entry): Entry {
    const known = this.#attempts.get(entry.offset);
    if (known === undefined || entry.spent !== undefined) return entry;
    return { ...entry, spent: known.spent, error: unpackThrown(JSON.parse(known.error)) };
  }

  delivered({ offset, spent = 0 }: Entry): void {
    if (offset < this.#suspectBefore) this.#set(offset, { spent: spent + 1, error: CRASH });
    else if (offset < this.#reach) return;
    const { store } = this.#log.topic;
    this.#reach = Math.max(this.#reach, offset + REACH_AHEAD);
    store.setReaching(this, true);
    this.#markUnsaved();
    store.writer.flush();
  }

  failed({ offset, spent, error }: Entry): void {
    this.#set(offset, spent ? { spent, error: JSON.stringify(packThrown(error)) } : undefined);
  }

  settled({ offset }: Entry): void {
    if (this.#attempts.size > 0) this.#set(offset, undefined);
  }

  #set(offset: number, spent: Spent | undefined): void {
    if (spent !== undefined) this.#attempts.set(offset, spent);
    else if (!this.#attempts.delete(offset)) return;
    this.#changed.add(offset);
    this.#markUnsaved();
  }

  moveTo(settled: number): void {
    if (settled === this.#settled) return;
    this.#settled = settled;
    this.#markUnsaved();
  }

  dropReach(): void {
    this.#reach = 0;
    this.#log.topic.store.setReaching(this, false);
    this.#markUnsaved();
  }

  close(): void {
    this.dropReach();
    this.#closed = true;
  }

  #markUnsaved(): void {
    if (this.#unsaved || this.#closed) return;
    this.#unsaved = true;
    this.#log.topic.store.writer.add(this);
  }

  save(): void {
    const { store, deleted } = this.#log.topic;
    const { db } = store;
    if (deleted || !store.hasGroup(this.#group)) return;
    db.run(
      "REPLACE INTO positions VALUES (?, ?, ?, ?, ?)",
      ...this.#key,
      this.#settled,
      this.#reach,
    );
    for (const offset of this.#changed) {
      const known = this.#attempts.get(offset);
      const values = [...this.#key, offset];
      if (known === undefined) {
        db.run(`DELETE FROM attempts ${WHERE} AND offset = ?`, ...values);
      } else {
        const sql = "REPLACE INTO attempts VALUES (?, ?, ?, ?, ?, ?)";
        db.run(sql, ...values, known.spent, known.error);
      }
    }
  }

  saved(): void {
    this.#unsaved = false;
    // A commit can come between a new group's subscribing and the saving of its row.
    if (!this.#log.topic.store.hasGroup(this.#group)) this.#markUnsaved();
    else if (this.#changed.size > 0) this.#changed.clear();
  }
}
