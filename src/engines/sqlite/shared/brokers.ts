import { randomToken } from "../../../storage/ids.ts";
import type { Database } from "../database.ts";
import type { Feed, Item } from "./feed.ts";
import { clearUp, removeBroker, removeDead } from "./leftovers.ts";
import { SideFiles } from "./side_file.ts";

/** This broker's row of `brokers`, and what it knows of the others. */
export class Brokers {
  readonly #db: Database;
  readonly #files: SideFiles;
  /** Ids are reused, and this tells one broker's row from its successor's. */
  readonly #token = randomToken();
  #id = 0;
  #sideFile: Database | undefined;
  #others: number[] = [];
  #someDead = false;

  constructor(db: Database) {
    this.#db = db;
    this.#files = new SideFiles(db);
  }

  /** 0 until it is listed. */
  get id(): number {
    return this.#id;
  }

  get sideFile(): Database {
    return this.#sideFile!;
  }

  get alone(): boolean {
    return this.#others.length === 0;
  }

  isAlive(id: number): boolean {
    return this.#files.isAlive(id);
  }

  /** Whether `update` has to come before this broker writes anything else. */
  get needsUpdate(): boolean {
    return this.#id === 0 || this.#someDead;
  }

  probe(): void {
    this.#someDead ||= this.#others.some((id) => !this.isAlive(id));
  }

  /** Reads the table again. Returns `false` if this broker has been taken for dead. */
  reload(): boolean {
    const rows = this.#db.tuples<[number, string]>("SELECT id, token FROM brokers");
    this.#others = rows.filter(([, token]) => token !== this.#token).map(([id]) => id);
    if (this.#id === 0 || rows.length > this.#others.length) return true;
    this.unlock();
    return false;
  }

  /** Removes the dead and lists this broker, in the open transaction. Returns what that changed. */
  update(feed: Feed): Item[] {
    const db = this.#db;
    const joins = this.#id === 0;
    let items: Item[] = [];
    try {
      db.write(() => {
        const sql = "SELECT id FROM brokers WHERE token != ?";
        const others = db.tuples<[number]>(sql, this.#token).map(([id]) => id);
        const alive = others.filter((id) => this.isAlive(id));
        const dead = others.filter((id) => !alive.includes(id));
        items = dead.flatMap((id) => removeDead(db, this.#files, id));
        if (joins) this.#join(alive);
        if (joins || dead.length > 0) feed.announce([["brokers"], ...items]);
      });
    } catch (error) {
      if (joins) this.unlock();
      throw error;
    }
    this.#someDead = false;
    return items;
  }

  #join(others: number[]): void {
    const db = this.#db;
    if (others.length === 0) {
      clearUp(db);
      // An owner does not keep the counters.
      db.run(`UPDATE counters SET
        partition = max(partition, coalesce((SELECT max(id) FROM partitions), 0)),
        consumer = max(consumer, coalesce((SELECT max(id) FROM groups), 0)),
        sequence = max(sequence, coalesce((SELECT max(s.sequence) FROM scheduled s), 0))`);
    }
    // The lowest free id, so that the next broker takes over the file if this commit is cut short.
    let id = 1;
    while (others.includes(id)) id++;
    this.#sideFile = this.#files.create(id);
    this.#id = id;
    db.run("INSERT INTO brokers VALUES (?, ?)", id, this.#token);
  }

  /** Takes this broker off the list, inside its last commit. Returns what that changes. */
  leave(): Item[] {
    const id = this.#id;
    this.unlock();
    this.#files.remove(id);
    return removeBroker(this.#db, id);
  }

  /** From now on the others take this broker for dead. */
  unlock(): void {
    this.#sideFile?.close();
    this.#sideFile = undefined;
    this.#id = 0;
  }
}
