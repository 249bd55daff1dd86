import { Buffer } from "node:buffer";
import { cannot } from "../../base/check.ts";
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

export class SqliteTopic extends LocalTopic<SqlitePartition> implements Change {
  readonly losesDataIfForgotten = false;
  readonly store: SqliteStore;
  readonly epoch: string;
  /** Its name as the file has it. */
  readonly exact: Exact;
  #deleted = false;
  /** Whether the file has it as it is configured. */
  #saved: boolean;
  #conflict: RangeError | undefined;

  /** Reads what is stored of it, and changes nothing. */
  constructor(store: SqliteStore, name: string, stated: StatedConfig) {
    const exact = toExact(name);
    const row = store.db.get<Row>(
      `SELECT epoch, created, partitions, capacity, retain_messages AS retainMessages,
        retain_age AS retainAge, max_waiting AS maxWaiting, idempotency_age AS idempotencyAge,
        idempotency_keys AS idempotencyKeys FROM topics WHERE name = ?`,
      exact,
    );
    const stored = row && Object.fromEntries(STORED.map((key) => [key, row[key] ?? Infinity]));
    const before = { ...DEFAULT_CONFIG, ...stored, created: row?.created === 1 };
    const changes = changesOf(stated, before);
    const conflict = row && conflictWith(name, changes, before.partitions);
    super(name, conflict ? before : { ...before, ...changes }, store.host);
    this.store = store;
    this.exact = exact;
    this.epoch = row?.epoch ?? randomToken();
    this.#conflict = conflict;
    this.#saved = STORED.every((key) => stored?.[key] === this.config[key]);
    if (row === undefined) return;
    const sql = "SELECT * FROM partitions WHERE topic = ?";
    for (const partition of store.db.all<PartitionRow>(sql, exact)) {
      const log = this.createPartition(partition.number);
      this.logs[partition.number] = log;
      log.load(partition);
    }
  }

  /** Nothing of a deleted topic is saved any more. */
  get deleted(): boolean {
    return this.#deleted;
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
  }

  save(): void {
    if (!this.#deleted) this.#write(this.config);
  }

  saved(): void {
    this.#saved = true;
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
    return this.#staging || scheduled.stagesFor(this) ? writer.planned : super.flushing();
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
    const { db } = this.store;
    const sql = `SELECT 1 FROM scheduled WHERE topic = ?1
      UNION ALL SELECT 1 FROM idempotency_keys WHERE topic = ?1 LIMIT 1`;
    const keepsMore = () => db.read(() => db.get(sql, this.exact)) !== undefined;
    if (this.config.retainMessages === 0 && !this.config.created && !keepsMore()) this.#erase();
    // At once, since the topic may be read from the file again in this very turn.
    this.store.writer.flush();
  }

  delete(): void {
    this.store.scheduled.flush(); // Or it would bring rows back.
    this.#erase();
    this.store.writer.commit();
  }

  #erase(): void {
    const { db, writer, scheduled } = this.store;
    const save = () => {
      this.logs.forEach((log) => log.erase());
      scheduled.delete("FROM scheduled WHERE topic = ?", this.exact);
      db.run("DELETE FROM idempotency_keys WHERE topic = ?", this.exact);
      db.run("DELETE FROM topics WHERE name = ?", this.exact);
    };
    this.#deleted = true;
    writer.add({ save, saved(): void {} });
  }
}
