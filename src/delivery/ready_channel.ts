// The channel on which lanes that have work meet members that want it, first come, first served.
//
// It keeps the rules of `channel/chan.ts`, but lanes and members are linked through fields of their
// own. So nothing is allocated to send or to wait, and each lane has exactly one slot, which bounds
// the channel and means that a send never waits.
//
// Invariant: members wait only while there is no lane, except in the midst of `#handOver`.

import type { Lane } from "./lane.ts";
import type { Member } from "./member.ts";

export class ReadyChannel {
  #firstLane: Lane | undefined;
  #lastLane: Lane | undefined;
  #firstMember: Member | undefined;
  #lastMember: Member | undefined;
  #handingOver = false;

  get empty(): boolean {
    return this.#firstLane === undefined;
  }

  /** Whether neither a lane nor a member is waiting. */
  get unused(): boolean {
    return this.#firstLane === undefined && this.#firstMember === undefined;
  }

  /** Queues `lane`, and gives it to the member that has waited longest, if there is one. */
  send(lane: Lane): void {
    if (this.#lastLane === undefined) this.#firstLane = lane;
    else this.#lastLane.nextReady = lane;
    this.#lastLane = lane;
    if (this.#firstMember !== undefined && !this.#handingOver) this.#handOver();
  }

  /** A member may take its message at once, and so send another lane. This loops, not recurses. */
  #handOver(): void {
    this.#handingOver = true;
    while (this.#firstLane !== undefined && this.#firstMember !== undefined) {
      const member = this.#firstMember;
      this.cancel(member);
      member.receive(this.tryReceive()!);
    }
    this.#handingOver = false;
  }

  tryReceive(): Lane | undefined {
    const lane = this.#firstLane;
    if (lane === undefined) return undefined;
    this.#firstLane = lane.nextReady;
    if (lane.nextReady === undefined) this.#lastLane = undefined;
    else lane.nextReady = undefined;
    return lane;
  }

  /** Has `member` receive a later lane, unless it waits already. The channel must be empty. */
  wait(member: Member): void {
    if (this.#isWaiting(member)) return;
    if (this.#lastMember === undefined) this.#firstMember = member;
    else this.#lastMember.nextWaiting = member;
    member.previousWaiting = this.#lastMember;
    this.#lastMember = member;
  }

  /** Ends the wait of `member`, if it waits. */
  cancel(member: Member): void {
    if (!this.#isWaiting(member)) return;
    const { previousWaiting: previous, nextWaiting: next } = member;
    if (previous === undefined) this.#firstMember = next;
    else previous.nextWaiting = next;
    if (next === undefined) this.#lastMember = previous;
    else next.previousWaiting = previous;
    member.previousWaiting = member.nextWaiting = undefined;
  }

  #isWaiting(member: Member): boolean {
    return member === this.#firstMember || member.previousWaiting !== undefined;
  }
}
