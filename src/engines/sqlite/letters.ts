import type { DeadLetterFilter, LetterStore } from "../../storage/engine.ts";
import { type Letter, type LetterRef, refOf } from "../../storage/entry.ts";
import { decode, encodeHeaders } from "../codec/codec.ts";
import { packThrown, unpackThrown } from "../codec/thrown.ts";
import {
  contentOf,
  type ContentRow,
  type Exact,
  fromExact,
  toExact,
  toNullable,
} from "./schema.ts";
import type { SqliteStore } from "./store.ts";

export const BY_KEY = "WHERE message_id = ? AND subscription = ?";

const COLUMNS = "number, attempts, failed_at, error, offset, timestamp, key, headers, payload";

type Row = [number, number, number, string, ...ContentRow];
type RefRow = [messageId: string, topic: Exact, subscription: Exact, id: number];

export function keyOf({ id, subscription }: LetterRef): [string, Exact] {
  return [id, toExact(subscription)];
}

export class SqliteLetters implements LetterStore {
  readonly #store: SqliteStore;
  readonly #onWrite: ((letters: readonly LetterRef[]) => void) | undefined;
  #count: number | undefined;

  /** `onWrite` is called inside each commit that stores or deletes letters. */
  constructor(store: SqliteStore, onWrite?: (letters: readonly LetterRef[]) => void) {
    this.#store = store;
    this.#onWrite = onWrite;
  }

  count(): number {
    const { db } = this.#store;
    this.#count ??= db.read(() => db.get<{ n: number }>("SELECT count(*) n FROM letters")!.n);
    return this.#count;
  }

  /** Another broker has changed the table. */
  changed(): void {
    this.#count = undefined;
  }

  put(letter: Letter, capacity: number): boolean {
    const { db, writer } = this.#store;
    const { entry } = letter;
    const key = keyOf(refOf(letter));
    const before = this.count();
    const replaces = db.read(() => db.get(`SELECT 1 FROM letters ${BY_KEY}`, ...key)) !== undefined;
    if (!replaces && before >= capacity) return false;
    writer.commit(() => {
      this.#onWrite?.([refOf(letter)]);
      db.run(
        "REPLACE INTO letters VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        ...key,
        toExact(entry.topic),
        entry.partition,
        entry.offset,
        entry.timestamp,
        letter.attempts,
        letter.failedAt,
        JSON.stringify(packThrown(letter.error)),
        toNullable(entry.key),
        encodeHeaders(entry.headers),
        entry.encoded!,
      );
    });
    this.#count = replaces ? before : before + 1;
    return true;
  }

  *scan({ id, topic, subscription }: DeadLetterFilter, size: () => number): Iterable<LetterRef[]> {
    const { db } = this.#store;
    const conditions = Object.entries({ message_id: id, topic, subscription })
      .filter((pair): pair is [string, string] => pair[1] !== undefined);
    const where = conditions.map(([column]) => `AND ${column} = ?`).join(" ");
    const values = conditions.map(([, text]) => toExact(text));
    const sql = `SELECT message_id, topic, subscription, id FROM letters
      WHERE id > ? AND id <= ? ${where} ORDER BY id LIMIT ?`;
    const newest = db.read(() => db.tuples<[number]>("SELECT max(id) FROM letters"))[0]![0];
    let after = 0;
    while (true) {
      const wanted = size();
      const rows = db.read(() => db.tuples<RefRow>(sql, after, newest, ...values, wanted));
      yield rows.map((row) => (
        { id: row[0], topic: fromExact(row[1]), subscription: fromExact(row[2]) }
      ));
      if (rows.length < wanted) return;
      after = rows.at(-1)![3];
    }
  }

  get(letter: LetterRef): Letter | undefined {
    const { db, codec, host } = this.#store;
    const { id, topic, subscription } = letter;
    return db.read(() => {
      const [row] = db.tuples<Row>(`SELECT ${COLUMNS} FROM letters ${BY_KEY}`, ...keyOf(letter));
      if (row === undefined) return undefined;
      const [partition, attempts, failedAt, error, ...content] = row;
      const entry = decode(contentOf(content, id, topic, partition), codec, host.clones(topic));
      return { entry, subscription, error: unpackThrown(JSON.parse(error)), attempts, failedAt };
    });
  }

  delete(letters: readonly LetterRef[]): number {
    if (letters.length === 0) return 0;
    const { db, writer } = this.#store;
    const before = this.count();
    let deleted = 0;
    writer.commit(() => {
      this.#onWrite?.(letters);
      for (const letter of letters) {
        deleted += db.run(`DELETE FROM letters ${BY_KEY}`, ...keyOf(letter));
      }
    });
    this.#count = before - deleted;
    return deleted;
  }
}
