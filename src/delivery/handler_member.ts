import { paceHandOver, RESOLVED } from "../base/pace.ts";
import { itemsOf, sizeOf, type SmallSet, withItem, withoutItem } from "../base/small_set.ts";
import { type Failure, Member } from "./member.ts";
import { Message } from "./message.ts";
import type { Handler } from "./types.ts";

/** The default by key or without order. */
const CONCURRENCY = 16;
/** The most calls of a handler in a row, before other subscribers and publishers get a step. */
const BURST = 16;

/** A member that calls a handler. */
export class HandlerMember extends Member {
  /** The messages whose handlers have neither returned nor timed out. */
  #running: SmallSet<Message>;
  /** Ends the wait of `run`. */
  #endWait: (() => void) | undefined;
  /** Whether `run` waits for a handler to return, rather than for a lane. */
  #full = false;

  /**
   * Every call of the handler is made from this one task, which is why it runs in the async
   * context of `subscribe` and never on a publisher's stack.
   */
  async run(handler: Handler, concurrency: number | undefined): Promise<void> {
    const { consumer } = this;
    if (consumer.order !== "partition") concurrency ??= CONCURRENCY;
    await RESOLVED;
    while (this.active) {
      const turn = paceHandOver();
      if (turn !== undefined) {
        await turn;
        // One that skips takes a step in every slice, or publishers would take it for stuck.
        if (!consumer.skips) continue;
      }
      if (this.#callSeveral(handler, concurrency ?? (consumer.partitions || 1))) {
        await RESOLVED;
      } else if (this.active) {
        if (!this.#full) this.waitForLane();
        await new Promise<void>((resolve) => this.#endWait = resolve);
      }
    }
  }

  /** Calls the handler for the messages that are ready, up to a burst. Returns whether any was. */
  #callSeveral(handler: Handler, concurrency: number): boolean {
    for (let calls = 0; calls < BURST; calls++) {
      this.#full = sizeOf(this.#running) >= concurrency;
      const message = this.#full ? undefined : this.take(undefined);
      if (message === undefined) return calls > 0;
      this.#call(handler, message);
      if (this.consumer.ready.empty || paceHandOver() !== undefined) break;
    }
    return true;
  }

  #call(handler: Handler, message: Message): void {
    this.#running = withItem(this.#running, message);
    try {
      const result = handler(message) as PromiseLike<unknown> | undefined;
      if (typeof result?.then !== "function") return this.#returned(message);
      this.#await(result, message);
    } catch (error) {
      this.#threw(message, error);
    }
  }

  #await(result: PromiseLike<unknown>, message: Message): void {
    Promise.resolve(result).then(
      () => this.#returned(message),
      (error) => this.#threw(message, error),
    );
  }

  #returned(message: Message): void {
    if (this.policy.manual) this.awaitVerdict(message);
    else Message.laneOf(message)?.ack(message);
    this.stopAwaiting(message);
  }

  #threw(message: Message, error: unknown): void {
    // The ack stands, and nothing else would ever tell of this error.
    if (Message.wasAcknowledged(message)) this.report(error);
    const aborted = this.isAbort(error);
    // A close without a drain has told it to stop, though it has yet to end it.
    if (aborted && this.consumer.context.halted) this.stop();
    if (aborted && this.toldToStop) Message.laneOf(message)?.giveBack(message);
    else Message.laneOf(message)?.nack(message, error);
    this.stopAwaiting(message);
  }

  override stopAwaiting(message: Message): void {
    this.#running = withoutItem(this.#running, message);
    if (this.#full) this.wake();
    this.review();
  }

  /** By default it runs one handler for each partition. */
  override partitionsChanged(): void {
    if (this.#full) this.wake();
  }

  wake(): void {
    this.#endWait?.();
    this.#endWait = undefined;
  }

  override end(failure?: Failure): void {
    if (failure && this.active) this.report(failure.error);
    super.end(failure);
  }

  get attended(): boolean {
    return true;
  }

  get busy(): boolean {
    return this.#running !== undefined;
  }

  protected get current(): Message[] {
    return itemsOf(this.#running);
  }

  override get hasFinished(): boolean {
    return !this.active && !this.busy;
  }

  protected get busyWith(): string {
    return "its handler has not returned";
  }
}
