// A group's stored place in one partition, and the attempts it has spent there.
//
// A message that kills its process never reports a failure, and a commit before every hand-over
// would be slow. So the file has a `reach` that no hand-over passes, and a clean stop takes it
// back. If it is still ahead on opening, the messages below it are suspects, and only their
// attempts are committed before they are handed over.

import { packThrown, unpackThrown } from "../codec/thrown.ts";
import type { Entry } from "../../storage/entry.ts";
import type { Ledger } from "../../storage/follower.ts";
import { type Exact, toExact } from "./schema.ts";
import type { StoredLog } from "./shared.ts";
import type { Note } from "./writer.ts";

/** How far the reach is set ahead. */
const LEASE = 1000;
const WHERE = "WHERE topic = ? AND number = ? AND group_name = ?";
const CRASH = JSON.stringify(
  { name: "Error", message: "The process ended while the message was in hand", stack: "" },
);

interface Spent {
  spent: number;
  /** As JSON. */
  error: string;
}

function load(log: StoredLog, group: string): { settled: number; reach: number } | undefined {
  const { shared: { db }, exact } = log.topic;
  return db.get(`SELECT settled, reach FROM positions ${WHERE}`, exact, log.index, toExact(group));
}

export function storedPosition(log: StoredLog, group: string): number {
  return Math.min(Math.max(load(log, group)?.settled ?? 0, log.start), log.end);
}

export class Position implements Ledger, Note {
  readonly #log: StoredLog;
  readonly #group: string;
  readonly #key: [Exact, number, Exact];
  readonly #attempts = new Map<number, Spent>();
  /** The offsets whose attempts the file has yet to learn of. */
  readonly #changed = new Set<number>();
  /** Messages before this may have been in hand in a crash. */
  readonly #suspects: number = 0;
  #settled: number;
  #reach = 0;
  #noted = false;
  #closed = false;

  constructor(log: StoredLog, group: string, settled: number) {
    const { shared: { db, groups }, exact } = log.topic;
    this.#log = log;
    this.#group = group;
    this.#key = [exact, log.index, toExact(group)];
    this.#settled = settled;
    if (!groups.has(group) || log.end === 0) {
      this.#note();
      return;
    }
    this.#reach = this.#suspects = Math.min(load(log, group)?.reach ?? 0, log.end);
    const sql = `SELECT offset, spent, error FROM attempts ${WHERE}`;
    for (const row of db.all<Spent & { offset: number }>(sql, ...this.#key)) {
      if (row.offset >= settled) this.#attempts.set(row.offset, row);
      else this.#changed.add(row.offset);
    }
  }

  withAttempts(entry: Entry): Entry {
    const known = this.#attempts.get(entry.offset);
    if (known === undefined || entry.spent !== undefined) return entry;
    return { ...entry, spent: known.spent, error: unpackThrown(JSON.parse(known.error)) };
  }

  begin({ offset, spent = 0 }: Entry): void {
    if (offset < this.#suspects) this.#set(offset, { spent: spent + 1, error: CRASH });
    else if (offset < this.#reach) return;
    const { leases, writer } = this.#log.topic.shared;
    this.#reach = Math.max(this.#reach, offset + LEASE);
    leases.add(this);
    this.#note();
    writer.flush();
  }

  update({ offset, spent, error }: Entry): void {
    this.#set(offset, spent ? { spent, error: JSON.stringify(packThrown(error)) } : undefined);
  }

  finish({ offset }: Entry): void {
    if (this.#attempts.size > 0) this.#set(offset, undefined);
  }

  #set(offset: number, spent: Spent | undefined): void {
    if (spent !== undefined) this.#attempts.set(offset, spent);
    else if (!this.#attempts.delete(offset)) return;
    this.#changed.add(offset);
    this.#note();
  }

  moveTo(settled: number): void {
    if (settled === this.#settled) return;
    this.#settled = settled;
    this.#note();
  }

  surrender(): void {
    this.#reach = 0;
    this.#log.topic.shared.leases.delete(this);
    this.#note();
  }

  close(): void {
    this.surrender();
    this.#closed = true;
  }

  #note(): void {
    if (this.#noted || this.#closed) return;
    this.#noted = true;
    this.#log.topic.shared.writer.note(this);
  }

  save(): void {
    const { shared: { db, groups }, deleted } = this.#log.topic;
    if (deleted || !groups.has(this.#group)) return;
    db.run(
      "REPLACE INTO positions VALUES (?, ?, ?, ?, ?)",
      ...this.#key,
      this.#settled,
      this.#reach,
    );
    for (const offset of this.#changed) {
      const known = this.#attempts.get(offset);
      const values = [...this.#key, offset];
      if (known === undefined) db.run(`DELETE FROM attempts ${WHERE} AND offset = ?`, ...values);
      else {
        const sql = "REPLACE INTO attempts VALUES (?, ?, ?, ?, ?, ?)";
        db.run(sql, ...values, known.spent, known.error);
      }
    }
  }

  saved(): void {
    this.#noted = false;
    // A commit can come between the founding of a group and its own row.
    if (!this.#log.topic.shared.groups.has(this.#group)) this.#note();
    else if (this.#changed.size > 0) this.#changed.clear();
  }
}
