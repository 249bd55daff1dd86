// The channel on which lanes that have work meet members that want it, first come, first served.
//
// It keeps the rules of `channel/chan.ts`, but lanes and members are linked through fields of their
// own. So nothing is allocated to send or to wait, and each lane has exactly one slot, which bounds
// the channel and means that a send never waits.
//
// Invariant: members wait only while there is no lane that they read, except in `#handOver`.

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
    let member = this.#firstMember;
    while (member !== undefined && this.#firstLane !== undefined) {
      const lane = this.tryReceive(member);
      if (lane !== undefined) {
        this.cancel(member);
        member.receive(lane);
      }
      member = lane === undefined ? member.nextWaiting : this.#firstMember;
    }
    this.#handingOver = false;
  }

  /** Takes out the first lane that `member` reads. */
  tryReceive(member: Member): Lane | undefined {
    const lane = this.#firstLane;
    if (lane === undefined) return undefined;
    if (member.restricted && !member.reads(lane.topic)) return this.#receiveAfter(lane, member);
    this.#firstLane = lane.nextReady;
    if (lane.nextReady === undefined) this.#lastLane = undefined;
    else lane.nextReady = undefined;
    return lane;
  }

  #receiveAfter(previous: Lane, member: Member): Lane | undefined {
    let lane = previous.nextReady;
    while (lane !== undefined && !member.reads(lane.topic)) {
      [previous, lane] = [lane, lane.nextReady];
    }
    if (lane === undefined) return undefined;
    previous.nextReady = lane.nextReady;
    lane.nextReady = undefined;
    if (this.#lastLane === lane) this.#lastLane = previous;
    return lane;
  }

  /** Drops all lanes, which must never be sent again. */
  clear(): void {
    this.#firstLane = this.#lastLane = undefined;
  }

  /** Has `member` receive a later lane, unless it waits already. There must be none for it now. */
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
