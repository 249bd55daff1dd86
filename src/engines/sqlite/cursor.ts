import { RESOLVED } from "../../base/pace.ts";
import { LocalCursor } from "../../log/cursor.ts";
import type { Subscriber } from "../../storage/engine.ts";
import type { Entry } from "../../storage/entry.ts";
import { decode } from "../codec/codec.ts";
import type { SqlitePartition } from "./partition.ts";
import { Position } from "./position.ts";
import { contentOf, type ContentRow, MAX_OFFSET, RANGE } from "./schema.ts";

/** A page ends at whichever of these it reaches first. No more of a backlog is in memory. */
const PAGE_ROWS = 256;
const PAGE_BYTES = 65_536;

const SELECT = `SELECT id & ${MAX_OFFSET} AS offset, timestamp, key, headers, payload ${RANGE}`;
const SELECT_BYTES =
  `SELECT total(length(payload)) + total(length(headers)) + total(length(key)) AS bytes
  ${RANGE}`;

/** Reads a partition from the file, a page at a time. */
export class SqliteCursor extends LocalCursor<SqlitePartition> {
  /** Only a group's position is stored. */
  readonly #stored: Position | undefined;
  /** The rows that are fetched and unread, newest first. */
  #page: ContentRow[] = [];
  /** The size of the last page. */
  #rows = 8;

  constructor(log: SqlitePartition, subscriber: Subscriber, position: number) {
    super(log, subscriber, position);
    this.#stored = subscriber.group && new Position(log, subscriber.group.name, position);
  }

  protected read(offset: number): Entry | undefined {
    let row = this.#page.pop();
    while (row !== undefined && row[0] < offset) row = this.#page.pop(); // Those were skipped.
    return this.#load(offset, row, true);
  }

  override reread(offset: number): Entry | undefined {
    return this.#load(offset, undefined, false);
  }

  /** Decodes `row`. Without one, it fetches the row, and if `paged`, the page that it begins. */
  #load(offset: number, row: ContentRow | undefined, paged: boolean): Entry | undefined {
    const { log } = this;
    const { store: { db, codec }, name, config } = log.topic;
    try {
      row ??= paged
        ? this.#fetchPage(offset)
        : db.tuples<ContentRow>(SELECT, log.id, offset, log.id, offset)[0];
      if (row?.[0] !== offset) throw new Error(`offset ${offset} is missing`);
      const content = contentOf(row, log.ids.at(offset), name, log.index);
      const entry = decode(content, codec, config.clone);
      return this.#stored?.withAttempts(entry) ?? entry;
    } catch (cause) {
      this.#page = [];
      RESOLVED.then(() => {
        this.subscriber.fail(db.failure("read", cause));
        this.listener.wake(); // A member that joins later tries again.
      });
    }
  }

  /** Returns the first row of the new page. */
  #fetchPage(offset: number): ContentRow | undefined {
    const { id, end, topic } = this.log;
    const { db } = topic.store;
    let rows = Math.min(this.#rows * 2, PAGE_ROWS, end - offset);
    const range = () => [id, offset, id, offset + rows - 1];
    const bytes = () => db.get<{ bytes: number }>(SELECT_BYTES, ...range())!.bytes;
    // Asking for the size first is cheaper than stopping midway, since iterating over rows costs
    // three times as much as fetching them all.
    while (rows > 1 && bytes() > PAGE_BYTES) rows >>= 1;
    this.#rows = rows;
    this.#page = db.tuples<ContentRow>(SELECT, ...range()).reverse();
    return this.#page.pop();
  }

  override delivered(entry: Entry): void {
    this.#stored?.delivered(entry);
  }

  override failed(entry: Entry): void {
    this.#stored?.failed(entry);
  }

  override settled(entry: Entry): void {
    this.#stored?.settled(entry);
  }

  override commit(offset: number): void {
    this.#stored?.moveTo(offset);
    super.commit(offset);
  }

  /** No one is reading, so the page need not take up memory. */
  override handBack(delay: number): boolean {
    this.#page = [];
    return super.handBack(delay);
  }

  override close(): void {
    this.#stored?.close();
    super.close();
  }
}
