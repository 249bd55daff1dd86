// Invariants:
// - Receivers wait only while the buffer is empty, and senders only while it is full.
// - Both wait at once only when one select offers both, and it never pairs with itself,
//   because pairing is done by a newcomer and a select polls before it waits.
// - A waiter leaves its queue before it is called, and a closed channel has none.

import { type Cancel, Queue } from "../base/queue.ts";
import { Ring } from "../base/ring.ts";
import { type Case, DONE, PENDING, type Waiter } from "./case.ts";
import { closedToReceiver, closedToSender } from "./errors.ts";

interface Sender<T> {
  readonly value: T;
  readonly waiter: Waiter<undefined>;
}

/** A channel without promises or argument checks. As a case, it receives. */
export class Chan<T> implements Case<T> {
  readonly capacity: number;
  readonly buffer: Ring<T> = new Ring();
  readonly receivers: Queue<Waiter<T>> = new Queue();
  #senders: Queue<Sender<T>> | undefined;
  /** Once closed: the reason, or nothing if none was given. */
  closure: [reason?: unknown] | undefined;

  constructor(capacity: number) {
    this.capacity = capacity;
  }

  /** Sends if that needs no wait. The channel must be open. */
  offer(value: T): boolean {
    if (this.receivers.size > 0) this.receivers.shift()!.resolve(value);
    else if (this.buffer.size < this.capacity) this.buffer.push(value);
    else return false;
    return true;
  }

  /** Follows a fruitless `offer`. */
  waitToSend(value: T, waiter: Waiter<undefined>): Cancel {
    return (this.#senders ??= new Queue()).push({ value, waiter });
  }

  ready(): boolean {
    return this.buffer.size > 0 || this.#senders?.first !== undefined ||
      this.closure !== undefined;
  }

  poll(): T | typeof PENDING | typeof DONE {
    const sender = this.#senders?.shift();
    if (sender !== undefined) {
      // Through the buffer, so that the oldest sender takes the slot that this frees.
      this.buffer.push(sender.value);
      sender.waiter.resolve(undefined);
    }
    if (this.buffer.size > 0) return this.buffer.shift();
    if (this.closure === undefined) return PENDING;
    if (this.closure.length > 0) throw this.closure[0];
    return DONE;
  }

  wait(waiter: Waiter<T>): Cancel {
    return this.receivers.push(waiter);
  }

  close(closure: [reason?: unknown]): void {
    if (this.closure !== undefined) return;
    this.closure = closure;
    while (this.receivers.size > 0) {
      const waiter = this.receivers.shift()!;
      if (closure.length > 0) waiter.reject(closure[0]);
      else if (waiter.end) waiter.end();
      else waiter.reject(closedToReceiver());
    }
    while (this.#senders?.size) {
      const { value, waiter } = this.#senders.shift()!;
      waiter.reject(closedToSender(value));
    }
  }
}

/** The case that sends `value` on a channel. */
export class Send<T> implements Case<undefined> {
  readonly #chan: Chan<T>;
  readonly #value: T;

  constructor(chan: Chan<T>, value: T) {
    this.#chan = chan;
    this.#value = value;
  }

  ready(): boolean {
    const { buffer, capacity, receivers, closure } = this.#chan;
    return buffer.size < capacity || receivers.size > 0 || closure !== undefined;
  }

  poll(): undefined | typeof PENDING {
    if (this.#chan.closure !== undefined) throw closedToSender(this.#value);
    return this.#chan.offer(this.#value) ? undefined : PENDING;
  }

  wait(waiter: Waiter<undefined>): Cancel {
    return this.#chan.waitToSend(this.#value, waiter);
  }
}
