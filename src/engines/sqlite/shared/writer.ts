// Every commit on a shared file has the same steps: take the lock, catch up with the other brokers,
// write as a sole owner would, and tell the others. If the lock is taken, it all waits for a later turn.
//
// Invariants:
// - Commands run in the order of their calls, and before any publish that was staged after them.
// - A command commits once. What it leaves unsaved before that goes into the same commit.

import { pace } from "../../../base/pace.ts";
import { Queue } from "../../../base/queue.ts";
import type { MaybePromise } from "../../../storage/engine.ts";
import type { Database } from "../database.ts";
import { type Change, Writer } from "../writer.ts";
import { WriteLock } from "./lock.ts";
import { SharedPartition } from "./partition.ts";
import type { SharedStore } from "./store.ts";

const NOTHING: Change = { unsynced: true, save(): void {}, saved(): void {} };

interface Command {
  readonly synced: boolean;
  /** Does not throw. */
  run(): void;
}

export class SharedWriter extends Writer {
  declare protected readonly appending: Set<SharedPartition>;
  readonly lock: WriteLock;
  readonly #store: SharedStore;
  readonly #commands = new Queue<Command>();
  #busy = false;
  #inCommand = false;
  /** Why the transaction that is under way could not begin. */
  #failure: unknown;
  #afterCommit: (() => void) | undefined;
  #notedReach = false;

  constructor(store: SharedStore) {
    super(store.db, store.host);
    this.#store = store;
    this.lock = new WriteLock(store.db, store.host);
  }

  /** Whether this is called from within a commit, or what follows from one. */
  get busy(): boolean {
    return this.#busy;
  }

  /** Whether a command is running, and has yet to commit. */
  get inCommand(): boolean {
    return this.#inCommand && this.db.inTransaction;
  }

  get hasCommands(): boolean {
    return this.#commands.size > 0;
  }

  get blocked(): boolean {
    return this.lock.waiting;
  }

  /** Has a commit follow, for what the store itself adds to each. */
  nudge(): void {
    this.add(NOTHING);
  }

  /** Has the next commit run `save`. What it writes need not survive a crash of the machine. */
  later(save: () => void): void {
    this.add({ ...NOTHING, save });
  }

  // The transaction.

  /** Returns `false`, and plans another try, if `work` cannot run now. */
  #withLock(synced: boolean, work: () => void): boolean {
    if (this.#busy || this.db.inTransaction) {
      this.plan();
      return false;
    }
    this.#busy = true;
    try {
      if (!this.#begin(!synced && [...this.changes].every(({ unsynced }) => unsynced))) {
        this.plan();
        return false;
      }
      work();
      return true;
    } finally {
      this.#failure = undefined;
      if (!this.blocked) this.lock.free();
      try {
        this.#afterCommit?.();
      } catch (error) {
        this.host.report(error);
      }
      this.#afterCommit = undefined;
      this.#busy = false;
    }
  }

  /** A failure counts as having begun, so that it ends the way of any commit that fails. */
  #begin(unsynced: boolean): boolean {
    const topic = () => [...this.appending][0]?.topic.name;
    try {
      while (this.lock.take(unsynced, topic) && !this.#catchUp()) this.db.rollback();
      if (this.blocked) return false;
      for (const change of this.changes) if (change instanceof SharedPartition) change.prepare();
    } catch (error) {
      this.db.rollback();
      this.#failure = error;
    }
    return true;
  }

  /** Returns `false` if it has used the transaction to update `brokers` or to checkpoint. */
  #catchUp(): boolean {
    const store = this.#store;
    if (store.brokers.needsUpdate) {
      store.updateBrokers();
      return false;
    }
    if (store.checkpoints.runIfDue()) return false;
    store.readNews();
    // The news may be that this broker was taken for dead.
    return !store.brokers.needsUpdate;
  }

  protected override write(work: () => void): void {
    if (!this.db.inTransaction) throw this.#failure;
    try {
      this.db.write(() => {
        work();
        this.#store.beforeCommit();
      });
    } catch (error) {
      this.#store.letters.conclude(false);
      throw error;
    }
    this.#afterCommit = this.#store.committed();
    if (this.#notedReach && this.#store.brokers.id !== 0) {
      this.note(() => this.notes.run("DELETE FROM reaches"), true);
    }
    this.#notedReach = false;
  }

  override commit(work?: () => void): void {
    if (work !== undefined || !this.inCommand) super.commit(work);
  }

  // What is committed.

  /** Runs `work` with the lock, at once if it can. */
  command<T>(work: () => T, synced = true): MaybePromise<T> {
    let result!: T;
    const now = !this.hasCommands && this.#withLock(synced, () => result = this.#run(work));
    if (now) return result;
    return new Promise((resolve, reject) => {
      const run = () => {
        try {
          resolve(this.#run(work));
        } catch (error) {
          reject(error);
        }
      };
      this.#commands.push({ synced, run });
    });
  }

  #run<T>(work: () => T): T {
    if (!this.db.inTransaction) throw this.#failure;
    let result: T;
    this.#inCommand = true;
    try {
      result = work();
    } finally {
      this.#inCommand = false;
      this.#store.consumers.forgetUnstored();
    }
    if (this.db.inTransaction) this.commit();
    return result;
  }

  protected override nextChance(): Promise<unknown> {
    return this.lock.nextChance(this.#store.brokers.alone);
  }

  protected override commitPlanned(): void {
    const commands = this.#commands;
    while (commands.size > 0) {
      if (!this.#withLock(commands.first!.value.synced, () => commands.shift()!.run())) break;
      if (pace() !== undefined) return this.plan();
    }
    if (!this.hasCommands) this.#commitRest();
    if (this.blocked) this.appending.forEach((partition) => partition.dropAborted());
  }

  #commitRest(): void {
    if (this.staging) this.commitPublishes();
    else if (this.changes.size > 0) this.#withLock(false, () => super.flush());
    else this.lock.stopWaiting();
  }

  override commitPublishes(): void {
    if (this.hasCommands) return this.plan();
    this.#withLock(true, () => super.commitPublishes());
  }

  /** Only plans a commit: one made now could open or close topics under the caller. */
  override flush(): void {
    if (this.changes.size > 0) this.plan();
  }

  // Notes.

  override get notes(): Database {
    return this.#store.brokers.sideFile;
  }

  noteReach(partition: number, consumer: number, reach: number): void {
    const sql = "REPLACE INTO reaches VALUES (?, ?, ?)";
    this.note(() => this.notes.run(sql, partition, consumer, reach), true);
    this.#notedReach = true;
  }

  override close(): void {
    this.changes.clear();
    super.close();
    this.lock.stopWaiting();
  }
}
