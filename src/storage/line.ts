import { onAbort } from "../base/abort.ts";
import { type Cancel, Place, Queue } from "../base/queue.ts";
import { type Entry, type Receipt, receiptOf } from "./entry.ts";
import { topicFull } from "./errors.ts";
import type { Blocker, Host, Wait } from "./host.ts";

/** The terms on which a publish asks to be accepted. */
export interface Admission {
  readonly wait?: boolean | undefined;
  readonly signal?: AbortSignal | undefined;
  /** Handles a rejection synchronously, in time to withdraw the publishes behind it. */
  readonly failed?: ((error: unknown) => void) | undefined;
}

/** A publish that is not yet accepted. */
export class Ticket {
  readonly entry: Entry;
  readonly admission: Admission;
  readonly promise: Promise<Receipt>;
  /** Set while it waits for room, rather than just for storage. */
  waiting: Cancel | undefined;
  #resolve!: (receipt: Receipt) => void;
  #reject!: (error: unknown) => void;

  constructor(entry: Entry, admission: Admission) {
    this.entry = entry;
    this.admission = admission;
    this.promise = new Promise((resolve, reject) => {
      this.#resolve = resolve;
      this.#reject = reject;
    });
  }

  /** The entry has been stamped. */
  resolve(): void {
    this.#resolve(receiptOf(this.entry));
  }

  reject(error: unknown): void {
    this.#reject(error);
    if (this.admission.failed === undefined) return;
    this.promise.catch(() => {});
    this.admission.failed(error);
  }
}

/** What the lines of one topic share. */
export interface Venue {
  readonly name: string;
  readonly host: Host;
  readonly config: { readonly maxWaiting: number };
  waiting: number;
}

/** What a {@linkcode Line} needs to know of its partition. */
export interface Gate {
  readonly index: number;
  blockers(): Blocker[];
  /** A publish has left the line without being accepted. */
  withdrawn(): void;
}

/** The publishes that wait for room in one partition, in the order they were made. */
export class Line implements Wait {
  readonly who = "Publishers are";
  readonly #topic: Venue;
  readonly #gate: Gate;
  readonly #tickets = new Queue<Ticket>();
  #admitted = 0;
  #stall: Cancel | undefined;

  constructor(topic: Venue, gate: Gate) {
    this.#topic = topic;
    this.#gate = gate;
  }

  get size(): number {
    return this.#tickets.size;
  }

  get newest(): Ticket | undefined {
    return this.#tickets.last?.value;
  }

  mayJoin(admission: Admission): boolean {
    return admission.wait !== false && this.#topic.waiting < this.#topic.config.maxWaiting;
  }

  /** The error for a publish that may not join. */
  refusal(admission: Admission): Error {
    return topicFull(
      this.#topic.name,
      this.#gate.index,
      this.blockers().map(({ name }) => name),
      admission.wait === false ? undefined : this.#topic.config.maxWaiting,
    );
  }

  /** An abort takes the ticket out of the line, and leaves nothing behind. */
  join(ticket: Ticket, first = false): Ticket {
    const { signal } = ticket.admission;
    const place = this.#tickets[first ? "prepend" : "append"](new Place(ticket));
    const watch = signal && onAbort(signal, () => {
      ticket.waiting!.cancel();
      ticket.reject(signal.reason);
      this.#gate.withdrawn();
    });
    this.#topic.waiting++;
    this.#stall ??= this.#topic.host.watch(this);
    ticket.waiting = {
      cancel: () => {
        ticket.waiting = undefined;
        place.cancel();
        watch?.cancel();
        this.#topic.waiting--;
        if (this.size > 0) return;
        this.#stall!.cancel();
        this.#stall = undefined;
      },
    };
    return ticket;
  }

  /** Takes out the oldest ticket. */
  shift(): Ticket | undefined {
    for (let ticket; (ticket = this.#tickets.first?.value);) {
      ticket.waiting!.cancel();
      const { signal } = ticket.admission;
      if (!signal?.aborted) return this.#admitted++, ticket;
      // The same abort made room, by ending a subscription, before it reached this ticket.
      ticket.reject(signal.reason);
    }
  }

  turnAway(error: () => Error): void {
    if (this.size === 0) return;
    for (let ticket; (ticket = this.shift());) ticket.reject(error());
    this.#gate.withdrawn();
  }

  backlog(): number {
    return -this.#admitted;
  }

  blockers(): Blocker[] {
    return this.#gate.blockers();
  }
}
