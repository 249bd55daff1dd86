import type { SQLInputValue } from "node:sqlite";
import type { Database } from "./database.ts";
import type { SqliteTopic } from "./topic.ts";
import type { Writer } from "./writer.ts";

interface Write extends PromiseWithResolvers<boolean> {
  topic: SqliteTopic;
  /** Whether it inserts a row, which needs its topic stored. */
  readonly inserts: boolean;
  readonly run: (topic: SqliteTopic) => boolean;
  result?: boolean;
}

/** The table of scheduled messages: its size, and the writes that wait for the next commit. */
export class ScheduledTable {
  readonly #db: Database;
  readonly #writer: Writer;
  #writes: Write[] = [];
  #topics = new Set<SqliteTopic>();
  /** Unset until it is needed, and after a commit has failed. */
  #count: number | undefined;
  /** By how much the commit that is under way changes that. */
  #change = 0;

  constructor(db: Database, writer: Writer) {
    this.#db = db;
    this.#writer = writer;
  }

  get count(): number {
    return this.#count ??= this.#db.tuples<[number]>("SELECT count(*) FROM scheduled")[0]![0];
  }

  countOf({ exact }: SqliteTopic): number {
    const sql = "SELECT count(*) FROM scheduled WHERE topic = ?";
    return this.#db.read(() => this.#db.tuples<[number]>(sql, exact))[0]![0];
  }

  /** Whether writes wait for the next commit. */
  get staging(): boolean {
    return this.#writes.length > 0;
  }

  /** The topics that have staged writes. */
  get topics(): ReadonlySet<SqliteTopic> {
    return this.#topics;
  }

  stagesFor(topic: SqliteTopic): boolean {
    return this.#topics.has(topic);
  }

  /** Runs `run` in the next commit, after its publishes, and resolves with what it returns. */
  write(topic: SqliteTopic, run: Write["run"], inserts = false): Promise<boolean> {
    const write = { topic, inserts, run, ...Promise.withResolvers<boolean>() };
    this.#writes.push(write);
    this.#topics.add(topic);
    this.#writer.plan();
    return write.promise;
  }

  insertsFor(topic: SqliteTopic): boolean {
    return this.#writes.some((write) => write.inserts && write.topic === topic);
  }

  /** Has the staged writes of a deleted topic go to its successor, in their order. */
  redirect(from: SqliteTopic, to: SqliteTopic): void {
    for (const write of this.#writes) if (write.topic === from) write.topic = to;
    this.#topics.delete(from);
    this.#topics.add(to);
  }

  flush(): void {
    if (this.staging) this.#writer.commitPublishes();
  }

  // Inside a commit.

  /** `rows` is SQL from `FROM` on. Returns how many were deleted. */
  delete(rows: string, ...values: SQLInputValue[]): number {
    const count = this.#db.run(`DELETE ${rows}`, ...values);
    this.inserted(-count);
    return count;
  }

  deleteRow(sequence: number): number {
    return this.delete("FROM scheduled WHERE sequence = ?", sequence);
  }

  inserted(count: number): void {
    this.#change += count;
    this.adjustCount(count);
  }

  /** Returns by how many rows this commit has changed the table. */
  takeChange(): number {
    const change = this.#change;
    this.#change = 0;
    return change;
  }

  /** This broker or another has changed the table by `count` rows, or by an unknown number. */
  adjustCount(count: number | undefined): void {
    if (this.#count !== undefined) this.#count = count === undefined ? count : this.#count + count;
  }

  runWrites(): void {
    for (const write of this.#writes) write.result = write.run(write.topic);
  }

  // After a commit.

  rolledBack(): void {
    this.#change = 0;
    this.#count = undefined;
  }

  /** The commit of the writes is over, and has failed if there is an `error`. */
  conclude(error: Error | undefined): void {
    const writes = this.#writes;
    const topics = this.#topics;
    this.#writes = [];
    this.#topics = new Set();
    for (const { resolve, reject, result } of writes) {
      if (error) reject(error);
      else resolve(result!);
    }
    for (const { schedule } of topics) schedule.plan();
  }
}
