// A message of a group without order, while this broker has it. Its attempts are recorded in a header
// of a copy in the waiting stream. Once that copy is stored, the delivery is acknowledged.
//
// A job that is in hand for long moves there too. Its copy is due only after the ack wait, and is
// replaced before then. So another member gets it only if this broker is lost.

import type { Thrown } from "../codec/thrown.ts";
import type { Acks } from "./acks.ts";
import type { NatsMessage } from "./client.ts";
import { realNow } from "../clock/clock.ts";
import {
  ascii,
  type DeliveryInfo,
  fieldsOf,
  MAX_FIELD_BYTES,
  metadataOf,
  sizeOf,
} from "./format.ts";
import type { StoredMessage } from "./jetstream.ts";
import { type AttemptsRecord, Lease, waitOf, withLosses } from "./lease.ts";
import type { UnorderedCursor } from "./unordered_cursor.ts";

/** How long a job in hand may keep later messages from being purged. */
const MAX_PINNED_MS = 500;
/** What a copy's headers take besides the key, the user's headers and the error. */
const OWN_BYTES = 240;

export function recordOf({ headers }: NatsMessage | StoredMessage): AttemptsRecord {
  return JSON.parse(headers!.get("Sluice-Attempts"));
}

/** Returns as much of `error` as fits in `room` bytes of a header. */
function shorten(error: Thrown, room: number): Thrown {
  if (ascii(error).length <= room) return error;
  const text = typeof error === "string" ? error : `${error?.name}: ${error?.message}`;
  return text.slice(0, Math.max(0, room) / 6); // A character takes up to six.
}

export class Job extends Lease {
  declare protected readonly cursor: UnorderedCursor;
  /** A member has hundreds of jobs, and one crash must not make them all run one at a time. */
  protected override readonly suspectAt = 2;
  /** Those to the consumer that delivered it. */
  readonly #acks: Acks;
  /** The record that it came with, if it came from the waiting stream. */
  readonly #found: AttemptsRecord | undefined;
  /** The record of its newest copy, and that copy's sequence number once it is stored. */
  #written: AttemptsRecord | undefined;
  #copy: number | undefined;
  #moving = false;

  constructor(
    cursor: UnorderedCursor,
    message: NatsMessage,
    delivery: DeliveryInfo,
    sentBy: number,
    acks: Acks,
    found: AttemptsRecord | undefined,
  ) {
    super(cursor, message, delivery, sentBy, found === undefined && delivery.count === 1);
    this.#acks = acks;
    this.#found = found;
  }

  /** Whether it has been delivered before. */
  get repeated(): boolean {
    return this.#found !== undefined || this.delivery.count > 1;
  }

  protected override read(): Promise<AttemptsRecord> {
    if (this.#found === undefined) return super.read();
    // A copy with a backoff is delivered once to be put off, and once more when it is due.
    const explained = this.#found.backoff ? 2 : 1;
    return Promise.resolve(withLosses(this.#found, this.delivery.count - explained));
  }

  protected override async write(record: AttemptsRecord): Promise<void> {
    const { cursor, message, delivery } = this;
    const metadata = metadataOf(message, delivery);
    const fields = fieldsOf(metadata, { "Sluice-Time": String(metadata.timestamp) });
    const { maxPayload } = cursor.topic.context.link;
    const room = Math.min(MAX_FIELD_BYTES, maxPayload - message.data.length) - sizeOf(fields);
    // Only another client can publish one so large. It stays where it is, as if there were order.
    const tooLarge = message.data.length + sizeOf(fields) + OWN_BYTES > maxPayload;
    if (tooLarge || !cursor.orderHolds) return await super.write(record);
    let stored: AttemptsRecord = { ...record, error: shorten(record.error, room - OWN_BYTES) };
    if (!this.ended) {
      const wait = cursor.ackWait + Math.max(0, waitOf(record));
      stored = withLosses({ ...stored, backoff: [Date.now(), wait] }, 1);
    }
    fields["Sluice-Attempts"] = ascii(stored);
    const start = realNow();
    const first = this.#copy === undefined;
    this.#written = record;
    this.#copy = await cursor.waiting.put(cursor.root + delivery.offset, message.data, fields);
    this.heard(start);
    if (first) this.#acks.add(delivery.reply);
  }

  override renew(now: number): void {
    super.renew(now);
    const pins = this.#found === undefined && this.#written === undefined && !this.#moving;
    if (!pins || now - this.takenAt < MAX_PINNED_MS || this.state !== "taken") return;
    this.#moving = true;
    this.cursor.topic.context.scheduler.run(this.save());
  }

  protected override extend(): Promise<boolean> {
    if (this.#copy === undefined) return super.extend();
    // Each write tells `heard` itself, since this one may give way to another.
    const writing = this.cursor.topic.context.scheduler.run(this.saveRecord(this.#written!));
    return writing.then(() => false);
  }

  /** Has the server forget it. */
  finish(): Promise<unknown> | undefined {
    const writing = this.settled();
    if (this.#written === undefined) return void this.#acks.add(this.delivery.reply);
    return writing!.catch(() => {}).then(() => {
      if (this.#copy === undefined) return this.#acks.add(this.delivery.reply);
      return this.cursor.waiting.remove(this.#copy);
    });
  }

  protected override async redeliver(delay: number): Promise<void> {
    if (this.#copy === undefined) await super.redeliver(delay);
  }
}
