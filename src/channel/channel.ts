import { checkOptions, isObject, number, ONLY_SIGNAL, type Rules } from "../base/check.ts";
import type { AsyncItems } from "../base/iteration.ts";
import { pace, paced, paceHandOver, RESOLVED } from "../base/pace.ts";
import { CASE, type Case, DONE, PENDING, type Selectable, waitOn } from "./case.ts";
import { Chan, Send } from "./chan.ts";
import { closedToReceiver, closedToSender } from "./errors.ts";
import { ChanIterator } from "./iterator.ts";

/** Options of a {@linkcode Channel}. */
export interface ChannelOptions {
  /** How many values it buffers. With 0, the default, a send waits for its receiver. */
  capacity?: number | undefined;
}

/** Options of a call that may wait. */
export interface WaitOptions {
  /** Aborting ends the wait, which rejects with the signal's reason. */
  signal?: AbortSignal | undefined;
}

/** Options of {@linkcode Channel.send}, by their name in `@std/async`. */
export type ChannelSendOptions = WaitOptions;

/** Options of {@linkcode Channel.receive}, by their name in `@std/async`. */
export type ChannelReceiveOptions = WaitOptions;

/** What {@linkcode Channel.tryReceive} found. */
export type ChannelReceiveResult<T> =
  | { state: "ok"; value: T }
  | { state: "empty" }
  | { state: "closed" };

const OPTIONS: Rules = {
  capacity: number("an integer of at least 0", (value) => Number.isInteger(value) && value >= 0),
};

/** As in `@std/async`, anything that has a `signal` serves, such as a `Request`. */
function checkWaitOptions(options: WaitOptions, action: string): void {
  const hasSignal = isObject(options) && "signal" in options;
  checkOptions(hasSignal ? { signal: options.signal } : options, ONLY_SIGNAL, action);
}

/**
 * A bounded queue between asynchronous tasks. Waiting senders and receivers are
 * served first come, first served, and each value reaches one receiver.
 *
 * @example
 * ```ts
 * import { Channel } from "@sluice/broker/channel";
 *
 * const numbers = new Channel<number>({ capacity: 2 });
 * await numbers.send(1);
 * await numbers.send(2);
 * numbers.close();
 * for await (const n of numbers) console.log(n);
 * ```
 */
export class Channel<T> implements Selectable<T>, AsyncIterable<T>, Disposable, AsyncDisposable {
  readonly #chan: Chan<T>;

  /** Creates an open, empty channel. */
  constructor(options?: ChannelOptions) {
    checkOptions(options, OPTIONS, "create a channel");
    this.#chan = new Chan(options?.capacity ?? 0);
  }

  /** Whether the channel is closed. It may still hold values. */
  get closed(): boolean {
    return this.#chan.closure !== undefined;
  }

  /** How many values are buffered. */
  get size(): number {
    return this.#chan.buffer.size;
  }

  /** How many values can be buffered. */
  get capacity(): number {
    return this.#chan.capacity;
  }

  /**
   * Resolves once `value` is buffered or received, and rejects with a
   * `ChannelClosedError` if the channel closes first. The signal is consulted only
   * if the call has to wait, and an aborted send is never received.
   */
  send(value: T, options?: ChannelSendOptions): Promise<void> {
    try {
      if (options !== undefined) checkWaitOptions(options, "send");
      const chan = this.#chan;
      if (chan.closure !== undefined) throw closedToSender(value);
      const sent = chan.offer(value) ? RESOLVED : waitOn(new Send(chan, value), options?.signal);
      return paced(sent, pace());
    } catch (error) {
      return paced(Promise.reject(error), pace());
    }
  }

  /**
   * Resolves with the oldest value. Once the channel is closed and drained, rejects
   * with the reason for closing or a `ChannelClosedError`. The signal is consulted
   * only if the call has to wait, and an aborted receive takes nothing.
   */
  receive(options?: ChannelReceiveOptions): Promise<T> {
    try {
      if (options !== undefined) checkWaitOptions(options, "receive");
      const value = this.#chan.poll();
      if (value === DONE) throw closedToReceiver();
      const outcome = value === PENDING
        ? waitOn(this.#chan, options?.signal)
        : Promise.resolve(value);
      return paced(outcome, paceHandOver());
    } catch (error) {
      return paced(Promise.reject(error), pace());
    }
  }

  /** Sends if that needs no wait. Returns `false` if the channel is full or closed. */
  trySend(value: T): boolean {
    return !this.closed && this.#chan.offer(value);
  }

  /** Receives if that needs no wait. */
  tryReceive(): ChannelReceiveResult<T> {
    if (this.closed && this.size === 0) return { state: "closed" };
    const value = this.#chan.poll();
    return value === PENDING ? { state: "empty" } : { state: "ok", value: value as T };
  }

  /** A case for `select` that sends `value` if it is chosen. */
  sendCase(value: T): Selectable<undefined> {
    return { [CASE]: new Send(this.#chan, value) };
  }

  /**
   * Refuses further sends, waiting ones included. Buffered values can still be
   * received; after them, receivers get `reason` if one is given. Closing again does
   * nothing.
   */
  close(...reason: [reason?: unknown]): void {
    this.#chan.close(reason);
  }

  /** A stream of the channel's values. Cancelling the stream closes the channel. */
  toReadableStream(): ReadableStream<T> {
    const values = new ChanIterator(this.#chan);
    let cancelled = false;
    return new ReadableStream<T>({
      async pull(controller): Promise<void> {
        const next = await values.next();
        if (cancelled) return;
        if (next.done) controller.close();
        else controller.enqueue(next.value);
      },
      cancel: (reason) => {
        cancelled = true;
        values.return();
        this.#chan.close(reason === undefined ? [] : [reason]);
      },
    }, { highWaterMark: 0 }); // No reading ahead: the channel's capacity is the only buffer.
  }

  /** Receives until the channel is closed and drained. Leaving a loop does not close it. */
  [Symbol.asyncIterator](): AsyncItems<T> {
    return new ChanIterator(this.#chan);
  }

  /** Closes the channel. */
  [Symbol.dispose](): void {
    this.close();
  }

  /** Closes the channel. */
  [Symbol.asyncDispose](): Promise<void> {
    this.close();
    return RESOLVED;
  }

  /** @internal */
  get [CASE](): Case<T> {
    return this.#chan;
  }
}
