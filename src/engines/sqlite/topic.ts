import { encode } from "../codec/codec.ts";
import type { Entry } from "../../storage/entry.ts";
import type { Follower, StartPosition } from "../../storage/follower.ts";
import { randomToken } from "../../storage/ids.ts";
import type { Admission, Ticket } from "../../storage/line.ts";
import { changesOf, DEFAULT_CONFIG, type Stated, type TopicConfig } from "../../storage/topic.ts";
import { LocalTopic } from "../../log/topic.ts";
import { type PartitionRow, SqlitePartition } from "./partition.ts";
import { storedPosition } from "./position.ts";
import { type Exact, toExact } from "./schema.ts";
import type { Shared } from "./shared.ts";
import type { Note } from "./writer.ts";

const MAX_PAYLOAD_BYTES = 16 * 2 ** 20;

/** In the order of their columns. `NULL` is `Infinity`. */
const STORED = ["partitions", "capacity", "retainMessages", "retainAge", "maxWaiting"] as const;

type Row = { epoch: string; created: number } & Record<typeof STORED[number], number | null>;

export class SqliteTopic extends LocalTopic<SqlitePartition> implements Note {
  readonly shared: Shared;
  readonly epoch: string;
  readonly exact: Exact;
  deleted = false;
  /** Whether the file has it as it is configured. */
  #current: boolean;
  #conflict: RangeError | undefined;

  /** Reads what is stored of it, and changes nothing. */
  constructor(shared: Shared, name: string, stated: Stated) {
    const exact = toExact(name);
    const row = shared.db.get<Row>(
      `SELECT epoch, created, partitions, capacity, retain_messages AS retainMessages,
        retain_age AS retainAge, max_waiting AS maxWaiting FROM topics WHERE name = ?`,
      exact,
    );
    const stored = row && Object.fromEntries(STORED.map((key) => [key, row[key] ?? Infinity]));
    super(name, { ...DEFAULT_CONFIG, ...stored, created: row?.created === 1 }, shared.host);
    this.shared = shared;
    this.exact = exact;
    this.epoch = row?.epoch ?? randomToken();
    const changes = changesOf(stated, this.config);
    this.#conflict = row && this.conflictWith(changes, this.config.partitions);
    if (!this.#conflict) this.config = { ...this.config, ...changes };
    this.#current = STORED.every((key) => stored?.[key] === this.config[key]);
    const sql = "SELECT id, number, start FROM partitions WHERE topic = ?";
    for (const partition of row ? shared.db.all<PartitionRow>(sql, exact) : []) {
      (this.logs[partition.number] = this.createPartition(partition.number)).load(partition);
    }
  }

  protected createPartition(index: number): SqlitePartition {
    return new SqlitePartition(this, index);
  }

  override verify(): void {
    if (this.#conflict) throw this.#conflict;
  }

  override append(entry: Entry, admission: Admission): Ticket | undefined {
    this.verify();
    entry.encoded = encode(entry, this.shared.codec, MAX_PAYLOAD_BYTES);
    if (!this.#current) this.shared.writer.note(this);
    return super.append(entry, admission);
  }

  protected override connect(follower: Follower, from: StartPosition, named: boolean): void {
    const { db, groups, writer } = this.shared;
    const group = follower.shared?.name;
    // As in memory, a publish that had room before `subscribe` is not for the subscriber.
    if (this.#staging) writer.commitPublishes();
    if (group !== undefined && !this.#current) writer.note(this);
    if (group === undefined || !groups.has(group)) return super.connect(follower, from, named);
    // Nothing is trimmed here, since other stored groups may have yet to attach.
    db.read(() => this.logs.forEach((log) => log.attach(follower, storedPosition(log, group))));
  }

  protected override keep(config: TopicConfig): void {
    this.shared.writer.commit(() => this.#write(config));
    this.#conflict = undefined;
  }

  save(): void {
    if (!this.deleted) this.#write(this.config);
  }

  saved(): void {
    this.#current = true;
  }

  #write(config: TopicConfig): void {
    const values = STORED.map((key) => config[key] === Infinity ? null : config[key]);
    const sql = "REPLACE INTO topics VALUES (?, ?, ?, ?, ?, ?, ?, ?)";
    this.shared.db.run(sql, this.exact, this.epoch, Number(config.created), ...values);
  }

  get #staging(): boolean {
    return this.logs.some((log) => log.staged > 0);
  }

  override settling(): Promise<void> | undefined {
    return this.#staging ? this.shared.writer.planned : super.settling();
  }

  override turnAway(error: () => Error): void {
    super.turnAway(error);
    this.logs.forEach((log) => log.unstage(error));
  }

  override forget(): void {
    if (this.config.retainMessages === 0 && !this.config.created) this.#erase();
    // At once, since the topic may be read from the file again in this very turn.
    this.shared.writer.flush();
  }

  delete(): void {
    this.#erase();
    this.shared.writer.commit();
  }

  #erase(): void {
    const { db, writer } = this.shared;
    const save = () => {
      this.logs.forEach((log) => log.erase());
      db.run("DELETE FROM topics WHERE name = ?", this.exact);
      for (const table of ["partitions", "positions", "attempts"]) {
        db.run(`DELETE FROM ${table} WHERE topic = ?`, this.exact);
      }
    };
    this.deleted = true;
    writer.note({ save, saved(): void {} });
  }
}
