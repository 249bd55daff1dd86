// What this broker knows of one partition. The server has the last word on room, but waiting for
// its refusals would waste a pipeline each time, so publishes are let in on an estimate.

import type { Feed } from "../../storage/follower.ts";
import type { Blocker } from "../../storage/host.ts";
import { Ids } from "../../storage/ids.ts";
import { type Gate, Line, type Ticket } from "../../storage/line.ts";
import type { Topic } from "../../storage/topic.ts";
import type { ConsumerInfo } from "./streams.ts";

/** A feed that a consumer on the server supplies. */
export interface RemoteFeed extends Feed {
  readonly consumer: string;
  readonly follower: Blocker;
  /** This broker has had a message accepted at `offset`. */
  expect(offset: number): void;
  /** Resolves once the server knows all that is settled. Never rejects. */
  sync(): Promise<unknown> | undefined;
  /** Takes in what the server says of the consumer. */
  observe(info: ConsumerInfo): void;
}

export class Partition implements Gate {
  readonly index: number;
  readonly subject: string;
  readonly epoch: string;
  readonly ids: Ids;
  readonly line: Line;
  readonly feeds: Set<RemoteFeed> = new Set();
  /** The offset after the newest message that is known of. */
  end = 0;
  /** How many more publishes should fit. */
  room = 0;
  /** Publishes that have been let in, and those of them that are over, ever. */
  admitted = 0;
  concluded = 0;
  /** Whether a look found it full, and nothing here has been settled since. */
  full = false;
  /** Whether the last look found any consumer, and how many looks there have been. */
  followed = false;
  looks = 0;
  /** Counts the times that something was settled here. */
  releases = 0;
  /** Everything before this is purged. */
  purged = 0;
  /** Publishes that may not wait, but are in the line until a look confirms that it is full. */
  impatient: Ticket[] = [];
  #blockers: Blocker[] = [];

  constructor(topic: Topic, index: number, subject: string, epoch: string) {
    this.index = index;
    this.subject = subject;
    this.epoch = epoch;
    this.ids = new Ids(epoch, index);
    this.line = new Line(topic, this);
  }

  /** Whether publishes wait that may well have room. */
  get undecided(): boolean {
    return this.line.size > 0 && (!this.full || this.impatient.length > 0);
  }

  /** Gives a test of whether the publishes made so far are over, or wait for a subscriber. */
  checkpoint(): () => boolean {
    const { admitted, looks } = this;
    return () =>
      this.followed && this.line.size > 0 && this.looks > looks + 1
        ? this.concluded >= admitted
        : this.concluded === this.admitted && !this.undecided;
  }

  blockers(): Blocker[] {
    return this.#blockers;
  }

  /** A look has found it full, behind `blockers`. `asked` were impatient before it began. */
  block(blockers: Blocker[], current: boolean, asked: number): void {
    this.#blockers = blockers;
    if (current) this.full = true;
    for (const ticket of this.impatient.splice(0, asked)) {
      if (ticket.waiting === undefined) continue;
      ticket.waiting.cancel();
      ticket.reject(this.line.refusal(ticket.admission));
    }
  }

  withdrawn(): void {
    this.wake();
  }

  wake(): void {
    for (const feed of this.feeds) feed.reader?.wake();
  }
}
