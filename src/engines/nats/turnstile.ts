import { onAbort } from "../../base/abort.ts";
import { type Cancel, Queue } from "../../base/queue.ts";
import type { Ticket } from "../../storage/line.ts";

/** Must not throw or reject. */
type Step = () => Promise<unknown> | void;

/**
 * Keeps the calls on a topic in the order they were made, though some need round trips. While
 * one of those is under way, everything after it queues.
 */
export class Turnstile {
  busy = false;
  readonly #steps = new Queue<Step>();
  readonly #tickets = new Set<Ticket>();

  add(step: Step): Cancel {
    const place = this.#steps.push(step);
    if (!this.busy) this.#run();
    return place;
  }

  /** Queues a publish behind a call. It is `waiting` until `step` or an abort cancels that. */
  hold(ticket: Ticket, step: Step): void {
    const { signal } = ticket.admission;
    const watch = signal && onAbort(signal, () => this.#reject(ticket, signal.reason));
    const place = this.add(step);
    this.#tickets.add(ticket);
    ticket.waiting = {
      cancel: () => {
        ticket.waiting = undefined;
        this.#tickets.delete(ticket);
        place.cancel();
        watch?.cancel();
      },
    };
  }

  turnAway(error: () => Error): void {
    for (const ticket of this.#tickets) this.#reject(ticket, error());
  }

  #reject(ticket: Ticket, error: unknown): void {
    ticket.waiting!.cancel();
    ticket.reject(error);
  }

  async #run(): Promise<void> {
    this.busy = true;
    for (let step; (step = this.#steps.shift());) {
      const pending = step();
      if (pending) await pending;
    }
    this.busy = false;
  }
}
