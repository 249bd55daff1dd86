import { onAbort } from "../base/abort.ts";
import { type Cancel, Queue } from "../base/queue.ts";
import { PENDING, type Waiter } from "../channel/case.ts";
import { Attempt, type Holder } from "./attempt.ts";
import type { Group, Participant } from "./group.ts";
import type { Batching, Lane } from "./lane.ts";
import type { Mark } from "./mark.ts";
import type { Policy } from "./policy.ts";
import type { Failure } from "./tap.ts";

export type Outcome = Failure | { readonly unread: number };

/**
 * One subscription: it waits on its group's ready channel for a lane, and takes an attempt
 * from it. Subclasses decide when to ask and whom to give it to.
 *
 * It is active until it ends, has an outcome once its handlers have returned, and is
 * forgotten once nothing that it does can matter to anyone else.
 */
export abstract class Member implements Waiter<Lane>, Participant, Holder {
  readonly name: string;
  readonly group: Group;
  readonly policy: Policy;
  /** The attempts that it has not concluded. */
  readonly hand: Queue<Attempt> = new Queue();
  active = true;
  /** Whether it ends at `mark`, which may not be known yet. */
  until: boolean;
  mark: Mark | undefined;
  failure: Failure | undefined;
  outcome: Outcome | undefined;
  registered = false;
  /** Resolves once it is registered or has failed, if that takes time. */
  registering: Promise<void> | undefined;
  onOutcome: ((outcome: Outcome) => void) | undefined;
  readonly #membership: Cancel;
  #abortWatch: Cancel | undefined;
  #markWatch: Cancel | undefined;
  #parked: Cancel | undefined;
  /** The lane that it was woken with, and has not looked at yet. */
  #lane: Lane | undefined;

  constructor(name: string, group: Group, policy: Policy, until: boolean) {
    this.name = name;
    this.group = group;
    this.policy = policy;
    this.until = until;
    this.#membership = group.join(this);
    group.roster.members.add(this);
  }

  /** Whether something is sure to come for its messages, so that a drain may wait for it. */
  abstract get attended(): boolean;
  /** Whether user code is at work on a message that it was given. */
  abstract get busy(): boolean;
  /** The likely reason why it is not moving, if it knows one. */
  abstract diagnose(): string | undefined;
  /** Whether user code that is still running could settle `attempt`. */
  protected abstract keeps(attempt: Attempt): boolean;
  /** A lane has come, or the member has ended. */
  protected abstract wake(): void;

  /** Whether `finished` has to wait. */
  protected get finishing(): boolean {
    return false;
  }

  /** The user code that was given `attempt` is no longer waited for. */
  writeOff(_attempt: Attempt): void {}

  endOn(signal: AbortSignal): void {
    if (signal.aborted) this.end();
    else if (this.active) this.#abortWatch = onAbort(signal, () => this.end());
  }

  endAt(mark: Mark): void {
    if (!this.active) return;
    this.until = true;
    this.mark = mark;
    const check = () => mark.reached && this.end();
    this.#markWatch = this.group.watch(check);
    this.group.bound();
    check();
  }

  get #halted(): boolean {
    return !this.active || this.group.context.halted && this.attended;
  }

  protected take(batching: Batching | undefined): Attempt | undefined {
    while (!this.#halted) {
      const lane = this.#lane ?? this.group.ready.poll();
      if (lane === PENDING) return undefined;
      this.#lane = undefined;
      const size = (lane as Lane).claim(this, batching);
      if (size > 0) return new Attempt(this, lane as Lane, size);
    }
    this.unpark();
  }

  /** Waits for a lane. Follows a fruitless `take`. */
  protected park(): void {
    this.group.interrupt();
    if (!this.#halted) this.#parked ??= this.group.ready.wait(this);
  }

  /** Stops waiting, and passes on a lane that had already come. */
  unpark(): void {
    const lane = this.#lane;
    this.#parked?.cancel();
    this.#parked = this.#lane = undefined;
    if (lane !== undefined) this.group.ready.offer(lane);
  }

  resolve(lane: Lane): void {
    this.#parked = undefined;
    this.#lane = lane;
    this.wake();
  }

  /** The ready channel is never closed. */
  reject(): void {}

  /** Stops deliveries, and gives back what no running code could settle. */
  end(failure?: Failure): void {
    if (!this.active) return;
    this.group.interrupt();
    this.active = false;
    this.failure = failure;
    this.#abortWatch?.cancel();
    this.#markWatch?.cancel();
    this.#membership.cancel();
    this.unpark();
    this.group.roster.left(this.name, this.group);
    if (!this.group.shared) this.group.end();
    this.giveBack();
    this.group.shrink();
    this.wake();
    this.review();
  }

  protected giveBack(): void {
    for (const attempt of this.hand.values()) if (!this.keeps(attempt)) attempt.giveBack();
  }

  /**
   * Takes back all that it has in hand, unspent, and stops waiting for running code. Gives the
   * attempts whose signals are to be aborted.
   */
  abandon(): Attempt[] {
    const attempts = this.hand.values();
    for (const attempt of attempts) attempt.withdraw();
    return attempts;
  }

  /** How many messages it has in hand. */
  get holding(): number {
    return this.hand.values().reduce((sum, { size }) => sum + size, 0);
  }

  /** Takes stock after something has changed. */
  review(): void {
    if (this.active) return;
    const { group } = this;
    if (this.outcome === undefined && !this.finishing) {
      this.outcome = this.failure ?? { unread: group.shared ? 0 : group.lag - this.holding };
      this.onOutcome?.(this.outcome);
    }
    if (!this.finishing && !(group.shared && this.hand.size > 0)) {
      group.roster.members.delete(this);
    }
    group.changed();
  }
}
