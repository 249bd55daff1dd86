import type { Assignment } from "../delivery/assignment.ts";
import type { MaybePromise } from "../storage/engine.ts";
import { brokerClosed } from "../storage/errors.ts";
import type { Mirror } from "../storage/peers.ts";
import type { Parts } from "./parts.ts";
import { entriesInHand } from "./pending.ts";

/** Runs a call that changes topics or groups, while no other broker can. */
export function exclusively<T>(
  { context, store: { peers } }: Parts,
  action: string,
  subject: string,
  work: () => T,
): MaybePromise<T> {
  if (peers === undefined) return work();
  return peers.exclusively(() => {
    if (context.closed) throw brokerClosed(action, subject);
    return work();
  });
}

/** The engine is opened before the other parts are made, so they come as a function. */
export function createMirror(parts: () => Parts): Mirror {
  const whileOpen = (work: (parts: Parts) => void) => {
    if (!parts().context.closed) work(parts());
  };
  return {
    get closed(): boolean {
      return parts().context.closed;
    },
    topic: (name) => parts().topics.find(name)?.topic,
    topics: () => parts().topics.all().map(({ topic }) => topic),
    open(name): ReturnType<Mirror["open"]> {
      const { topics } = parts();
      const handle = topics.openPastLimit(name);
      topics.use(handle);
      return handle.topic;
    },
    offer: (name) => whileOpen(({ consumers }) => consumers.offer(name)),
    topicDeleted: (name) => whileOpen(({ context }) => context.onTopicDeleted(name)),
    topicResized({ subscribers }, change): void {
      for (const { consumer } of subscribers as Set<Assignment>) consumer.countPartitions(change);
    },
    groupStored: (group) => whileOpen(({ consumers }) => consumers.follow(group)),
    groupDeleted: (name) => whileOpen(({ context }) => context.findGroup(name)?.end()),
    inHand: () => entriesInHand(parts().context),
  };
}
