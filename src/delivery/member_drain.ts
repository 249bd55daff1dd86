// The waits of one subscription: its `drain`, and its disposal.

import type { Selectable } from "../channel/case.ts";
import { after } from "../channel/cases.ts";
import { Barrier } from "./barrier.ts";
import type { Member } from "./member.ts";
import { Message } from "./message.ts";

/** Drains outside a group, ends the member and waits for its handlers, within `closeTimeout`. */
export async function dispose(member: Member): Promise<void> {
  const { consumer } = member;
  const { closeTimeout, monitor } = consumer.context;
  const who = "Disposal is";
  const deadline = after(closeTimeout);
  let reason: unknown;
  try {
    if (consumer.grouped || await drainBacklog(member, who, undefined, deadline)) {
      member.stop();
      if (await waitUntil(member, () => member.hasFinished, who, undefined, deadline)) return;
    }
    reason = new DOMException("The subscription's closeTimeout has passed", "TimeoutError");
  } catch (error) {
    reason = error;
  }
  const unsettled = member.active ? consumer.lag : member.inFlight;
  member.stop();
  for (const message of member.abandon()) Message.abort(message, reason);
  if (!consumer.grouped) monitor.abandoned([[member.name, unsettled]]);
}

/**
 * Waits until all that was published so far is settled, or the member has ended. Resolves with
 * `false` if `deadline` comes first.
 */
export async function drainBacklog(
  member: Member,
  who: string,
  signal: AbortSignal | undefined,
  deadline?: Selectable<undefined>,
): Promise<boolean> {
  if (!member.active) return true;
  const asked = Barrier.now(member, true);
  let barrier = asked instanceof Barrier ? asked : undefined;
  let failed = false;
  if (asked instanceof Promise) {
    // Not awaited, since the engine may take longer to answer than the signal or deadline allow.
    asked.then((known) => barrier = known, () => failed = true)
      .then(() => member.consumer.changed());
  }
  const done = () => !member.active || failed || barrier?.reached === true;
  const inTime = await waitUntil(member, done, who, signal, deadline);
  if (failed) await asked;
  return inTime;
}

/** Like `Consumer.drain`, and raises a stall that begins with `who` if nothing is being settled. */
async function waitUntil(
  member: Member,
  done: () => boolean,
  who: string,
  signal: AbortSignal | undefined,
  deadline: Selectable<undefined> | undefined,
): Promise<boolean> {
  if (done()) return true;
  const { consumer } = member;
  const settled = () =>
    consumer.assignments.reduce(
      (sum, { stats }) => sum + stats.acknowledged + stats.deadLettered,
      0,
    );
  const stall = consumer.context.stalls.watch({
    who,
    backlog: () => -settled(),
    blockers: () => member.busy ? member.blockers : member.assignments.filter(({ lag }) => lag > 0),
  });
  try {
    return await consumer.drain(done, signal, deadline);
  } finally {
    stall.cancel();
  }
}
