import { Buffer } from "node:buffer";
import { cannot } from "../../base/check.ts";
import { RESOLVED } from "../../base/pace.ts";
import { LocalTopic } from "../../log/topic.ts";
import {
  changesOf,
  conflictWith,
  DEFAULT_CONFIG,
  type StatedConfig,
  type TopicConfig,
} from "../../storage/config.ts";
import type { StartPosition, Subscriber } from "../../storage/engine.ts";
import { type Entry, type KeyUse, NO_HEADERS } from "../../storage/entry.ts";
import { randomToken } from "../../storage/ids.ts";
import type { AppendOptions, PendingPublish } from "../../storage/publish_queue.ts";
import { encode, encodeHeaders } from "../codec/codec.ts";
import { hasForgottenKeys, recallKey, trimKeys } from "./keys.ts";
import { type PartitionRow, SqlitePartition } from "./partition.ts";
import { DELETE_STEP } from "./rows.ts";
import { SqliteSchedule } from "./schedule.ts";
import { type Exact, toExact } from "./schema.ts";
import type { SqliteStore } from "./store.ts";
import type { Change } from "./writer.ts";

/** The most that a payload, a key or id, and a message's headers may each take. */
const MAX_BYTES = 16 * 2 ** 20;

/** In the order of their columns. `NULL` is `Infinity`. */
const STORED = [
  "partitions",
  "capacity",
  "retainMessages",
  "retainAge",
  "maxWaiting",
  "idempotencyAge",
  "idempotencyKeys",
] as const;

type Row = { epoch: string; created: number } & Record<typeof STORED[number], number | null>;

/** What a topic's row and the options that a broker has stated come to. */
interface Resolved {
  readonly config: TopicConfig;
  /** Unset if the file does not have the topic. */
  readonly epoch: string | undefined;
  readonly saved: boolean;
  readonly conflict: RangeError | undefined;
}

export function resolve({ db }: SqliteStore, name: string, stated: StatedConfig): Resolved {
  const row = db.get<Row>(
    `SELECT epoch, created, partitions, capacity, retain_messages AS retainMessages,
      retain_age AS retainAge, max_waiting AS maxWaiting, idempotency_age AS idempotencyAge,
      idempotency_keys AS idempotencyKeys FROM topics WHERE name = ?`,
    toExact(name),
  );
  const stored = row && Object.fromEntries(STORED.map((key) => [key, row[key] ?? Infinity]));
  const before = { ...DEFAULT_CONFIG, ...stored, created: row?.created === 1 };
  const changes = changesOf(stated, before);
  const conflict = row && conflictWith(name, changes, before.partitions);
  const config = conflict ? before : { ...before, ...changes };
  const saved = STORED.every((key) => stored?.[key] === config[key]);
  return { config, epoch: row?.epoch, saved, conflict };
}

export class SqliteTopic extends LocalTopic<SqlitePartition> implements Change {
  readonly losesDataIfForgotten = false;
  readonly store: SqliteStore;
  /** Its name as the file has it. */
  readonly exact: Exact;
  #epoch: string;
  #deleted = false;
  /** Whether the file has it at all, and whether as it is configured. */
  #stored: boolean;
  #saved: boolean;
  #conflict: RangeError | undefined;

  /** Reads what is stored of it, and changes nothing. */
  constructor(store: SqliteStore, name: string, stated: StatedConfig) {
    const { config, epoch, saved, conflict } = resolve(store, name, stated);
    super(name, config, store.host);
    this.store = store;
    this.exact = toExact(name);
    this.#epoch = epoch ?? randomToken();
    this.#stored = epoch !== undefined;
    this.#saved = saved;
    this.#conflict = conflict;
    if (epoch === undefined) return;
    const sql = "SELECT * FROM partitions WHERE topic = ?";
    for (const partition of store.db.all<PartitionRow>(sql, this.exact)) {
      const log = this.createPartition(partition.number);
      this.logs[partition.number] = log;
      log.load(partition);
    }
  }

  get epoch(): string {
    return this.#epoch;
  }

  protected get stored(): boolean {
    return this.#stored;
  }

  protected get upToDate(): boolean {
    return this.#saved;
  }

  /** Goes by a row that another broker has written. */
  protected adopt({ config, epoch, saved, conflict }: Resolved): void {
    this.#epoch = epoch!;
    this.#stored = true;
    this.#saved = saved;
    this.#conflict = conflict;
    this.applyConfig(config);
  }

  /** Nothing of a deleted topic is saved any more. */
  get deleted(): boolean {
    return this.#deleted;
  }

  protected markDeleted(): void {
    this.#deleted = true;
  }

  protected createPartition(index: number): SqlitePartition {
    return new SqlitePartition(this, index);
  }

  protected createSchedule(): SqliteSchedule {
    return new SqliteSchedule(this);
  }

  protected override get scheduled(): number {
    return this.schedule.size;
  }

  protected useOf(key: string): KeyUse | undefined {
    return recallKey(this, key);
  }

  override verify(): void {
    if (this.#conflict) throw this.#conflict;
  }

  override append(entry: Entry, options: AppendOptions): PendingPublish | undefined {
    this.prepare(entry);
    return super.append(entry, options);
  }

  /** Encodes an entry that is about to be stored, or throws if it cannot be. */
  prepare(entry: Entry): void {
    const { key, headers, idempotencyKey } = entry;
    this.verify();
    if (key !== undefined) this.checkSize("the key", toExact(key));
    if (headers !== NO_HEADERS) this.checkSize("the headers", encodeHeaders(headers)!);
    if (idempotencyKey !== undefined) this.checkSize("the idempotencyKey", toExact(idempotencyKey));
    entry.encoded ??= encode(entry, this.store.codec, MAX_BYTES);
    if (!this.#saved) this.store.writer.add(this);
  }

  checkSize(what: string, stored: Exact): void {
    const bytes = Buffer.byteLength(stored);
    if (bytes <= MAX_BYTES) return;
    throw new RangeError(
      `${cannot("publish to", this.name)}: ${what} may take ${MAX_BYTES} bytes, got ${bytes}`,
    );
  }

  protected override connect(subscriber: Subscriber, from: StartPosition, named: boolean): void {
    const { store } = this;
    const { writer } = store;
    const { group } = subscriber;
    // As in memory, a publish that had room before `subscribe` is not for the subscriber.
    if (this.#staging) writer.commitPublishes();
    if (group !== undefined && !this.#saved) writer.add(this);
    if (group === undefined || !store.consumers.of(subscriber).reads(this.name)) {
      return super.connect(subscriber, from, named);
    }
    // Each cursor goes to its stored place, not to 0. Nothing is trimmed here, since other stored
    // groups may have yet to attach.
    this.logs.forEach((log) => log.attach(subscriber, 0));
  }

  override planSeek(from: StartPosition): (subscriber: Subscriber) => void {
    if (this.#staging) this.store.writer.commitPublishes();
    return super.planSeek(from);
  }

  protected override saveConfig(config: TopicConfig): void {
    this.store.writer.commit(() => this.#write(config));
    this.#conflict = undefined;
    this.saved();
  }

  save(): void {
    if (!this.#deleted) this.#write(this.config);
  }

  saved(): void {
    this.#stored = this.#saved = true;
  }

  #write(config: TopicConfig): void {
    const values = STORED.map((key) => config[key] === Infinity ? null : config[key]);
    const sql = `REPLACE INTO topics (
      name, epoch, created, partitions, capacity, retain_messages, retain_age, max_waiting,
      idempotency_age, idempotency_keys
    ) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)`;
    this.store.db.run(sql, this.exact, this.epoch, Number(config.created), ...values);
  }

  get #staging(): boolean {
    return this.logs.some((log) => log.staged > 0);
  }

  override flushing(): Promise<void> | undefined {
    const { writer, scheduled } = this.store;
    if (!this.#staging && !scheduled.stagesFor(this)) return super.flushing();
    return writer.planned ?? RESOLVED; // None is planned while the commit is under way.
  }

  override rejectPending(error: () => Error): void {
    super.rejectPending(error);
    this.logs.forEach((log) => log.unstage(error));
  }

  override expire(): void {
    super.expire();
    if (this.store.db.read(() => hasForgottenKeys(this))) this.#trimKeys();
    // It may not be open, and then it may be read from the file again in this very turn.
    if (this.subscribers.size === 0) this.store.writer.flush();
  }

  #trimKeys(): void {
    let more = false;
    this.store.writer.add({
      save: () => more = trimKeys(this, DELETE_STEP) === DELETE_STEP,
      saved: () => more && this.#trimKeys(),
    });
  }

  override forget(): void {
    if (this.dispensable) this.#erase();
    // At once, since the topic may be read from the file again in this very turn.
    this.store.writer.flush();
  }

  /** Whether it has nothing to remember, once its messages are settled. */
  protected get dispensable(): boolean {
    const { db } = this.store;
    const sql = `SELECT 1 FROM scheduled WHERE topic = ?1
      UNION ALL SELECT 1 FROM idempotency_keys WHERE topic = ?1 LIMIT 1`;
    return this.config.retainMessages === 0 && !this.config.created &&
      db.read(() => db.get(sql, this.exact)) === undefined;
  }

  delete(): void {
    this.store.scheduled.flush(); // Or it would bring rows back.
    this.#erase();
    this.store.writer.commit();
  }

  #erase(): void {
    this.#deleted = true;
    this.store.writer.add({ save: () => this.deleteRows(), saved(): void {} });
  }

  /** Inside a commit. */
  protected deleteRows(): void {
    const { db, scheduled } = this.store;
    this.logs.forEach((log) => log.erase());
    scheduled.delete("FROM scheduled WHERE topic = ?", this.exact);
    db.run("DELETE FROM idempotency_keys WHERE topic = ?", this.exact);
    db.run("DELETE FROM topics WHERE name = ?", this.exact);
  }
}
