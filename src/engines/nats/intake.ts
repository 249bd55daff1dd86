// Decides whether a publish goes to the outbox or waits in its partition's line.

import type { Ticket } from "../../storage/line.ts";
import type { Topic } from "../../storage/topic.ts";
import type { Janitor } from "./janitor.ts";
import { Outbox, type Sender } from "./outbox.ts";
import type { Partition } from "./partition.ts";
import { type Shared, wakeAll } from "./shared.ts";

/** What the intake needs of its topic. */
export interface Destination extends Pick<Topic, "name" | "config" | "published"> {
  readonly shared: Shared;
  readonly janitor: Janitor;
  look(): Promise<unknown>;
  changed(): void;
}

export class Intake implements Sender {
  readonly outbox: Outbox;
  readonly #topic: Destination;

  constructor(topic: Destination) {
    this.#topic = topic;
    this.outbox = new Outbox(topic.shared.api, topic, this);
  }

  offer(ticket: Ticket, partition: Partition): void {
    if (partition.line.size > 0 || partition.room <= 0) return this.#wait(ticket, partition, false);
    this.outbox.add(ticket, partition);
    const { config: { capacity }, janitor } = this.#topic;
    // Early, so that a steady publisher finds room without a pause.
    if (partition.room === Math.floor(capacity / 2) && partition.room > 100) janitor.hurry();
  }

  #wait(ticket: Ticket, partition: Partition, first: boolean): void {
    const { shared, janitor } = this.#topic;
    const { line } = partition;
    const patient = line.mayJoin(ticket.admission);
    if (!patient) partition.impatient.push(ticket);
    line.join(ticket, first);
    if (line.size === 1) {
      partition.full = false;
      // Batches stop lingering, and a drain stops holding feeds back.
      if (shared.aiming > 0) wakeAll(shared);
      else partition.wake();
    }
    if (line.size === 1 || !patient) janitor.hurry();
  }

  /** Lets in the publishes that there is room for. */
  admit(partition: Partition): void {
    for (let ticket; partition.room > 0 && (ticket = partition.line.shift());) {
      this.outbox.add(ticket, partition);
      this.#topic.janitor.soon();
    }
    if (partition.line.size === 0) partition.impatient = [];
  }

  stored(ticket: Ticket, partition: Partition, offset: number): void {
    const { entry } = ticket;
    entry.id = partition.ids.at(offset);
    entry.partition = partition.index;
    entry.offset = offset;
    partition.end = Math.max(partition.end, offset + 1);
    for (const feed of partition.feeds) feed.expect(offset);
    if (this.#topic.shared.aiming > 0) partition.wake();
    this.#topic.published++;
    this.#topic.janitor.tidy();
    ticket.resolve();
  }

  bounced(tickets: Ticket[], partition: Partition): void {
    partition.room = 0;
    for (const ticket of tickets.reverse()) this.#wait(ticket, partition, true);
    this.#topic.janitor.hurry();
  }
}
