// Finds the message that kills its process, so that it runs out of attempts and no other does.
//
// Such a message never reports a failure, and a write before every delivery would be slow. So it
// takes up to three steps, each after a crash:
//
// 1. A position's `reach` is still ahead on opening. Each message below it is noted in `in_hand`
//    before it is handed over. The reach is kept short, so that there are few.
// 2. Rows of `in_hand` are left on opening. A message that was alone in hand is `blamed`, and
//    spends an attempt. All of them count a crash, which makes them suspects.
// 3. A suspect gets a turn, during which nothing else is handed over, so that it is alone. A turn
//    has a time limit, since the suspect may be healthy and slow, or be waiting for another message.

import type { Cancel } from "../../base/queue.ts";
import { REAL_TIMERS, startTimer } from "../../base/timer.ts";
import type { Host } from "../../storage/engine.ts";
import type { Database } from "./database.ts";
import type { Position } from "./position.ts";
import { ROWID } from "./schema.ts";
import type { Change, Writer } from "./writer.ts";

/** The limit of a turn, after the first crash in hand, the second, and so on. */
const TURN_MS = [1000, 4000, 16_000, 64_000];
/** After this many, a crash in its turn counts even if others were in hand before the turn began. */
const LIKELY_AFTER = 2;

const CRASH = JSON.stringify(
  { name: "Error", message: "The process ended while the message was in hand", stack: "" },
);
/** Once the turns are used up every crash counts, or a slow killer would go on for ever. */
const COUNTS = `(excluded.spent OR crashes >= ${TURN_MS.length})`;
const COUNT_CRASHES = `
  INSERT INTO attempts (message, consumer, spent, crashes, error)
    SELECT message, consumer, blamed, 1, iif(blamed, ?1, NULL) FROM in_hand WHERE true
  ON CONFLICT (message, consumer) DO UPDATE SET crashes = crashes + 1, spent = spent + ${COUNTS},
    error = iif(${COUNTS}, ?1, error)`;
const WHERE = `WHERE message = ${ROWID} AND consumer = ?`;

/** A row of `in_hand`. */
interface Mark {
  readonly key: [partition: number, offset: number, consumer: number];
  turn?: Cancel | undefined;
}

export class Crashes implements Change {
  readonly #db: Database;
  readonly #writer: Writer;
  readonly #host: Host;
  readonly #inHand = new Map<Position, Map<number, Mark>>();
  /** Those that are no longer in hand, and still have a row. */
  #ended: Mark[] = [];
  #blamed: Mark | undefined;

  constructor(db: Database, writer: Writer, host: Host) {
    this.#db = db;
    this.#writer = writer;
    this.#host = host;
  }

  /** Counts a crash for what the last broker had in hand, inside a commit. */
  recover(): void {
    this.#db.run(COUNT_CRASHES, CRASH);
    this.#db.run("DELETE FROM in_hand");
  }

  /** Whether a message is noted as in hand. If not, `overlap` and `ended` have nothing to do. */
  get watching(): boolean {
    return this.#inHand.size > 0;
  }

  /** Notes a message or a batch that is about to be handed over, after `crashes` crashes in hand. */
  delivered(position: Position, offsets: readonly number[], crashes: number): void {
    const marks = offsets.map((offset): Mark => ({
      key: [position.log.id, offset, position.consumer.id],
    }));
    const alone = marks.length === 1 && (crashes >= LIKELY_AFTER || !this.#host.delivering());
    const noted = this.#writer.note(() => {
      this.#unblame();
      this.save();
      const sql = `REPLACE INTO in_hand VALUES (${ROWID}, ?, ?)`;
      for (const { key } of marks) this.#db.run(sql, ...key, Number(alone));
    });
    if (noted) this.saved();
    const byOffset = this.#inHand.get(position) ?? new Map();
    this.#inHand.set(position, byOffset);
    for (const mark of marks) byOffset.set(mark.key[1], mark);
    this.#blamed = alone ? marks[0] : undefined;
    if (crashes > 0) marks[0]!.turn = this.#startTurn(crashes);
  }

  /** A message that is not noted is about to be handed over, so no other is alone. */
  overlap(): void {
    if (this.#blamed !== undefined) this.#writer.note(() => this.#unblame(), true);
    this.#blamed = undefined;
  }

  #unblame(): void {
    if (this.#blamed) this.#db.run(`UPDATE in_hand SET blamed = 0 ${WHERE}`, ...this.#blamed.key);
  }

  #startTurn(crashes: number): Cancel {
    let suspension: Cancel | undefined = this.#host.suspend();
    const cancel = () => {
      timer.cancel();
      suspension?.cancel();
      suspension = undefined;
    };
    const timer = startTimer(TURN_MS[crashes - 1] ?? TURN_MS[0]!, cancel, REAL_TIMERS);
    return { cancel };
  }

  /** The attempt at a message has ended, and the process lives. */
  ended(position: Position, offset: number): void {
    const byOffset = this.#inHand.get(position);
    const mark = byOffset?.get(offset);
    if (mark === undefined) return;
    byOffset!.delete(offset);
    if (byOffset!.size === 0) this.#inHand.delete(position);
    if (this.#blamed === mark) this.#blamed = undefined;
    mark.turn?.cancel();
    this.#ended.push(mark);
    this.#writer.add(this);
  }

  /** Ends what `position` has in hand, or what any has. */
  release(position?: Position): void {
    for (const holder of position ? [position] : [...this.#inHand.keys()]) {
      for (const offset of this.#inHand.get(holder)?.keys() ?? []) this.ended(holder, offset);
    }
  }

  save(): void {
    for (const { key } of this.#ended) this.#db.run(`DELETE FROM in_hand ${WHERE}`, ...key);
  }

  saved(): void {
    this.#ended = [];
  }
}
