import { pace, SETTLED } from "../base/pace.ts";
import { Queue } from "../base/queue.ts";
import type { Attempt } from "./attempt.ts";
import { Member } from "./member.ts";
import { Message } from "./message.ts";
import type { Failure } from "./tap.ts";
import type { Handler } from "./types.ts";

const KEY_CONCURRENCY = 16;

/** A member that calls a handler. */
export class Worker extends Member {
  readonly #running = new Queue<Attempt>();
  #resume: (() => void) | undefined;
  #full = false;

  get attended(): boolean {
    return true;
  }

  get busy(): boolean {
    return this.#running.size > 0;
  }

  protected override get finishing(): boolean {
    return this.busy;
  }

  diagnose(): string | undefined {
    if (this.busy) {
      return "its handler has not returned: it may be awaiting a publish to this topic, or close";
    }
  }

  /**
   * Every call of the handler is made from this one task, which is why it runs in the async
   * context of `subscribe` and never on a publisher's stack.
   */
  async run(handler: Handler, concurrency: number | undefined): Promise<void> {
    const { group } = this;
    concurrency ??= group.spec.order === "key" ? KEY_CONCURRENCY : undefined;
    await SETTLED;
    while (this.active) {
      const turn = pace();
      if (turn !== undefined) {
        await turn;
        // One that skips takes a step in every slice, or it would be taken for stuck.
        if (!group.skips || !this.active) continue;
      }
      this.#full = this.#running.size >= (concurrency ?? (group.partitions || 1));
      const attempt = this.#full ? undefined : this.take(undefined);
      if (attempt !== undefined) {
        this.#call(handler, attempt);
        await SETTLED; // Other subscribers get a step, however long this backlog is.
      } else if (this.active) {
        if (!this.#full) this.park();
        await new Promise<void>((resolve) => this.#resume = resolve);
      }
    }
  }

  #call(handler: Handler, attempt: Attempt): void {
    attempt.running = this.#running.push(attempt);
    try {
      const result = handler(new Message(attempt)) as PromiseLike<unknown> | undefined;
      if (typeof result?.then !== "function") return this.#returned(attempt);
      Promise.resolve(result).then(
        () => this.#returned(attempt),
        (error) => this.#threw(attempt, error),
      );
    } catch (error) {
      this.#threw(attempt, error);
    }
  }

  #returned(attempt: Attempt): void {
    if (!this.policy.manual) attempt.ack();
    else if (!this.active) attempt.giveBack();
    this.writeOff(attempt);
  }

  #threw(attempt: Attempt, error: unknown): void {
    // The ack stands, and nothing else would ever tell of this error.
    if (attempt.acknowledged) this.group.context.monitor.report(error, this.name);
    attempt.nack(error);
    this.writeOff(attempt);
  }

  override writeOff(attempt: Attempt): void {
    attempt.running?.cancel();
    attempt.running = undefined;
    this.review();
    this.group.changed();
  }

  protected keeps(attempt: Attempt): boolean {
    return attempt.running !== undefined;
  }

  protected wake(): void {
    this.#resume?.();
    this.#resume = undefined;
  }

  override review(): void {
    if (this.#full) this.wake();
    super.review();
  }

  override end(failure?: Failure): void {
    if (failure && this.active) this.group.context.monitor.report(failure.error, this.name);
    super.end(failure);
  }

  override abandon(): Attempt[] {
    const attempts = new Set([...this.#running.values(), ...super.abandon()]);
    for (const attempt of attempts) this.writeOff(attempt);
    return [...attempts];
  }
}
