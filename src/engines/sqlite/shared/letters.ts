// A letter is redriven by a broker that has its subscription. A row of `redrives` asks that broker to,
// and hides the letter from the others until it is settled, or that broker lets go of it or dies.

import { RESOLVED } from "../../../base/pace.ts";
import type { DeadLetterFilter, LetterStore } from "../../../storage/engine.ts";
import { type Letter, letterKey, type LetterRef } from "../../../storage/entry.ts";
import { BY_KEY, keyOf, SqliteLetters } from "../letters.ts";
import { type Exact, fromExact } from "../schema.ts";
import type { SharedStore } from "./store.ts";

export class SharedLetters implements LetterStore {
  readonly #store: SharedStore;
  readonly #table: SqliteLetters;
  /** The letters whose row this broker has acted on. */
  readonly #taken = new Map<string, LetterRef>();
  /** Those of them whose row the commit under way deletes. */
  readonly #ending: string[] = [];
  /** Those that are settled or removed, and wait for the lock. */
  readonly #deleting = new Set<string>();

  constructor(store: SharedStore) {
    this.#store = store;
    this.#table = new SqliteLetters(store, (letters) => {
      store.feed.tell("letters");
      for (const letter of letters) this.#endRedrive(letter);
    });
  }

  /** Another broker has stored or deleted letters. */
  changed(): void {
    this.#table.changed();
  }

  count(): number {
    return this.#table.count() - this.redrivenByOthers();
  }

  redrivenByOthers(): number {
    const { db, brokers } = this.#store;
    const sql = "SELECT count(*) FROM redrives WHERE broker != ?";
    return db.read(() => db.tuples<[number]>(sql, brokers.id))[0]![0];
  }

  put(letter: Letter, capacity: number): Promise<boolean> {
    return this.#write(() => this.#table.put(letter, capacity));
  }

  *scan(filter: DeadLetterFilter, size: () => number): Iterable<LetterRef[]> {
    for (const page of this.#table.scan(filter, size)) {
      yield page.filter((letter) => !this.#redrivenElsewhere(letter));
    }
  }

  #redrivenElsewhere(letter: LetterRef): boolean {
    const { db, brokers } = this.#store;
    const sql = `SELECT 1 FROM redrives ${BY_KEY} AND broker != ?`;
    return db.read(() => db.get(sql, ...keyOf(letter), brokers.id)) !== undefined;
  }

  get(letter: LetterRef): Letter | undefined {
    return this.#table.get(letter);
  }

  delete(letters: readonly LetterRef[]): Promise<number> {
    const keys = letters.map(letterKey);
    for (const key of keys) this.#deleting.add(key);
    return this.#write(() => this.#table.delete(letters))
      .finally(() => keys.forEach((key) => this.#deleting.delete(key)));
  }

  /** It waits a microtask: a commit applies others' changes, and the caller is inside an ack or nack. */
  #write<T>(work: () => T): Promise<T> {
    return RESOLVED.then(() => this.#store.writer.command(work));
  }

  // Redriving.

  /** Has each letter redriven, here if it can be. It needs the lock. Returns how many are. */
  redrive(letters: readonly LetterRef[]): number {
    const { db, brokers, feed, host, writer } = this.#store;
    const found = new Map<string, number | undefined>();
    const own: LetterRef[] = [];
    let others = 0;
    writer.commit(() => {
      for (const letter of letters) {
        const stored = db.get(`SELECT 1 FROM letters ${BY_KEY}`, ...keyOf(letter));
        if (!stored || this.#redrivenElsewhere(letter) || host.redriving(letter)) continue;
        if (this.#deleting.has(letterKey(letter))) continue;
        const asked = `${letter.subscription}\n${letter.topic}`;
        if (!found.has(asked)) found.set(asked, this.#brokerFor(letter));
        const broker = found.get(asked);
        if (broker === undefined) continue;
        db.run("REPLACE INTO redrives VALUES (?, ?, ?)", ...keyOf(letter), broker);
        if (broker === brokers.id) own.push(letter);
        else others++;
      }
      if (others > 0) feed.tell("redrives");
    });
    return others + own.filter((letter) => this.#take(letter)).length;
  }

  #brokerFor({ subscription, topic }: LetterRef): number | undefined {
    const { brokers, host, members } = this.#store;
    if (host.reads(subscription, topic)) return brokers.id;
    return members.brokersWith(subscription, topic)
      .find((id) => id !== brokers.id && brokers.isAlive(id));
  }

  /** Redrives what others have asked this broker to. */
  takeRequests(): void {
    const { db, brokers } = this.#store;
    const sql = `SELECT message_id, topic, subscription
      FROM redrives JOIN letters USING (message_id, subscription) WHERE broker = ? ORDER BY id`;
    for (const [id, topic, subscription] of db.tuples<[string, Exact, Exact]>(sql, brokers.id)) {
      const letter = { id, topic: fromExact(topic), subscription: fromExact(subscription) };
      if (!this.#taken.has(letterKey(letter))) this.#take(letter);
    }
  }

  #take(letter: LetterRef): boolean {
    this.#taken.set(letterKey(letter), letter);
    return this.#store.host.redrive(letter);
  }

  /** Gives the others back the letters that are no longer on their way here, as when a member left. */
  returnUnwanted(): void {
    const { host, writer } = this.#store;
    const unwanted = () => [...this.#taken.values()].filter((letter) => !host.redriving(letter));
    if (unwanted().length === 0) return;
    // One that is settled is not on its way either, but it is deleted before this change is saved.
    writer.later(() => {
      if (!writer.hasCommands) unwanted().forEach((letter) => this.#endRedrive(letter));
    });
  }

  #endRedrive(letter: LetterRef): void {
    this.#store.db.run(`DELETE FROM redrives ${BY_KEY}`, ...keyOf(letter));
    this.#ending.push(letterKey(letter));
  }

  /** A commit is over. If it has failed, the rows that it deleted are there again. */
  conclude(committed: boolean): void {
    for (const key of this.#ending.splice(0)) if (committed) this.#taken.delete(key);
  }
}
