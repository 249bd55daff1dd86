import { SETTLED } from "../../base/pace.ts";
import { decode } from "../codec/codec.ts";
import type { Entry } from "../../storage/entry.ts";
import type { Follower } from "../../storage/follower.ts";
import { LocalFeed } from "../../log/feed.ts";
import { Position } from "./position.ts";
import { contentOf, type ContentRow, MAX_OFFSET, RANGE } from "./schema.ts";
import type { StoredLog } from "./shared.ts";

/** A page ends at whichever of these it reaches first. It is all that a backlog costs in heap. */
const PAGE_ROWS = 256;
const PAGE_BYTES = 65_536;

const SELECT = `SELECT id & ${MAX_OFFSET} AS offset, timestamp, key, headers, payload ${RANGE}`;
const WEIGH = `SELECT total(length(payload)) + total(length(headers)) + total(length(key)) AS bytes
  ${RANGE}`;

/** Reads a partition from the file, a page at a time. */
export class SqliteFeed extends LocalFeed<StoredLog> {
  /** Only a group has one. */
  readonly ledger: Position | undefined;
  /** The rows that are fetched and unread, newest first. */
  #page: ContentRow[] = [];
  /** The size of the last page. */
  #rows = 8;

  constructor(log: StoredLog, follower: Follower, position: number) {
    super(log, follower, position);
    this.ledger = follower.shared && new Position(log, follower.shared.name, position);
  }

  protected read(offset: number): Entry | undefined {
    let row = this.#page.pop();
    while (row !== undefined && row[0] < offset) row = this.#page.pop(); // Skipped.
    return this.#load(offset, row, true);
  }

  reread(offset: number): Entry | undefined {
    return this.#load(offset, undefined, false);
  }

  #load(offset: number, row: ContentRow | undefined, paged: boolean): Entry | undefined {
    const { log } = this;
    const { shared: { db, codec }, name, config } = log.topic;
    try {
      row ??= paged
        ? this.#fetch(offset)
        : db.tuples<ContentRow>(SELECT, log.id, offset, log.id, offset)[0];
      if (row?.[0] !== offset) throw new Error(`offset ${offset} is missing`);
      const entry = decode(
        contentOf(row, log.ids.at(offset), name, log.index),
        codec,
        config.clone,
      );
      return this.ledger?.withAttempts(entry) ?? entry;
    } catch (cause) {
      this.rest();
      SETTLED.then(() => {
        this.follower.fail(db.failure("read", cause));
        this.reader.wake(); // A member that joins later tries again.
      });
    }
  }

  #fetch(offset: number): ContentRow | undefined {
    const { id, end, topic } = this.log;
    const { db } = topic.shared;
    let rows = Math.min(this.#rows * 2, PAGE_ROWS, end - offset);
    const range = () => [id, offset, id, offset + rows - 1];
    // Weighing first is cheaper than iterating, which costs three times as much as `all`.
    while (rows > 1 && db.get<{ bytes: number }>(WEIGH, ...range())!.bytes > PAGE_BYTES) rows >>= 1;
    this.#rows = rows;
    this.#page = db.tuples<ContentRow>(SELECT, ...range()).reverse();
    return this.#page.pop();
  }

  override release(settled: number, hold: number): void {
    this.ledger?.moveTo(settled);
    super.release(settled, hold);
  }

  rest(): boolean {
    this.#page = [];
    return false;
  }

  override close(): void {
    this.ledger?.close();
    super.close();
  }
}
