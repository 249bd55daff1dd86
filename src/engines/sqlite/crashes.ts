// Finds the message that kills its process, so that it runs out of attempts and no other does.
//
// Such a message never reports a failure, and a write before every delivery would be slow. So it
// takes up to three steps, each after a crash:
//
// 1. A group's `reach` is not 0 on opening. That many deliveries are noted in `in_hand` before they
//    are made.
// 2. Rows of `in_hand` are left on opening. If one was alone in hand it is blamed, and spends an
//    attempt. If not, all become suspects.
// 3. A suspect gets a solo run, during which no group that has suspects is handed anything. That
//    has a time limit, since the suspect may be healthy and slow, or wait for another message.
//    So others may be in hand, and then it is blamed only for a second crash in a row in its solo
//    run. The limits grow, so an older killer is unlikely to strike there twice.

import type { Cancel } from "../../base/queue.ts";
import { REAL_TIMERS, startTimer } from "../../base/timer.ts";
import type { Host, Subscriber } from "../../storage/engine.ts";
import type { Database } from "./database.ts";
import type { PlaceWriter } from "./place.ts";
import { ROWID } from "./schema.ts";
import type { Change, Writer } from "./writer.ts";

/** The limit of a solo run, after one unexplained crash in hand, two, and so on. */
const SOLO_MS = [1000, 4000, 16_000, 64_000];

// What a crash would mean for a message in hand: the values of `in_hand.standing`.
const PRESENT = 0;
const SOLO = 1;
const BLAMED = 2;

const CRASH = JSON.stringify(
  { name: "Error", message: "The process ended while the message was in hand", stack: "" },
);
/** After the longest solo run every crash counts, or a slow killer would go on for ever. */
const SPENDS = `(standing = ${BLAMED} OR (NOT ?2 AND crashes >= ${SOLO_MS.length}))`;
/** Takes the error, and whether any is blamed. That clears the rest, and lengthens no solo run. */
const COUNT_CRASH = `UPDATE attempts SET
    spent = spent + ${SPENDS}, error = iif(${SPENDS}, ?1, error), solo = standing > ${PRESENT},
    crashes = iif(standing = ${BLAMED}, max(crashes, 1), iif(?2, 0, crashes + 1))
  FROM in_hand WHERE (attempts.message, attempts.consumer) = (in_hand.message, in_hand.consumer)`;
const WHERE = `WHERE message = ${ROWID} AND consumer = ?`;

/** What the file says of a message that has been in hand in the last crashes. */
export interface Suspicion {
  readonly crashes: number;
  /** Whether the last of them came in its solo run. */
  readonly solo: boolean;
}

/** A row of `in_hand`. */
interface Noted {
  readonly key: [partition: number, offset: number, consumer: number];
  standing: number;
  /** Whether no other message has been in hand beside it. */
  alone: boolean;
  /** While its solo run lasts: the way to end that, and its standing even if it is not alone. */
  solo?: (Cancel & { readonly standing: number }) | undefined;
}

function standingOf({ alone, solo }: Noted): number {
  return alone ? BLAMED : solo?.standing ?? PRESENT;
}

/** Counts a crash for the rows of `in_hand`, which a broker has left behind, inside a commit. */
export function countCrash(db: Database): void {
  const sql = "SELECT max(standing) AS highest FROM in_hand";
  const { highest } = db.get<{ highest: number | null }>(sql)!;
  if (highest === null) return;
  db.run(`INSERT OR IGNORE INTO attempts (message, consumer, spent)
    SELECT message, consumer, 0 FROM in_hand`);
  db.run("UPDATE attempts SET solo = 0 WHERE solo");
  db.run(COUNT_CRASH, CRASH, Number(highest === BLAMED));
  db.run("DELETE FROM in_hand");
}

export class Crashes implements Change {
  readonly #writer: Writer;
  readonly #host: Host;
  /** The cursors that have suspects. */
  readonly #suspicious = new Set<{ subscriber: Subscriber }>();
  readonly #inHand = new Map<PlaceWriter, Map<number, Noted>>();
  /** Those that are no longer in hand, and still have a row. */
  #ended: Noted[] = [];
  /** The one row, ended or not, whose standing is more than `PRESENT`. */
  #foremost: Noted | undefined;

  constructor(writer: Writer, host: Host) {
    this.#writer = writer;
    this.#host = host;
  }

  get #db(): Database {
    return this.#writer.notes;
  }

  /** Notes whether `cursor` has any suspects. */
  setSuspicious(cursor: { subscriber: Subscriber }, suspicious: boolean): void {
    if (suspicious) this.#suspicious.add(cursor);
    else this.#suspicious.delete(cursor);
  }

  /** Whether `overlap` or `ended` may have anything to do. */
  get watching(): boolean {
    return this.#inHand.size > 0 || this.#foremost !== undefined;
  }

  get soloRunning(): boolean {
    return this.#foremost?.solo !== undefined;
  }

  /** Notes a message or a batch that is about to be handed over. A suspect comes by itself. */
  delivered(place: PlaceWriter, offsets: readonly number[], suspicion?: Suspicion): void {
    const alone = offsets.length === 1 && !this.#host.delivering();
    const rows = offsets.map((offset): Noted => {
      return { key: [place.log.id, offset, place.consumer.id], standing: PRESENT, alone };
    });
    const first = rows[0]!;
    if (suspicion) first.solo = this.#startSoloRun(first, suspicion);
    first.standing = standingOf(first);
    const written = this.#writer.note(() => {
      if (!this.#ended.includes(this.#foremost!)) this.#makeWay()?.();
      this.save();
      const sql = `REPLACE INTO in_hand VALUES (${ROWID}, ?, ?)`;
      for (const { key, standing } of rows) this.#db.run(sql, ...key, standing);
    });
    if (written) this.saved();
    const byOffset = this.#inHand.get(place) ?? new Map();
    this.#inHand.set(place, byOffset);
    for (const row of rows) byOffset.set(row.key[1], row);
    if (first.standing > PRESENT) this.#foremost = first;
  }

  /** A message that is not noted is about to be handed over. */
  overlap(): void {
    const write = this.#makeWay();
    if (write) this.#writer.note(write, true);
  }

  /** The foremost message is not alone. Returns the write that says so, if its standing falls. */
  #makeWay(): (() => void) | undefined {
    const row = this.#foremost;
    if (row === undefined) return undefined;
    row.alone = false;
    const standing = standingOf(row);
    if (standing === row.standing) return undefined;
    row.standing = standing;
    if (standing === PRESENT) this.#foremost = undefined;
    return () => this.#db.run(`UPDATE in_hand SET standing = ? ${WHERE}`, standing, ...row.key);
  }

  #startSoloRun(row: Noted, { crashes, solo }: Suspicion): Noted["solo"] {
    const subscribers = new Set([...this.#suspicious].map(({ subscriber }) => subscriber));
    const suspensions = [...subscribers].map((subscriber) => subscriber.suspend());
    const cancel = () => {
      row.solo = undefined;
      timer.cancel();
      for (const suspension of suspensions) suspension.cancel();
    };
    // Once the longest has not helped, it is no use holding the group up for that long again.
    const timer = startTimer(SOLO_MS[crashes - 1] ?? SOLO_MS[0]!, () => {
      cancel();
      if (!row.alone) this.overlap();
    }, REAL_TIMERS);
    return { cancel, standing: solo ? BLAMED : SOLO };
  }

  /** The attempt at a message has ended, and the process lives. */
  ended(place: PlaceWriter, offset: number): void {
    const byOffset = this.#inHand.get(place);
    const row = byOffset?.get(offset);
    if (row === undefined) return;
    byOffset!.delete(offset);
    if (byOffset!.size === 0) this.#inHand.delete(place);
    row.solo?.cancel();
    this.#ended.push(row);
    this.#writer.add(this);
  }

  /** Ends what one cursor has in hand, or what any has. */
  release(only?: PlaceWriter): void {
    for (const place of only ? [only] : [...this.#inHand.keys()]) {
      for (const offset of this.#inHand.get(place)?.keys() ?? []) this.ended(place, offset);
    }
  }

  save(): void {
    for (const { key } of this.#ended) this.#db.run(`DELETE FROM in_hand ${WHERE}`, ...key);
  }

  saved(): void {
    if (this.#ended.includes(this.#foremost!)) this.#foremost = undefined;
    this.#ended = [];
  }
}
